"""Build a user's model with fresh weights, as a problem to train."""

import copy
import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from normlab.data.corpus import Corpus
from normlab.errors import InputError, suggest
from normlab.measure.blocks import find_blocks
from normlab.spec import RunSpec
from normlab.task import Task
from normlab.train.problem import Problem
from normlab.train.seeding import seed_streams
from normlab.train.text_problems import MaskedToken, NextToken
from normlab.user_models import hub
from normlab.user_models.bundle import Bundle
from normlab.user_models.importing import UserCode
from normlab.user_models.task_problem import TaskProblem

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
            raise InputError(
                f"For token ids of shape {tuple(padded.shape)}, the model must return logits of "
                f"shape ({len(padded)}, {self.context}, vocabulary), or an object with `.logits`. "
                f"It gave {got}. For any other kind of model, return a normlab.Task."
            )
        return logits[:, :length].float()


@dataclass(frozen=True)
class ModelFactory:
    """A model factory and its training objective."""

    make: Callable[[], Any]
    task: Task | TextTask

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
        kind = MaskedToken if self.task == "masked-token" else NextToken
        return kind(adapted, find_blocks(model), spec, corpus, seed, device)


def factory_for(
    code: UserCode, spec: RunSpec, vocab: int, makes_task: bool = False
) -> ModelFactory:
    """With `makes_task`, the target is a factory that is known to return a Task."""
    bundle = code.bundle
    if bundle.kind == "hub":
        return _hub_factory(bundle, spec, vocab)
    if spec.model.stand_in:
        raise InputError(
            "normlab can shrink only a Hugging Face config. Make your own model smaller with "
            "--set model.args.NAME=VALUE."
        )
    seed_streams(0, "import")
    target = code.load()
    torch.set_num_threads(1)  # whatever the user's code has asked for
    args = spec.model.args
    if isinstance(target, Task):
        return ModelFactory(bind_arguments(target.model, args), target)
    if isinstance(target, nn.Module) or not callable(target):
        raise InputError(
            f"{bundle.target} is a {type(target).__name__}. Every trial starts from fresh weights, "
            "so name a function that builds the model."
        )
    make = bind_arguments(target, args, None if makes_task else (vocab, spec.model.context))
    if makes_task:
        seed_streams(0, "task")  # any data that it draws is the same for every seed
        task = make()
        return ModelFactory(bind_arguments(task.model, {}), task)
    return ModelFactory(make, "next-token" if spec.model.task == "auto" else spec.model.task)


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
            raise InputError(
                f"The factory needs its argument {name}. Add --set model.args.{name}=VALUE."
            )
        given[name] = offered[name]
    return functools.partial(factory, **given)


def _hub_factory(bundle: Bundle, spec: RunSpec, vocab: int) -> ModelFactory:
    transformers = hub.import_transformers()
    transformers.logging.set_verbosity_error()
    config = hub.load_config(bundle, spec.model.args)
    if spec.model.stand_in:
        config = hub.shrunken(config)
        hub.set_vocabulary(config, vocab)
    heads = {
        "masked-token": transformers.AutoModelForMaskedLM,
        "next-token": transformers.AutoModelForCausalLM,
    }
    remote = getattr(config, "auto_map", None) or {}
    fitting = [
        task
        for task, auto in heads.items()
        if type(config) in auto._model_mapping or auto.__name__ in remote
    ]
    if config.is_encoder_decoder or not fitting:
        raise InputError(
            f"{bundle.target} is a {config.model_type} model, which does not map one sequence of "
            "tokens to logits. Give it its batches and loss in a normlab.Task."
        )
    usual = fitting[-1] if getattr(config, "is_decoder", False) else fitting[0]
    task: Any = usual if spec.model.task == "auto" else spec.model.task
    if task not in fitting:
        raise InputError(f"A {config.model_type} model has no {task} head. Leave out model.task.")
    config.use_cache = False
    build = functools.partial(
        heads[task].from_config, dtype=torch.float32, trust_remote_code=bundle.trust_remote_code
    )
    return ModelFactory(lambda: build(copy.deepcopy(config)), task)
