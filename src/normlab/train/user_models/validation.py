"""Validate a user's model before training: refuse one whose result would mislead."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from normlab.core.errors import InputError, ModelChangedError, ModelFaultError, describe_exception
from normlab.core.records import TargetRecord
from normlab.core.spec import RunSpec
from normlab.core.store.files import digest
from normlab.core.task import Task
from normlab.probe.blocks import find_stacks
from normlab.train.data.corpus import Corpus
from normlab.train.device import seed_streams
from normlab.train.problem import Problem
from normlab.train.user_models.bundle import tensors_sha256
from normlab.train.user_models.factory import ModelFactory, factory_for
from normlab.train.user_models.importing import UserCode, check_unchanged, files_read
from normlab.train.user_models.parts import UserModel
from normlab.train.user_models.task_problem import (
    MOST_VALIDATION_BATCHES,
    TaskProblem,
    data_fingerprint,
    is_in_nats,
)

# Weights, gradients and two moments; on a CPU also the copies that a checkpoint makes.
_COPIES_ON_CPU, _COPIES_ON_DEVICE = 9, 4
_PROCESS_BYTES = 600_000_000  # Python, torch and a library of models
_MEASURED_ROWS = 2
_Piece = tuple[slice, slice]  # rows and positions
_ROWS = 3
_LEAK = 1e-4  # of the change at the positions that were altered; rounding stays well below
_NOISE = 0.2
_UNTESTED = (
    "The model gives different logits for the same input and seed, so normlab could not rule out "
    "that it sees later tokens."
)


def validate(
    code: UserCode, bundle_file: str, spec: RunSpec, corpus: Corpus, device: str, memory: int
) -> UserModel:
    """Build and try a target, and name it. `memory` is the device's, in bytes."""
    try:
        with files_read(code.bundle) as files:
            record, shapes = _examine(code, spec, corpus, device, memory)
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"{code.bundle.target} raised. {describe_exception(error)}") from error
    name = digest([code.bundle.id, record.id, [*files.values()]])[:20]
    return UserModel(
        kind="task" if record.task == "own" else "language-model",
        bundle=bundle_file,
        record=record.model_copy(update={"id": name}),
        shapes=shapes,
        files=files,
    )


def validated_problem(
    model: UserModel, code: UserCode, spec: RunSpec, corpus: Corpus, seed: int, device: str
) -> Problem:
    """Build a run's problem, and check that it has the model that the run is named after."""
    factory = factory_for(code, spec, corpus.record.vocab, makes_task=model.kind == "task")
    problem = factory.problem(spec, corpus, seed, device, model.record.in_nats)
    check_unchanged(model.files)
    if _shapes(problem) != model.shapes:
        raise ModelChangedError(f"The weights of {code.bundle.target} have changed their shapes")
    return problem


def find_factory(code: UserCode, spec: RunSpec, vocab: int) -> ModelFactory:
    """The factory for a target of which it is not yet known whether it builds a model or a task."""
    factory = factory_for(code, spec, vocab)
    if code.bundle.kind == "hub" or isinstance(factory.task, Task):
        return factory
    try:
        with _weightless():
            made = factory.make()
    except Exception:  # it needs real weights
        seed_streams(0, "task")
        made = factory.make()
    return factory_for(code, spec, vocab, makes_task=True) if isinstance(made, Task) else factory


def _shapes(problem: Problem) -> str:
    weights = problem.model.parameters()
    return digest([weight.shape for weight in weights if not nn.parameter.is_lazy(weight)])


def _examine(
    code: UserCode, spec: RunSpec, corpus: Corpus, device: str, memory: int
) -> tuple[TargetRecord, str]:
    bundle, vocab = code.bundle, corpus.record.vocab
    factory = find_factory(code, spec, vocab)
    copies = _COPIES_ON_CPU if device == "cpu" else _COPIES_ON_DEVICE

    def fitting(parameters: int, activations: int = 0) -> int:
        needed = _PROCESS_BYTES + 4 * copies * parameters + activations
        if needed > memory:
            smaller = "--stand-in" if bundle.kind == "hub" else "--set model.args.NAME=VALUE"
            raise InputError(
                f"{bundle.target} has {parameters:,} weights. Training it needs "
                f"{'about' if activations else 'over'} {needed / 1e9:,.1f} GB of memory, and this "
                f"{'machine' if device == 'cpu' else 'device'} has {memory / 1e9:,.1f} GB. Use a "
                f"larger one, a smaller batch or context, or a smaller model: {smaller}."
            )
        return needed

    fresh = factory
    if spec.model.pretrained:  # so that no weights are loaded only to be counted
        fresh = factory_for(code, spec.changed("model", pretrained=False), vocab)
    size = 0  # of a model that cannot be built without its weights
    with contextlib.suppress(Exception), _weightless():
        size = sum(weight.numel() for weight in fresh.model(0).parameters())
    fitting(size)
    # Two sequences show what a batch will need, and cannot themselves exhaust the memory.
    few = spec.changed("train", batch=_MEASURED_ROWS, accumulate=1)
    problem = factory.problem(few, corpus, 0, device)
    built_shapes = _shapes(problem)
    notes = [*bundle.notes, *factory.notes]
    notes += [] if bundle.kind == "hub" else _freshness_notes(problem.model, factory.model(1))
    if not isinstance(factory.task, Task):
        causal = factory.task == "next-token"
        notes += check_token_model(problem.model, spec.model.context, vocab, causal, device)
        problem = factory.problem(few, corpus, 0, device)  # that check disturbs the weights
    loss, kept = _first_loss(problem)
    shapes = [(name, *weight.shape) for name, weight in problem.model.named_parameters()]
    if any(len({*map(type, stack)}) > 1 for stack in find_stacks(problem.model)):
        shapes.append(("mixed stack",))  # 0.1.0 missed some such blocks: reuse none of its runs
    if spec.model.pretrained:  # a checkpoint may change under its name
        shapes.append((tensors_sha256(problem.model.parameters()),))
    parameters = sum(weight.numel() for weight in problem.model.parameters())
    if isinstance(problem, TaskProblem):
        needed, facts = fitting(parameters, kept), _about_task(problem, loss, notes)
        name = digest([digest(shapes), data_fingerprint(problem.task)])
    else:
        needed = fitting(parameters, kept * spec.train.batch // _MEASURED_ROWS)
        name, facts = digest(shapes), {"task": factory.task}
    record = TargetRecord(id=name, parameters=parameters, bytes_needed=needed, notes=notes, **facts)
    return record, built_shapes


def _about_task(problem: TaskProblem, loss: Tensor, notes: list[str]) -> dict[str, Any]:
    """The fields that only a task's record has. It adds to `notes`."""
    task, optimizer, scored = problem.task, problem.optimizer, len(problem.validation)
    if task.validation is None:
        notes.append(
            f"The task has no validation batches, so runs are scored on {scored} drawn from its "
            "training batches."
        )
    elif scored == MOST_VALIDATION_BATCHES:
        notes.append(f"Runs are scored on the first {scored} validation batches.")
    if optimizer.schedule_free and problem.spec.schedule != "constant":
        notes.append(
            f"{optimizer.name} needs no schedule, and normlab applies one on top of it. "
            "For none, add --set train.schedule=constant."
        )
    own = {"optimizer": optimizer.name, "beta2": optimizer.beta2} if task.optimizer else {}
    in_nats = is_in_nats(loss) if task.in_nats is None else task.in_nats
    return {"task": "own", "in_nats": in_nats, "scored_batches": scored, **own}


def _first_loss(problem: Problem) -> tuple[Tensor, int]:
    """The loss of one training batch, and the bytes that its backward pass needs."""
    weights = {weight.untyped_storage().data_ptr() for weight in problem.model.parameters()}
    kept: dict[int, int] = {}

    def keep(tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided:
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()  # the tensor itself would tie the graph into a lasting cycle

    problem.model.train()
    batch = problem.batches_at(0)[0]
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        loss = problem.loss(batch).objective
    if not loss.requires_grad:
        raise InputError("The loss has no gradient. Look for a detach(), item() or no_grad().")
    if not math.isfinite(loss.item()):
        raise ModelFaultError(
            f"The loss is {loss.item()} before any update. Look for weights that are never "
            "initialized, or a mask that hides a whole row."
        )
    sizes = [size for address, size in kept.items() if address not in weights]
    return loss, sum(sizes) + 2 * max(sizes, default=0)  # the largest has a gradient, and a copy


def _freshness_notes(model: nn.Module, other: nn.Module) -> list[str]:
    first, second = (
        [w for w in each.parameters() if w.requires_grad and not nn.parameter.is_lazy(w)]
        for each in (model, other)
    )
    if set(map(id, first)) & set(map(id, second)):
        raise InputError(
            "The factory returns the same weights each time, so one trial would start where "
            "another ended. Build the model inside it."
        )
    if all(torch.equal(a.cpu(), b.cpu()) for a, b in zip(first, second, strict=False)):
        return [
            "The model starts from the same weights with every seed, so the intervals leave out "
            "the luck of the init. Take any fixed seed out of the factory."
        ]
    return []


@contextlib.contextmanager
def _weightless() -> Iterator[None]:
    """Put each new weight on the meta device. Other tensors, such as a task's data, stay real."""

    def to_meta(_module: nn.Module, _name: str, weight: nn.Parameter) -> Any:
        return None if weight.is_meta else nn.Parameter(weight.to("meta"), weight.requires_grad)

    with (
        nn.modules.module.register_module_parameter_registration_hook(to_meta),
        # A factory may end in `.to(device)`, which a meta weight would refuse.
        mock.patch.object(nn.Module, "_apply", lambda module, *_, **__: module),
    ):
        yield


@torch.no_grad()
def check_token_model(
    model: nn.Module, context: int, vocab: int, causal: bool, device: str
) -> list[str]:
    """Refuse a model that leaks or lacks tokens, or return notes. It disturbs the weights."""
    outputs = _check_vocabulary(model.eval(), context, vocab, device)
    seed_streams(0, "causality")
    for weight in model.parameters():  # a branch that starts at zero would hide its leak
        fan_in = weight[0].numel() if weight.ndim > 1 else 1
        weight.add_(torch.randn_like(weight), alpha=_NOISE / fan_in**0.5)
    tokens = torch.randint(vocab, (_ROWS, context), device=device)
    notes: list[str] = []

    def logits(inputs: Tensor) -> Any:
        seed_streams(0, "the same dropout")
        return model(inputs)

    def leaks(altered: _Piece, untouched: _Piece) -> bool:
        other = tokens.clone()
        other[altered] = (other[altered] + torch.randint_like(other[altered], 1, vocab)) % vocab
        before, changed, after = map(logits, (tokens, other, tokens))
        change, drift = ((each - before).abs().nan_to_num(0.0) for each in (changed, after))
        floor = _LEAK * change[altered].max()
        if drift.max() > floor:  # it keeps state, or has a random stream of its own
            notes[:] = [_UNTESTED]
            return False
        return bool(change[untouched].max() > floor)

    every = slice(None)
    first, later = (slice(1), every), (slice(1, None), every)
    if leaks(later, first) or leaks(first, later):  # a causal mask may lie along the batch
        raise ModelFaultError(
            "The model mixes the sequences of a batch: changing one changed another's logits. It "
            "is given (batch, time), so torch.nn's layers need batch_first=True."
        )
    for mode in ("eval", "train") if causal else ():  # batch norm leaks only while it trains
        model.train(mode == "train")
        for cut in sorted({1, context // 2, context - 1}):
            if leaks((every, slice(cut, None)), (every, slice(cut))):
                raise ModelFaultError(
                    f"The model can see later tokens: in {mode} mode, changing those from "
                    f"position {cut} on changed the logits before it. Next-token prediction would "
                    "let it cheat. It needs a causal mask that holds, or for an encoder "
                    "--set model.task=masked-token."
                )
    if outputs >= 2 * vocab:
        notes.append(
            f"The model has {outputs:,} outputs, and the data uses {vocab:,} of them. Set "
            "data.tokenizer to the model's own for a closer trial, or shrink its vocabulary "
            "through model.args for a quicker one."
        )
    return notes


def _check_vocabulary(model: nn.Module, context: int, vocab: int, device: str) -> int:
    remedy = "Give it a larger one, or lower data.vocab."
    # Token 2 is in every vocabulary, and is no model's padding.
    tokens = torch.full((_ROWS, context), min(2, vocab - 1), device=device)
    try:
        outputs: int = model(tokens).shape[-1]
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"The model failed on token ids of shape {tuple(tokens.shape)}. "
            f"{describe_exception(error)}. If its sequences are shorter, lower model.context. If "
            "it takes other inputs, return a normlab.Task."
        ) from error
    if outputs < vocab:
        raise InputError(
            f"The model's vocabulary is too small: it has {outputs:,} outputs, and the data has "
            f"{vocab:,} tokens. {remedy}"
        )
    try:
        model(torch.full_like(tokens, vocab - 1))
    except (IndexError, RuntimeError) as error:
        raise InputError(
            f"The model's vocabulary is too small: it does not take token {vocab - 1:,}, the "
            f"data's last. {describe_exception(error)}. {remedy}"
        ) from error
    return outputs
