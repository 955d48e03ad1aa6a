"""What a worker does with a job, on this machine or on a cluster's."""

import contextlib
import math
import time
from collections.abc import Callable
from functools import cache, lru_cache
from pathlib import Path

import torch

from normlab.core.errors import ModelChangedError, ModelFaultError, describe_exception
from normlab.core.machine import memory_limit
from normlab.core.readings import finite
from normlab.core.records import Issue
from normlab.core.spec import NORM, OPTIMIZER, PLACEMENT, SCHEDULE
from normlab.core.store.folder import Store
from normlab.core.text import listing
from normlab.model.placements.built_in import BUILT_IN
from normlab.studies.runner.job import Job, Message
from normlab.train.checkpoint import save_weights
from normlab.train.data.corpus import Corpus, StoredCorpus
from normlab.train.device import devices_for, free_memory, prepare_device
from normlab.train.text_problems import built_in_problem
from normlab.train.trial import Trial
from normlab.train.user_models.bundle import read_bundle
from normlab.train.user_models.importing import (
    UserCode,
    check_unchanged,
    files_read,
    send_user_code_by_value,
)
from normlab.train.user_models.parts import BuiltInModel, UnvalidatedModel, UserModel, load_part
from normlab.train.user_models.rehearsal import as_decay, as_norm, as_optimizer, rehearse
from normlab.train.user_models.validation import find_factory, validate, validated_problem

_PROGRESS_SECONDS = 0.25
_TIMING_SECONDS = 1.0
_RESUMING_SHARE = 0.1  # a run that is slow to resume pauses less often

Send = Callable[[Message], None]
_LEAKS_AND_OVERFLOWS = ("mask-leaks", "mixes-batch", "norm-mixes-positions", "non-finite")


def handle(job: Job, send: Send, should_stop: Callable[[], bool]) -> Message:
    """Carry out a job, and return its final message."""
    device, model = prepare_device(job.device, job.slot), job.model
    if job.purpose == "survey":
        free = (free_memory(each) for each in devices_for(job.device))
        # Asking has left a context, and its memory, on every GPU.
        free_bytes = tuple(filter(None, free))
        return Message(kind="answered", free_bytes=free_bytes, retire=device != "cpu")
    if device == "cpu":  # as the pool hides CUDA
        torch.backends.mps.is_available = lambda: False  # type: ignore[assignment]
    corpus = _corpus(job.data_folder, job.data_id)
    with contextlib.ExitStack() as entered:
        code = {name: _code(job.bundle_folder, name) for name in job.bundles}
        for each in code.values():
            entered.enter_context(each)
        if job.purpose == "validate":
            valid = _validated(job, code, corpus, device)
            # Code that caches what it has read would hide those files from the next validation.
            return Message(kind="answered", model=valid, retire=bool(valid.files))
        assert not isinstance(model, UnvalidatedModel)
        trial = _trial(job, code, corpus, device)
        files = dict(file for part in job.parts.values() for file in part.files.items())
        check_unchanged(files)
        if job.purpose == "time":
            return Message(kind="answered", seconds=_time_steps(trial))
        return _train(job, files | model.files, trial, send, should_stop)


def _validated(
    job: Job, code: dict[str, UserCode], corpus: Corpus, device: str
) -> UserModel | BuiltInModel:
    if job.model.bundle:
        valid = _examine(job, code[job.model.bundle], corpus, device)
        if job.parts:
            _trial(job.model_copy(update={"model": valid}), code, corpus, device)
        return valid
    names = [*job.spec.own_parts().values()] or [job.spec.model.placement]
    with files_read(*(each.bundle for each in code.values())) as files:
        notes = rehearse(lambda: _trial(job, code, corpus, device), listing(names), job.vocab)
    return BuiltInModel(files=files, notes=notes)


def _trial(job: Job, code: dict[str, UserCode], corpus: Corpus, device: str) -> Trial:
    spec, model = job.spec, job.model
    own = {key: load_part(key, code[part.bundle]) for key, part in job.parts.items()}
    if isinstance(model, UserModel):
        problem = validated_problem(model, code[model.bundle], spec, corpus, job.seed, device)
    else:
        rule = own.get(PLACEMENT) or BUILT_IN[spec.model.placement]
        make_norm = as_norm(own[NORM], spec.model.norm) if NORM in own else None
        problem = built_in_problem(spec, rule, corpus, job.seed, device, make_norm)
    if OPTIMIZER in own:
        problem.optimizer = as_optimizer(own[OPTIMIZER], problem.model, spec.train)
    decay = as_decay(own[SCHEDULE], spec.train) if SCHEDULE in own else None
    return Trial(problem, spec.train, job.seed, device, job.until, decay)


@cache
def _code(folder: str, bundle: str) -> UserCode:
    send_user_code_by_value()
    return UserCode(read_bundle(Path(folder, bundle)))


@lru_cache(maxsize=4)
def _corpus(folder: str, data_id: str) -> Corpus:
    return StoredCorpus(Path(folder), data_id).open()


def _train(
    job: Job, files: dict[str, str], trial: Trial, send: Send, should_stop: Callable[[], bool]
) -> Message:
    started, last_sent, pause_at = time.monotonic(), -math.inf, math.inf

    def on_progress(step: int, loss: float) -> None:
        nonlocal last_sent, pause_at
        now = time.monotonic()
        if job.pause_after is not None and pause_at == math.inf:
            resuming = now - started if trial.resumed_from else 0.0
            pause_at = now + max(job.pause_after, resuming / _RESUMING_SHARE)
        if now - last_sent >= _PROGRESS_SECONDS:
            last_sent = now
            send(Message(kind="progress", step=step, loss=finite(loss)))

    store = Store(Path(job.out))
    checkpoint = store.checkpoint_path(job.id)
    run = trial.run(
        job.id,
        checkpoint,
        on_progress,
        lambda text: send(Message(kind="note", text=f"{job.label}: {text}")),
        lambda: should_stop() or time.monotonic() >= pause_at,
    )
    try:
        check_unchanged(files)
    except ModelChangedError:
        checkpoint.unlink(missing_ok=True)  # it may have trained on either version
        raise
    if run is None:
        return Message(kind="paused", step=trial.resumed_from)
    if job.keeps_weights:
        save_weights(store.weights_path(job.id), trial.problem.model)
    store.write_run(run)
    checkpoint.unlink(missing_ok=True)
    return Message(kind="done", run=run, step=trial.resumed_from)


def _time_steps(trial: Trial) -> float:
    """Seconds for one update. The first is left out: it allocates everything."""
    updates = trial.updates()
    next(updates).loss.item()
    started, count, elapsed = time.monotonic(), 0, 0.0
    for update in updates:
        update.loss.item()
        count, elapsed = count + 1, time.monotonic() - started
        if elapsed >= _TIMING_SECONDS:
            break
    return elapsed / count


def _examine(job: Job, code: UserCode, corpus: Corpus, device: str) -> UserModel:
    """Validate a user's model, and inspect it where that helps."""
    assert job.model.bundle
    memory = free_memory(device) or memory_limit()
    try:
        model = validate(code, job.model.bundle, job.spec, corpus, device, memory)
    except ModelFaultError as error:
        causes = [issue for issue in _findings(job, code) if issue.code in _LEAKS_AND_OVERFLOWS]
        where = "".join(f" `inspect` finds why: {i.message} {i.remedy}" for i in causes[:1])
        raise ModelFaultError(f"{error}{where}") from error
    if not job.inspects:
        return model
    record = model.record.model_copy(update={"findings": _findings(job, code)})
    return model.model_copy(update={"record": record})


def _findings(job: Job, code: UserCode) -> list[Issue]:
    from normlab.inspection.targets import factory_findings  # slow to import

    model = job.spec.model
    try:
        factory = find_factory(code, job.spec, job.vocab)
        return factory_findings(factory, model.context, job.vocab, model.pretrained)
    except Exception as error:  # a model that cannot be traced may train all the same
        message = f"The model could not be inspected. {describe_exception(error)}"
        return [Issue("not-inspected", message, "Try `normlab inspect` on it.", fault=False)]
