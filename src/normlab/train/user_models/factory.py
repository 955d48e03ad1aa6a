"""Build a user's model with fresh weights, as a problem to train."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from normlab.core.errors import InputError, suggest
from normlab.core.spec import RunSpec
from normlab.core.task import Task
from normlab.probe.blocks import find_blocks
from normlab.train.data.corpus import Corpus
from normlab.train.problem import Problem
from normlab.train.seeding import seed_streams
from normlab.train.text_problems import MaskedToken, NextToken
from normlab.train.user_models.task_problem import TaskProblem

TextTask = Literal["next-token", "masked-token"]


class TokenModel(nn.Module):
    """Pads token ids to the full context, and extracts the logits from the model's output."""

    def __init__(self, model: nn.Module, context: int) -> None:
        super().__init__()
        self.model, self.context = model, context

    def forward(self, tokens: Tensor) -> Tensor:  # (b, t) -> (b, t, vocab)
        length = tokens.shape[1]
        padded = functional.pad(tokens, (0, self.context - length))
        output = self.model(padded.contiguous())
        logits = output.get("logits") if isinstance(output, Mapping) else output
        logits = getattr(logits, "logits", logits)
        logits = logits[0] if isinstance(logits, tuple | list) and logits else logits
        if not isinstance(logits, Tensor) or logits.ndim != 3 or logits.shape[:2] != padded.shape:
            got = f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else "no tensor"
            remedy = "For any other kind of model, return a normlab.Task."
            if isinstance(logits, Tensor) and logits.shape[:2] == (len(padded), 1):
                remedy = (
                    "A model that keeps only the last position unless it is given targets needs a "
                    "subclass that passes some: `return super().forward(tokens, tokens)[0]`."
                )
            raise InputError(
                f"For token ids of shape {tuple(padded.shape)}, the model must return logits of "
                f"shape ({len(padded)}, {self.context}, vocabulary), or an object with `.logits`. "
                f"It gave {got}. {remedy}"
            )
        return logits[:, :length].float()


@dataclass(frozen=True)
class ModelFactory:
    """A model factory and its training objective."""

    make: Callable[[], Any]
    task: Task | TextTask
    mask_token: int | None = None  # a pretrained model's own
    notes: list[str] = field(default_factory=list)  # complete once a model is built

    def model(self, seed: int) -> nn.Module:
        seed_streams(seed, "weights")
        made = self.make()
        model = made[0] if isinstance(made, tuple | list) and made else made
        if not isinstance(model, nn.Module):
            raise InputError(
                "The factory must return a torch.nn.Module or a normlab.Task, and returned "
                f"{type(made).__name__}."
            )
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise InputError("The model has no weights to train.")
        return model

    def problem(
        self, spec: RunSpec, corpus: Corpus | None, seed: int, device: str, in_nats: bool = True
    ) -> Problem:
        model = self.model(seed)
        if isinstance(self.task, Task):
            return TaskProblem(self.task, model, spec.train, seed, device, in_nats)
        assert corpus
        adapted = TokenModel(model, spec.model.context)
        if any(map(nn.parameter.is_lazy, model.parameters())):
            adapted(torch.zeros(2, spec.model.context, dtype=torch.long))
        if self.task == "next-token":
            return NextToken(adapted, find_blocks(model), spec, corpus, seed, device)
        problem = MaskedToken(adapted, find_blocks(model), spec, corpus, seed, device)
        problem.mask_token = self.mask_token
        return problem


def bind_arguments(
    factory: Callable[..., Any], args: Mapping[str, Any], text_shape: tuple[int, int] | None = None
) -> Callable[[], Any]:
    """Bind `model.args`. A required vocabulary size or context comes from `text_shape`."""
    given, offered = dict(args), {}
    if text_shape:
        offered = {"vocab": text_shape[0], "vocab_size": text_shape[0], "context": text_shape[1]}
    try:
        parameters = inspect.signature(factory).parameters.values()
    except (ValueError, TypeError):  # a built-in may have no signature
        return functools.partial(factory, **given)
    named = {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters)
    for name in given.keys() - named.keys() if not takes_any else ():
        remedy = suggest(name, named) if named else "It takes none."
        raise InputError(f"model.args.{name}: the factory has no such argument. {remedy}")
    for name in (n for n, p in named.items() if p.default is p.empty and n not in given):
        if name not in offered:
            is_plain = named[name].annotation in (
                int,
                float,
                bool,
                str,
                "int",
                "float",
                "bool",
                "str",
            )
            if not is_plain and name.endswith(("config", "cfg", "args")):
                raise InputError(
                    f"The factory needs its argument {name}, an object that no flag can give. Name "
                    "a function that builds it, such as `def build(vocab, context): return "
                    f"{getattr(factory, '__name__', 'Model')}(Config(...))`. docs/own-models.md "
                    "has an example."
                )
            raise InputError(
                f"The factory needs its argument {name}. Add --set model.args.{name}=VALUE."
            )
        given[name] = offered[name]
    return functools.partial(factory, **given)
