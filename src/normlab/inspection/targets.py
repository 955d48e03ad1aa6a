"""Build a target's model, and read it on the first inputs that it accepts."""

import contextlib
import inspect
import os
import traceback
from collections.abc import Iterable, Iterator, Mapping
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
from normlab.inspection.passes import ForwardError
from normlab.inspection.reading import Subject, read
from normlab.inspection.records import Analysis
from normlab.inspection.tracing import noting_lines
from normlab.probe.aside import borrowed, seeded
from normlab.train.user_models import hub
from normlab.train.user_models.bundle import Bundle, refusal, resolve_target
from normlab.train.user_models.factory import ModelFactory, bind_arguments
from normlab.train.user_models.importing import UserCode
from normlab.train.user_models.task_problem import BatchStream

_TEXT_SHAPE = DataSpec().vocab, ModelSpec().context
LARGEST_REAL = 250_000_000  # parameters; above it, a config is traced without weights


def read_target(
    target: Any, inputs: Any, args: Mapping[str, Any], pretrained: bool, trust_remote_code: bool
) -> Analysis:
    try:
        with contextlib.ExitStack() as stack:
            stack.enter_context(seeded())  # so that the same command gives the same measurements
            if isinstance(target, str | os.PathLike):
                bundle = resolve_target(os.fspath(target), trust_remote_code=trust_remote_code)
                if bundle.kind == "hub":
                    stack.enter_context(hub.quiet_transformers())
                    return _first_analysis(_hub_subjects(bundle, args, pretrained), inputs)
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
            subject = Subject(model, "meta" if on_meta else "real", made_at=made_at)
            return _first_analysis([subject], own_inputs if inputs is None else inputs)
    except SystemExit as error:  # its exit code must not pass for normlab's
        raise InputError(f"The model exited. {describe_exception(error)}") from error


def factory_findings(
    factory: ModelFactory, context: int, vocab: int, is_trained: bool
) -> list[Issue]:
    """What is wrong with a model that is about to be trained, read on its own kind of batch."""
    with noting_lines() as made_at:
        model = factory.model(0)
    subject = Subject(model, weights="trained" if is_trained else None, made_at=made_at)
    if isinstance(factory.task, Task):
        return _first_analysis([subject], _task_inputs(factory.task, model)).findings
    return _first_analysis([subject], torch.randint(2, max(3, vocab), (3, context))).findings


def _first_analysis(subjects: Iterable[Subject], inputs: Any) -> Analysis:
    failure, weightless = None, None
    for subject in subjects:
        failure = None
        if weightless and subject.mode == "meta":
            continue
        for attempt in example_inputs(subject.model) if inputs is None else [inputs]:
            try:
                analysis = _read_as_it_runs(subject, attempt, are_made_up=inputs is None)
            except ForwardError as error:
                failure = failure or error
                continue
            if weightless:  # only a copy with weights can confirm a fault
                return replace(weightless, findings=analysis.findings)
            if subject.mode != "meta" or all(each.code != "unknown" for each in analysis.findings):
                return analysis
            weightless = analysis
            break
    if weightless:
        return weightless
    if inputs is not None and failure:
        raise failure
    raise InputError(
        "normlab could not make inputs that the model accepts. Pass some, or write a factory "
        f"that returns (model, inputs). {failure or ''}".strip()
    )


def _read_as_it_runs(subject: Subject, inputs: Any, are_made_up: bool) -> Analysis:
    """Read in eval mode, apart from modules that run only in training mode.

    LeViT's attention, for one, needs a table in eval mode that only a call of `eval()` makes.
    """
    try:
        return read(subject, inputs, are_made_up)
    except ForwardError as error:
        kind = _kind_that_asks_its_mode(error)
        modules = [each for each in subject.model.modules() if type(each) is kind and each.training]
        note = f"{kind.__name__} failed in eval mode, so it was read in training mode."
        if not modules or note in subject.notes:
            raise
        with contextlib.ExitStack() as hooks, contextlib.suppress(ForwardError):
            for module in modules:
                hooks.enter_context(module.register_forward_pre_hook(_in_training))
            noted = replace(subject, notes=[*subject.notes, note])
            return _read_as_it_runs(noted, inputs, are_made_up)
        raise


def _in_training(module: nn.Module, _args: Any) -> None:
    module.training = True


def _kind_that_asks_its_mode(error: ForwardError) -> type:
    """The class of the innermost code that was running and reads `training`, but for torch's."""
    frames = traceback.walk_tb((error.__cause__ or error).__traceback__)
    kinds = [type(f.f_locals.get("self")) for f, _ in frames if "training" in f.f_code.co_names]
    return next((k for k in reversed(kinds) if not k.__module__.startswith("torch.")), object)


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


def _hub_subjects(bundle: Bundle, args: Mapping[str, Any], pretrained: bool) -> Iterator[Subject]:
    """The ways to trace a Hugging Face model, best first. Each is built only when asked for."""
    config = hub.load_config(bundle, args)
    if pretrained:
        model, notes = hub.load_pretrained(bundle, _class_for(bundle, config), config)
        yield Subject(model, "real", "trained", notes=notes)
        return
    skeleton = _build(bundle, config, "meta")
    size = sum(parameter.numel() for parameter in skeleton.parameters())
    if size <= LARGEST_REAL:
        note = "Built from the config with fresh weights; none were downloaded."
        yield Subject(_build(bundle, config, "cpu"), "real", "fresh", notes=[note])
        return
    yield Subject(skeleton, "meta")
    yield Subject(skeleton.to(torch.bfloat16), "meta")  # some experts take nothing else
    small = hub.shrunken(config, widest_mlp=32)
    if sum(p.numel() for p in _build(bundle, small, "meta").parameters()) <= 4 * LARGEST_REAL:
        yield Subject(_build(bundle, small, "cpu"), "shrunken", parameters=size)


def _class_for(bundle: Bundle, config: Any) -> Any:
    """The architecture that the config names, or else the most usual head."""
    transformers = hub.import_transformers()
    remote = getattr(config, "auto_map", None) or {}
    for name in getattr(config, "architectures", None) or []:
        if not (remote and bundle.trust_remote_code) and hasattr(transformers, name):
            return getattr(transformers, name)
    for head in ("Seq2SeqLM", "MaskedLM", "CausalLM"):
        auto = getattr(transformers, f"AutoModelFor{head}")
        if (head == "Seq2SeqLM" or not config.is_encoder_decoder) and hub.has_head(config, auto):
            return auto
    return transformers.AutoModel


def _build(bundle: Bundle, config: Any, device: str) -> Any:
    try:
        with torch.device(device), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return hub.build_fresh(bundle, _class_for(bundle, config), config)
    except Exception as error:
        raise refusal(bundle.target, "build", error) from error
