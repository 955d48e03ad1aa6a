"""Build a target's model, and read it on the first inputs that it accepts."""

import contextlib
import inspect
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from normlab.core.errors import InputError, describe_exception
from normlab.core.paths import user_path
from normlab.core.records import Issue
from normlab.core.spec import DataSpec, ModelSpec
from normlab.core.task import Task
from normlab.inspection.example_inputs import example_inputs
from normlab.inspection.hub import Hub
from normlab.inspection.lines import noting_lines
from normlab.inspection.probe import ForwardError, describe_inputs
from normlab.inspection.reading import Subject, read
from normlab.inspection.records import Reading
from normlab.probe.aside import borrowed
from normlab.train.batches import BatchStream
from normlab.train.user_models.bundle import resolve_target
from normlab.train.user_models.factory import ModelFactory, bind_arguments
from normlab.train.user_models.hub import quiet_transformers
from normlab.train.user_models.importing import UserCode

_TEXT_SHAPE = DataSpec().vocab, ModelSpec().context


def read_target(
    target: Any, inputs: Any, args: Mapping[str, Any], pretrained: bool, trust_remote_code: bool
) -> Reading:
    try:
        with contextlib.ExitStack() as stack:
            if isinstance(target, str | os.PathLike):
                bundle = resolve_target(os.fspath(target), trust_remote_code=trust_remote_code)
                if bundle.kind == "hub":
                    stack.enter_context(quiet_transformers())
                    return _first_reading(Hub(bundle).subjects(args, pretrained), inputs)
                # Findings name the file as the user did.
                bundle = bundle.model_copy(update={"path": str(user_path(bundle.home))})
                target = stack.enter_context(UserCode(bundle)).load()
            if pretrained:
                raise InputError(
                    "--pretrained is for Hugging Face names. Let a factory load its weights."
                )
            with noting_lines() as made_at:
                model, own_inputs = _made_by(target, args)
            on_meta = any(parameter.is_meta for parameter in model.parameters())
            subject = Subject(model, None, "meta" if on_meta else "real", made_at=made_at)
            return _first_reading([subject], own_inputs if inputs is None else inputs)
    except SystemExit as error:  # its exit code must not pass for normlab's
        raise InputError(f"The model exited. {describe_exception(error)}") from error


def factory_findings(
    factory: ModelFactory, context: int, vocab: int, is_trained: bool
) -> list[Issue]:
    """What is wrong with a model that is about to be trained, read on its own kind of batch."""
    with noting_lines() as made_at:
        model = factory.model(0)
    subject = Subject(model, None, weights="trained" if is_trained else None, made_at=made_at)
    if isinstance(factory.task, Task):
        return _first_reading([subject], _task_inputs(factory.task, model)).findings
    return _first_reading([subject], torch.randint(2, max(3, vocab), (3, context))).findings


def _first_reading(subjects: Iterable[Subject], inputs: Any) -> Reading:
    failure = None
    for subject in subjects:
        failure = None
        for attempt in example_inputs(subject.model) if inputs is None else [inputs]:
            made = [f"The inputs were made up: {describe_inputs(attempt)}."] * (inputs is None)
            try:
                return read(
                    replace(
                        subject,
                        inputs=attempt,
                        notes=subject.notes + made,
                        has_made_up_inputs=inputs is None,
                    )
                )
            except ForwardError as error:
                failure = failure or error
    if inputs is not None and failure:
        raise failure
    raise InputError(
        "normlab could not make inputs that the model accepts. Pass some, or write a factory "
        f"that returns (model, inputs). {failure or ''}".strip()
    )


def _task_inputs(task: Task, model: nn.Module) -> Any:
    """What the task's loss passes to the model for its first batch."""
    calls: list[Any] = []
    with borrowed(model) as lent, contextlib.suppress(Exception):  # the trace will name any fault
        lent.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True)
        task.loss(lent, BatchStream(task.batches, seed=0).at(0))
    args, kwargs = calls[0] if calls else (None, {})
    names = inspect.signature(model.forward).parameters
    return dict(zip(names, args or (), strict=False)) | kwargs if kwargs else args


def _made_by(target: Any, args: Mapping[str, Any]) -> tuple[nn.Module, Any]:
    """The model, and any example inputs that came with it."""
    if isinstance(target, Task):
        model, _ = _made_by(target.model, args)
        return model, _task_inputs(target, model)
    if callable(target) and not isinstance(target, nn.Module):
        make = bind_arguments(target, args, _TEXT_SHAPE)
        try:
            target = make()
        except Exception as error:
            raise InputError(f"The factory raised. {describe_exception(error)}") from error
        if isinstance(target, Task):
            return _made_by(target, {})
    elif args:
        raise InputError("model.args are for a factory or a config, and this model is built.")
    if isinstance(target, nn.Module):
        return target, None
    if isinstance(target, tuple | list) and len(target) > 1 and isinstance(target[0], nn.Module):
        return target[0], target[1] if len(target) == 2 else tuple(target[1:])
    raise InputError(
        f"Expected a torch.nn.Module, or one with example inputs, and got {type(target).__name__}."
    )
