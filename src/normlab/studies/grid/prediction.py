"""What each cell's model expects after a prompt."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from normlab.core.errors import DamagedFileError, InputError
from normlab.core.paths import command_line
from normlab.core.store.folder import Store
from normlab.core.text import percent, quoted
from normlab.reporting.cells import CellRuns
from normlab.reporting.finding import Finding
from normlab.reporting.results import Result
from normlab.reporting.summary import Summary, Table
from normlab.train.data.corpus import StoredCorpus


@dataclass(frozen=True, repr=False, kw_only=True)
class PredictionResult(Result):
    prompt: str
    predictions: list[dict[str, Any]]  # factors, seed, status, and tokens with probabilities


def predict(
    store: Store, cells: Sequence[CellRuns], command: Sequence[str], prompt: str, top: int
) -> PredictionResult:
    if not isinstance(prompt, str) or not prompt:
        raise InputError(f'The prompt cannot be {prompt!r}. Give some text, such as "The value".')
    if type(top) is not int or top < 1:
        raise InputError(f"`top` cannot be {top!r}. Give a count of tokens, such as 5.")
    from normlab.train.checkpoint import predict_with

    predictions, rows, missing = [], [], []
    for cell in cells:
        run = next((run for run in cell.runs if store.weights_path(run.id).exists()), None)
        if run is None or cell.data is None:
            missing.append(cell.label)
            continue
        try:
            corpus = StoredCorpus(store.data_folder, cell.data.id).open()
            if corpus.codec is None:
                raise InputError("This study's data came as token ids, so it cannot read text.")
            ids = [int(token) for part in corpus.codec.encode([prompt]) for token in part]
            if not ids:
                raise InputError(f"The tokenizer finds no token in {prompt!r}.")
            tokens = predict_with(store.weights_path(run.id), cell.spec.model, corpus, ids, top)
        except (DamagedFileError, FileNotFoundError) as error:
            raise InputError(f"{error}. {_how_to_get_them(command)}") from error
        listed = [{"text": text, "probability": probability} for text, probability in tokens]
        predictions.append(
            {"factors": cell.factors, "seed": run.seed, "status": run.status, "tokens": listed}
        )
        guesses = "\n".join(f"{quoted(text)} {percent(share)}" for text, share in tokens)
        rows.append([cell.label, run.status, guesses or "none: its output is not finite"])
    lack = f"No weights are stored for {'; '.join(missing[:4])}. "
    is_own = [c.record.target or c.spec.own_parts() for c in cells if c.label in missing]
    lack += "They are not kept for your own code." if all(is_own) else _how_to_get_them(command)
    if not rows:
        raise InputError(lack)
    finding = Finding(f"What each model expects after {quoted(prompt)}")
    table = Table("The likeliest next tokens", ["Cell", "Status", "Next token"], rows)
    summary = Summary(finding.headline, finding, [table], [lack] * bool(missing))
    return PredictionResult(_summary=summary, prompt=prompt, predictions=predictions)


def _how_to_get_them(command: Sequence[str]) -> str:
    kept = [word for n, word in enumerate(command) if "--out" not in command[max(0, n - 1) : n + 1]]
    return (
        f"Train into a new folder: {command_line([*kept, '--out', 'with-weights'])}. Weights are "
        "kept for the first seed of normlab's own placements, in studies of up to 16 cells and 4 "
        "million parameters. Release 0.1.0 kept none."
    )
