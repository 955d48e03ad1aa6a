"""A Hugging Face model and a labelled table as a task: classification, or regression."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from normlab.core.errors import GATED, InputError, describe_exception, is_gated
from normlab.core.paths import user_path
from normlab.core.spec import RunSpec
from normlab.core.task import Task
from normlab.train.data.labelled import LabelledTable
from normlab.train.user_models.hub import import_transformers

_TEXTS_MEASURED = 1000


def load_tokenizer(name: str, trust_remote_code: bool) -> Any:
    path = user_path(name)
    try:
        tokenizer = import_transformers().AutoTokenizer.from_pretrained(
            path.parent if path.is_file() else path if path.exists() else name,
            trust_remote_code=trust_remote_code,
        )
    except Exception as error:
        if is_gated(error):
            raise InputError(f"{name} {GATED}") from error
        cause = describe_exception(error).partition("\n")[0][:300]
        raise InputError(
            f"Cannot load the tokenizer of {name}. {cause} Set data.tokenizer."
        ) from error
    # Given only a config, transformers makes a tokenizer that knows no word.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{name} has no tokenizer. Name one with --set data.tokenizer=NAME.")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token or tokenizer.unk_token
    return tokenizer


def labelled_task(
    build: Callable[[], Any], table: LabelledTable, tokenizer: Any, spec: RunSpec
) -> Task:
    rows = spec.train.batch

    def batch_of(examples: Sequence[tuple[str, float]]) -> dict[str, Tensor]:
        texts, labels = map(list, zip(*examples, strict=True))
        shape = {"padding": True, "truncation": True, "max_length": spec.model.context}
        inputs = tokenizer(texts, **shape, return_tensors="pt", return_token_type_ids=False)
        kind = torch.long if table.classes else torch.float32
        return {**inputs, "labels": torch.tensor(labels).to(kind)}

    def drawn(_step: int) -> dict[str, Tensor]:
        return batch_of([table.train[i] for i in torch.randint(len(table.train), (rows,)).tolist()])

    def loss(model: Any, batch: dict[str, Tensor]) -> Tensor:
        labels = batch.pop("labels")
        logits = model(**batch).logits.float()  # (b, classes), or (b, 1)
        if table.classes:
            return functional.cross_entropy(logits, labels)
        return functional.mse_loss(logits[:, 0], labels)

    starts = range(0, len(table.validation), rows)
    validation = [batch_of(table.validation[start : start + rows]) for start in starts]
    return Task(build, drawn, loss, validation=validation, in_nats=bool(table.classes))


def truncation_notes(table: LabelledTable, tokenizer: Any, context: int) -> list[str]:
    texts = [text for text, _ in table.train[:_TEXTS_MEASURED]]
    tokens = tokenizer(texts, truncation=True, max_length=context + 1)["input_ids"]
    share = sum(len(each) > context for each in tokens) / len(texts)
    note = f"{share:.0%} of the texts are cut at {context:,} tokens. model.context sets that."
    return [note] if share >= 0.01 else []
