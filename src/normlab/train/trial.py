"""One run, from fresh weights or a checkpoint to its record."""

import math
import platform
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from normlab.core.errors import DamagedFileError
from normlab.core.readings import Snapshot, finite
from normlab.core.records import LONGEST_LOOK, CurvePoint, RunRecord, RunStatus, Until
from normlab.core.schedule import OwnDecay
from normlab.core.spec import TrainSpec
from normlab.probe.aside import SidePass, relative_change
from normlab.probe.judging.look import Glance, is_marginal, look_outcome
from normlab.probe.judging.thresholds import FIRST_EVIDENCE, is_gone
from normlab.probe.judging.trial import Score, TrialJudge
from normlab.probe.ramp import Ramp, Response
from normlab.probe.recorder import Recorder
from normlab.probe.weights import WeightChange
from normlab.train.checkpoint import UnsavableError, load_checkpoint, save_checkpoint
from normlab.train.device import describe_device
from normlab.train.history import History, look_steps, snapshot_steps
from normlab.train.loop import Loss, Update, train
from normlab.train.problem import Problem
from normlab.version import __version__

CHECKPOINT_SECONDS = 8.0
_SAVING_SHARE = 0.05  # a large model saves less often, so that saving stays this cheap
_SECONDS_AHEAD = 0.25  # how long updates are queued on an accelerator before their losses are read
_LOOK_SAVES_AFTER = 120.0  # seconds; most end sooner, and a large model is slow to save
_TIME_TO_RECOVER = 0.25  # of a run; near the edge, a signal that was gone may come back


class Trial:
    """Trains a problem, and measures, judges and saves it on the way."""

    def __init__(
        self,
        problem: Problem,
        spec: TrainSpec,
        seed: int,
        device: str = "cpu",
        until: Until = "end",
        own_decay: OwnDecay | None = None,
    ) -> None:
        self.problem, self.spec, self.seed, self.device = problem, spec, seed, device
        self.until, self.is_look = until, until == "start"
        self.last_step = min(spec.steps, LONGEST_LOOK) if self.is_look else spec.steps
        self.seconds_ahead = 0.0 if device == "cpu" else _SECONDS_AHEAD
        self.own_decay, self.resumed_from = own_decay, 0
        self._can_save, self._side_pass = True, SidePass(problem.model, problem.blocks)

    def run(
        self,
        run_id: str,
        checkpoint: Path,
        on_progress: Callable[[int, float], None],
        on_note: Callable[[str], None],
        should_stop: Callable[[], bool],
    ) -> RunRecord | None:
        """Train as far as `until` asks. If told to stop, save a checkpoint and return None."""
        started = time.monotonic()
        history = self._resume(checkpoint, on_note)
        history = history or History(
            initial_loss=self.problem.brief_score().loss if self.is_look else self.problem.score(),
            snapshots=[self.snapshot(0)],
            ramp=Ramp() if self.spec.has_auto_warmup else None,
        )
        self.resumed_from, earlier_seconds = history.step, history.seconds
        steps = self.last_step
        measured = look_steps(steps) if self.is_look else snapshot_steps(steps)
        next_save = started + (_LOOK_SAVES_AFTER if self.is_look else CHECKPOINT_SECONDS)

        def record(status: RunStatus, score: Score) -> RunRecord:
            history.seconds = earlier_seconds + time.monotonic() - started
            return self._record(run_id, history, status, score)

        for updates, losses in self._read_in_groups(history, measured):
            for update, loss in zip(updates, losses, strict=True):
                history.add(update.step, update.rate, loss, steps)
                if not math.isfinite(loss):
                    return record("diverged", Score(math.nan))
            on_progress(history.step, losses[-1])
            if self._validates_at(history.step):
                loss, rate = self.problem.score(), updates[-1].rate
                history.validation.append(CurvePoint(step=history.step, rate=rate, loss=loss))
            if history.step in measured:
                sizes = [] if self.is_look else self._change.relative_sizes(self.problem.blocks)
                history.snapshots.append(self.snapshot(history.step, [*map(float, sizes)]))
                if self.until == "end":
                    self._note_lost_signal(history.snapshots, on_note)
                elif outcome := self._early_outcome(history):
                    return record(*outcome)
            now, stopping = time.monotonic(), should_stop()
            if self._can_save and (stopping or now >= next_save):
                history.seconds = earlier_seconds + now - started
                self._can_save = self._save(checkpoint, history, on_note)
                if stopping and self._can_save:
                    return None
                next_save = now + max(CHECKPOINT_SECONDS, (time.monotonic() - now) / _SAVING_SHARE)
        if steps == 0:
            return record("untrained", Score(history.initial_loss))
        score = self.problem.with_baseline(self.problem.score())
        if self.spec.validate_every:
            history.validation.append(
                history.curve[-1].model_copy(update={"loss": finite(score.loss)})
            )
        return record(self.judge(history).outcome(score), score)

    def _validates_at(self, step: int) -> bool:
        every = self.spec.validate_every
        return bool(every) and step % every == 0 and step < self.last_step and not self.is_look

    def _early_outcome(self, history: History) -> tuple[RunStatus, Score] | None:
        """The status and score to stop with, or None to train on."""
        judge, is_last = self.judge(history), history.step == self.last_step
        is_lost = judge.status == "collapsed" and judge.is_signal_gone
        if not self.is_look:
            may_stop = _TIME_TO_RECOVER * self.last_step <= history.step < self.last_step
            return ("collapsed", self.problem.brief_score()) if is_lost and may_stop else None
        is_lost = is_lost or judge.status == "diverged"
        glance, score = Glance(history.step, judge.signal.value, is_lost), Score(math.nan)
        if is_lost or is_last or (history.step >= FIRST_EVIDENCE and not judge.is_signal_weak):
            score = self.problem.brief_score()
            outcome, lead = judge.outcome(score), judge.lead(score)
            is_lost = (is_lost or score.is_blind) and outcome in ("collapsed", "diverged")
            glance = glance._replace(is_lost=is_lost, outcome=outcome, lead=lead)
        history.glances.append(glance)
        return (
            (status, score) if (status := look_outcome(history.glances, self.last_step)) else None
        )

    def judge(self, history: History) -> TrialJudge:
        weights, ends = self.problem.model.parameters(), self._side_pass.stack_ends
        is_16_bit = any(w.is_floating_point() and w.element_size() < 4 for w in weights)
        return TrialJudge(history.initial_loss, history.snapshots, history.curve, ends, is_16_bit)

    def updates(self, start: int = 0, ramp: Ramp | None = None) -> Iterator[Update]:
        problem = self.problem
        if self.spec.compile:  # after eight models, torch would stop compiling without a word
            torch.compiler.reset()
        compiled = torch.compile(problem.loss) if self.spec.compile else problem.loss
        kind, in_bfloat16 = torch.device(self.device).type, self.spec.precision == "bfloat16"

        def loss_of(batch: Any) -> Loss:
            if not in_bfloat16:
                return compiled(batch)
            with torch.autocast(kind, torch.bfloat16):
                return compiled(batch)

        parts = problem.model, problem.optimizer, loss_of, problem.batches_at
        if ramp is None:
            return train(*parts, self.spec, self.seed, start, own_decay=self.own_decay)
        updates = train(*parts, self.spec, self.seed, start, lambda: ramp.share, self.own_decay)
        return self._advancing(ramp, updates)

    def _advancing(self, ramp: Ramp, updates: Iterator[Update]) -> Iterator[Update]:
        """Move an automatic warmup on after each update, as AutoWarmup does in a script."""
        problem, side_pass = self.problem, self._side_pass

        def listen() -> list[Recorder]:
            return side_pass.listen(partial(problem.loss, b) for b in problem.fixed_batches())

        def head_before() -> torch.Tensor | None:
            return listen()[-1].head_stream if ramp.is_reading_due and not ramp.is_done else None

        before = head_before()
        for update in updates:
            if not ramp.is_done:
                response = Response()
                if ramp.is_reading_due:
                    change = relative_change(before, (recorders := listen())[-1].head_stream)
                    response = Response(side_pass.lowest_signal(recorders), change)
                ramp.advance(response)
                before = head_before()
            yield update

    def snapshot(self, step: int, updates: Sequence[float] = ()) -> Snapshot:
        def loss(batch: Any) -> torch.Tensor:
            return self.problem.loss(batch).reported

        losses = [partial(loss, batch) for batch in self.problem.fixed_batches()]
        return self._side_pass.snapshot(losses, step, updates, with_gradients=not self.is_look)

    def _read_in_groups(
        self, history: History, measured: set[int]
    ) -> Iterator[tuple[list[Update], list[float]]]:
        """The updates with their losses, so that the device is waited for once a group."""
        group: list[Update] = []
        last_read = time.monotonic()
        updates = self.updates(history.step, history.ramp)
        for step in range(history.step + 1, self.last_step + 1):
            if step in measured and not self.is_look:
                self._change = WeightChange(self.problem.blocks)
            group.append(update := next(updates))
            is_read = update.step in measured or self._validates_at(update.step)
            if is_read or time.monotonic() - last_read >= self.seconds_ahead:
                yield group, torch.stack([each.loss for each in group]).tolist()
                group, last_read = [], time.monotonic()

    def _note_lost_signal(self, snapshots: list[Snapshot], on_note: Callable[[str], None]) -> None:
        """Tell of a signal's first loss. Snapshots are in float32, however the run trains."""
        *earlier, latest = (is_gone(each.head, low_precision=False) for each in snapshots)
        if latest and not any(earlier):
            on_note(f"At step {snapshots[-1].step:,}, its output no longer depends on its input.")

    def _save(self, checkpoint: Path, history: History, on_note: Callable[[str], None]) -> bool:
        try:
            problem = self.problem
            save_checkpoint(checkpoint, problem.model, problem.optimizer, history.model_dump())
        except UnsavableError as error:
            on_note(f"A checkpoint cannot hold a {error}, so a stopped run will start again.")
            return False
        return True

    def _resume(self, checkpoint: Path, on_note: Callable[[str], None]) -> History | None:
        try:
            content = load_checkpoint(checkpoint, self.problem.model, self.problem.optimizer)
        except DamagedFileError as error:
            on_note(f"{error}, so its run starts again.")
            return None
        return History.model_validate(content) if content else None

    def _record(self, run_id: str, history: History, status: RunStatus, score: Score) -> RunRecord:
        has_sample, problem = self.spec.steps > 0 and not self.is_look, self.problem
        gradient, ramp = history.snapshots[0].gradient or [None], history.ramp
        judge = self.judge(history)
        prompt, sample = problem.sample() if has_sample else ("", "")
        return RunRecord(
            id=run_id,
            seed=self.seed,
            status=status,
            loss=score.loss,
            initial_loss=history.initial_loss,
            baseline=score.baseline,
            findings=judge.findings,
            signal=judge.signal.value if math.isfinite(score.loss) else None,
            stopped_early=history.step < self.spec.steps and math.isfinite(score.loss),
            is_marginal=self.is_look and status == "trained" and is_marginal(history.glances),
            grad_ratio=gradient[-1] / gradient[0] if gradient[0] and gradient[-1] else None,
            steps_trained=history.step,
            resumed_from_step=self.resumed_from,
            warmup_steps=ramp.length if ramp else None,
            warmup_fallback=ramp.fallback if ramp else None,
            seconds=round(history.seconds, 2),
            parameters=sum(parameter.numel() for parameter in problem.model.parameters()),
            curve=history.curve,
            validation=history.validation,
            snapshots=history.snapshots,
            prompt=prompt,
            sample=sample,
            predictions=problem.predictions() if has_sample else [],
            environment={
                "normlab": __version__,
                "python": platform.python_version(),
                "torch": str(torch.__version__),
                **describe_device(self.device),
                "kernels": problem.kernels,
                "precision": self.spec.precision,
                "compiled": self.spec.compile,
            },
        )
