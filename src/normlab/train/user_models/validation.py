"""Validate a user's model before training: refuse one whose result would mislead."""

import contextlib
import hashlib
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
from normlab.train.problem import Problem
from normlab.train.seeding import seed_streams
from normlab.train.user_models.causality import check_token_model
from normlab.train.user_models.factory import ModelFactory
from normlab.train.user_models.file_access import check_unchanged, files_read
from normlab.train.user_models.importing import UserCode
from normlab.train.user_models.pickling import tensor_bytes
from normlab.train.user_models.resolved import UserModel
from normlab.train.user_models.targets import factory_for
from normlab.train.user_models.task_problem import (
    MOST_VALIDATION_BATCHES,
    TaskProblem,
    data_fingerprint,
    is_in_nats,
)

# Weights, gradients and two moments; on a CPU also the copies that a checkpoint makes.
_COPIES_ON_CPU, _COPIES_ON_DEVICE = 9, 4
_PROCESS_BYTES = 600_000_000  # Python, torch and a library of models
_PROBED_ROWS = 2


def validate(
    code: UserCode, bundle_file: str, spec: RunSpec, corpus: Corpus, device: str, memory: int
) -> UserModel:
    """`memory` is the device's, in bytes."""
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
    """For a target of which it is not yet known whether it builds a model or a task."""
    factory = factory_for(code, spec, vocab)
    is_task = code.bundle.kind != "hub" and _makes_task(factory)
    return factory_for(code, spec, vocab, makes_task=True) if is_task else factory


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

    fresh = spec.model_copy(update={"model": spec.model.model_copy(update={"pretrained": False})})
    fitting(
        _size_without_building(
            factory_for(code, fresh, vocab) if spec.model.pretrained else factory
        )
    )
    # Two sequences show what a batch will need, and cannot themselves exhaust the memory.
    train = spec.train.model_copy(update={"batch": _PROBED_ROWS, "accumulate": 1})
    few = spec.model_copy(update={"train": train})
    problem = factory.problem(few, corpus, 0, device)
    built_shapes = _shapes(problem)
    notes = [*bundle.notes, *factory.notes]
    notes += [] if bundle.kind == "hub" else _freshness_notes(problem.model, factory.model(1))
    if not isinstance(factory.task, Task):
        causal = factory.task == "next-token"
        notes += check_token_model(problem.model, spec.model.context, vocab, causal, device)
        problem = factory.problem(few, corpus, 0, device)  # that check disturbs the weights
    loss, kept = _first_loss(problem)
    if not isinstance(problem, TaskProblem):
        kept = kept * spec.train.batch // _PROBED_ROWS
    shapes = [(name, *weight.shape) for name, weight in problem.model.named_parameters()]
    if any(len({*map(type, stack)}) > 1 for stack in find_stacks(problem.model)):
        shapes.append(("mixed stack",))  # 0.1.0 missed some such blocks: reuse none of its runs
    if spec.model.pretrained:  # a checkpoint may change under its name
        content = hashlib.sha256()
        for weight in problem.model.parameters():
            content.update(tensor_bytes(weight))
        shapes.append((content.hexdigest(),))
    parameters = sum(weight.numel() for weight in problem.model.parameters())
    record = TargetRecord(
        id=digest(shapes),
        task="own" if isinstance(factory.task, Task) else factory.task,
        parameters=parameters,
        bytes_needed=fitting(parameters, kept),
        notes=notes,
    )
    if isinstance(problem, TaskProblem):
        record = _with_task(record, problem, loss)
    return record, built_shapes


def _with_task(record: TargetRecord, problem: TaskProblem, loss: Tensor) -> TargetRecord:
    task, notes = problem.task, list(record.notes)
    if task.validation is None:
        notes.append(
            f"The task has no validation batches, so runs are scored on {len(problem.validation)} "
            "drawn from its training batches."
        )
    elif len(problem.validation) == MOST_VALIDATION_BATCHES:
        notes.append(f"Runs are scored on the first {MOST_VALIDATION_BATCHES} validation batches.")
    if problem.optimizer.schedule_free and problem.spec.schedule != "constant":
        notes.append(
            f"{problem.optimizer.name} needs no schedule, and normlab applies one on top of it. "
            "For none, add --set train.schedule=constant."
        )
    found = {
        "id": digest([record.id, data_fingerprint(task)]),
        "in_nats": is_in_nats(loss) if task.in_nats is None else task.in_nats,
        "optimizer": problem.optimizer.name if task.optimizer else "",
        "beta2": problem.optimizer.beta2 if task.optimizer else None,
        "scored_batches": len(problem.validation),
        "notes": notes,
    }
    return record.model_copy(update=found)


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


def _makes_task(factory: ModelFactory) -> bool:
    if isinstance(factory.task, Task):
        return False
    with contextlib.suppress(Exception), _weightless():
        return isinstance(factory.make(), Task)
    seed_streams(0, "task")
    return isinstance(factory.make(), Task)


def _size_without_building(factory: ModelFactory) -> int:
    """The number of weights; 0 for a model that cannot be built without them."""
    with contextlib.suppress(Exception), _weightless():
        return sum(weight.numel() for weight in factory.model(0).parameters())
    return 0


@contextlib.contextmanager
def _weightless() -> Iterator[None]:
    """Puts each new weight on the meta device. Other tensors, such as a task's data, stay real."""

    def to_meta(_module: nn.Module, _name: str, weight: nn.Parameter) -> Any:
        return None if weight.is_meta else nn.Parameter(weight.to("meta"), weight.requires_grad)

    with (
        nn.modules.module.register_module_parameter_registration_hook(to_meta),
        # A factory may end in `.to(device)`, which a meta weight would refuse.
        mock.patch.object(nn.Module, "_apply", lambda module, *_, **__: module),
    ):
        yield
