"""A study for a newcomer: its story, and what each of its models expects after a prompt.

Each sentence is computed, and left out if it is not so.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from normlab.core.errors import DamagedFileError, InputError
from normlab.core.paths import command_line
from normlab.core.readings import Snapshot
from normlab.core.records import Prediction, RunRecord
from normlab.core.spec import PLACEMENT, WARMUP
from normlab.core.store.folder import Store
from normlab.core.text import (
    count,
    first_few,
    number,
    percent,
    quoted,
    rate_text,
    rounded,
    sentence,
)
from normlab.core.wiring import Wiring
from normlab.reporting.cells import CellRuns, varied_keys
from normlab.reporting.diagram import has_norm_on_road
from normlab.reporting.finding import Answer, fate
from normlab.reporting.lines import gradient_ratios
from normlab.reporting.results import Result
from normlab.reporting.summary import Chapter, FigureName, Summary, Table
from normlab.train.data.corpus import StoredCorpus

_MOST_REMEDIES = 4
_FAINT = 1e-4  # a signal
_SAME = 1e-3  # in probability
_BALANCED = 10  # the most that a ratio of gradients may differ from 1, either way

Parts = list[str | Table | FigureName]


@dataclass(frozen=True)
class Failure:
    cell: CellRuns
    run: RunRecord
    remedies: list[CellRuns]  # that differ in one key, and train in every seed

    @property
    def lost(self) -> Snapshot | None:
        return _lost_for_good(self.run)

    def partner(self, remedy: CellRuns) -> RunRecord:
        return next((run for run in remedy.runs if run.seed == self.run.seed), remedy.runs[0])


def _last_signals(run: RunRecord) -> list[tuple[float, int]]:
    """The signal after the last block, as the figures and blocks.csv show it, with each step."""
    ends = ((each.signal[-1], each.step) for each in run.snapshots if each.signal)
    return [(signal, step) for signal, step in ends if signal is not None]


def _lost_for_good(run: RunRecord) -> Snapshot | None:
    """The first snapshot from which the last block's signal stays faint."""
    healthy = [step for signal, step in _last_signals(run) if signal >= _FAINT]
    faint = {step for _, step in _last_signals(run) if step > max(healthy, default=-1)}
    return next((each for each in run.snapshots if each.step in faint), None)


def first_failure(cells: Sequence[CellRuns]) -> Failure | None:
    """The collapse to tell of: if possible, one that lost its signal and that something saves."""
    failures = [
        Failure(cell, run, [c for c in cells if c.trains and len(_differences(cell, c)) == 1])
        for cell in cells
        for run in [run for run in cell.runs if run.status == "collapsed"][:1]
    ]
    return max(failures, key=lambda f: (bool(f.lost), bool(f.remedies)), default=None)


def story(
    cells: Sequence[CellRuns],
    failure: Failure | None,
    wirings: Sequence[Wiring],
    tables: Sequence[Table],
) -> list[Chapter]:
    """The chapters, if the cells are language models on one text. Each cell has a result."""
    data = cells[0].data if cells else None
    if not data or {cell.basis for cell in cells} != {(data.id, "next-token")}:
        return []
    opening: Parts = [*_setting(cells, data.baselines.unigram), *tables]
    opening += map(FigureName, ("best", "stability", "loss", "validation"))
    chapters = [Chapter("What happened", opening)]
    inside: Parts = [FigureName("placements"), FigureName("roads")]
    if failure is None:
        nothing = "No run collapsed, so this study does not show that failure, or why it comes."
        return [*chapters, Chapter("Inside the models", [nothing, *inside, FigureName("balance")])]
    why = [*_roads(failure, wirings), *inside, *_balance(failure)]
    why += [FigureName("gradient-at-init"), FigureName("balance")]
    return [
        *chapters,
        Chapter("What the failed model does", _behaviour(failure)),
        Chapter("Why it fails", why),
        Chapter("What fixes it", [*_remedies(failure), FigureName("schedule")]),
        Chapter("Where this holds", [_window(failure.cell)]),
    ]


def _differences(first: CellRuns, second: CellRuns) -> list[str]:
    keys = varied_keys([first, second])
    return [key for key in keys if first.factors.get(key) != second.factors.get(key)]


def _setting(cells: Sequence[CellRuns], unigram: float) -> list[str]:
    runs = sum(len(cell.runs) for cell in cells)
    return [
        f"We trained {count(runs, 'small language model')} to guess the next token (a word, or a "
        "piece of one) of a text. Each is a transformer: it passes its input up through a stack "
        "of blocks, along what we call its main road. A norm rescales numbers to a standard size. "
        "Post-norm puts it on the main road, and pre-norm beside it. With warmup, training begins "
        "with very small steps, and slowly takes larger ones.",
        "The score is perplexity: roughly, how many tokens the model is torn between. The charts "
        "show its logarithm, the loss. Knowing "
        f"only how common each token is gives {number(unigram)}. A run that stays there, and has "
        "stopped reading its input, has collapsed. Each seed is another random start.",
    ]


def _behaviour(failure: Failure) -> Parts:
    label, own = failure.cell.label, failure.run.predictions
    if not own or not all(each.tokens for each in own):
        return [f"No guesses are stored for {label}. Train it into a new folder to see them."]
    shown = [(label, own)]
    shown += [(r.label, failure.partner(r).predictions) for r in failure.remedies[-1:]]
    rows = [[name, *(_guesses(each.tokens[:3]) for each in made)] for name, made in shown if made]
    headers = ["Model", *(f"After {quoted(each.prompt.lstrip())}" for each in own)]
    table = Table("The likeliest next tokens", headers, rows, alarming=frozenset([0]))
    said = f"We gave seed {failure.run.seed} of “{label}” {len(own)} different prompts. " + (
        "It ignores what it reads: it made the same guesses, with the same odds, after each."
        if _are_alike(own)
        else "Its guesses differ, so it still reads its input, though it has learned little."
    )
    if len(rows) > 1 and not _are_alike(shown[1][1]):
        said += f" The guesses of “{shown[1][0]}” depend on the prompt."
    return [said, table]


def _guesses(tokens: Sequence[tuple[str, float]]) -> str:
    return "\n".join(f"{quoted(text)} {percent(share)}" for text, share in tokens)


def _are_alike(predictions: Sequence[Prediction]) -> bool:
    first, *others = (each.tokens[:3] for each in predictions)
    pairs = (pair for other in others for pair in zip(first, other, strict=False))
    return all(a[0] == b[0] and abs(a[1] - b[1]) < _SAME for a, b in pairs)


def _roads(failure: Failure, wirings: Sequence[Wiring]) -> list[str]:
    lost, label = failure.lost, failure.cell.label
    if lost is None or not lost.signal or None in (lost.signal[0], lost.signal[-1]):
        return [
            f"This study does not show why: “{label}” was not seen to lose its input for good. It "
            "may only have needed more steps."
        ]
    said = [
        "We measure the signal: the share of what a block passes on that still depends on the "
        f"input. At step {lost.step:,} in seed {failure.run.seed} of “{label}”, "
        f"{percent(lost.signal[0] or 0)} is left after block 1, and after block "
        f"{len(lost.signal)} only {_small(lost.signal[-1] or 0)}. In this seed it does not come "
        f"back.{_other_seeds(failure)}"
    ]
    if is_on_road := has_norm_on_road(failure.cell, wirings):
        said.append(
            "A fresh model first learns how common each token is. Its blocks do that by adding "
            "the same large numbers, whatever the input. After each addition, the norm on the main "
            "road shrinks everything to make room, the input too. So the input's share is cut "
            "again in every block. The correction that travels back down is cut in the same way, "
            "so the lower blocks cannot learn their way out."
        )
    for remedy in failure.remedies[:2]:
        signals = _last_signals(run := failure.partner(remedy))
        if signals and (low := min(signals))[0] < signals[-1][0] / 3:
            said.append(
                f"Seed {run.seed} of “{remedy.label}” dips too, to {_small(low[0])} at step "
                f"{low[1]:,}, and recovers to {percent(signals[-1][0])}."
            )
            if is_on_road and has_norm_on_road(remedy, wirings) is False:
                said[-1] += " Its main road is clear, so the input is drowned out but never shrunk."
    return said


def _other_seeds(failure: Failure) -> str:
    said = [
        f"seed {run.seed} loses it for good at step {lost.step:,}"
        if (lost := _lost_for_good(run))
        else f"seed {run.seed} ends with {percent(signals[-1][0])}"
        for run in failure.cell.runs
        if run is not failure.run and (signals := _last_signals(run))
    ]
    return f" {sentence(first_few(said, 4))}." * bool(said)


def _balance(failure: Failure) -> list[str]:
    ratios = gradient_ratios(failure.run)
    if not ratios or ratios[0][1] != 0:
        return []
    (start, _), (peak, peak_step) = ratios[0], max(ratios)
    said = (
        "A model learns from its gradient: the correction that travels back down the blocks. A "
        "classic account blames gradients that are unequal from the start. In "
        f"seed {failure.run.seed} of “{failure.cell.label}”, the last block's starts at "
        f"{number(start)} times the first's"
    )
    if not 1 / _BALANCED < start < _BALANCED:
        return [f"{said}, so here it is unequal before any training."]
    if peak < _BALANCED:
        return [f"{said}, and never passes {number(peak)} times. That is not the cause here."]
    return [
        f"{said}, which is nearly even. It reaches {_about(peak)} times at step {peak_step:,}. So "
        "the imbalance is real, but it arises during training."
    ]


def _small(share: float) -> str:
    return f"1 part in {_about(1 / share)}" if 0 < share < 1e-4 else percent(share)


def _about(value: float) -> str:
    return f"{rounded(value, 2):,.0f}" if value < 1e17 else f"{value:.0e}"


def _remedies(failure: Failure) -> list[str]:
    said = [
        f"Change one thing, to “{remedy.label}”, and it {fate(remedy)}: perplexity "
        f"{remedy.loss_text} in place of {failure.cell.loss_text}."
        for remedy in sorted(failure.remedies, key=lambda cell: cell.mean_score)[:_MOST_REMEDIES]
    ]
    changed = {_differences(failure.cell, each)[0] for each in failure.remedies}
    if WARMUP in changed and failure.lost:
        said.append(
            "Warmup helps because the danger is at the start. Large first updates make every "
            "block add its large numbers at once. With small ones those numbers grow slowly, and "
            "the model learns to use its input before they can crowd it out."
        )
    if {WARMUP, PLACEMENT} <= changed:
        said.append(
            "Either is enough, so warmup was making up for where the norm sits. When a recipe has "
            "a step that nobody can explain, ask which other choice it makes up for."
        )
    return said or ["No single change here makes it train in every seed. Try a lower rate."]


def _window(cell: CellRuns) -> str:
    model, train = cell.spec.model, cell.spec.train
    size = "this model" if model.target else count(model.depth, "block")
    return (
        f"This failure was seen with {size}, at a learning rate of {rate_text(train.lr)}, on this "
        "text. Such a result holds only within a window of rates and depths. With a lower rate or "
        "fewer blocks, a model may train without any help; at a far higher rate, none does. "
        "The command normlab play lets you move both, and maps the window."
    )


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
        rows.append([cell.label, run.status, _guesses(tokens) or "none: its output is not finite"])
    lack = f"No weights are stored for {first_few(missing, 4)}. {_how_to_get_them(command)}"
    if not rows:
        raise InputError(lack)
    finding = Answer(f"What each model expects after {quoted(prompt)}")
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
