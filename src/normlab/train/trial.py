"""One run, from fresh weights or a checkpoint to its record."""

import math
import platform
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from normlab.errors import DamagedFileError
from normlab.measure.recorder import take_snapshot
from normlab.measure.weights import WeightChange
from normlab.records import RunRecord, Snapshot, is_gone
from normlab.spec import TrainSpec
from normlab.train.checkpoint import UnsavableError, load_checkpoint, save_checkpoint
from normlab.train.device import describe_device
from normlab.train.history import History, snapshot_steps
from normlab.train.loop import Loss, Update, train
from normlab.train.problem import Problem
from normlab.train.seeding import seed_streams
from normlab.version import __version__

CHECKPOINT_SECONDS = 8.0
_SAVING_SHARE = 0.05  # a large model saves less often, so that saving stays this cheap
_SECONDS_AHEAD = 0.25  # how long updates are queued on an accelerator before their losses are read


class Trial:
    def __init__(self, problem: Problem, spec: TrainSpec, seed: int, device: str = "cpu") -> None:
        self.problem, self.spec, self.seed, self.device = problem, spec, seed, device
        self.seconds_ahead = 0.0 if device == "cpu" else _SECONDS_AHEAD
        self.resumed_from = 0
        self._can_save = True

    def run(
        self,
        run_id: str,
        checkpoint: Path,
        on_progress: Callable[[int, float], None],
        on_note: Callable[[str], None],
        should_stop: Callable[[], bool],
    ) -> RunRecord | None:
        """Train to the end. If told to stop first, save a checkpoint and return None."""
        started = time.monotonic()
        history = self._resume(checkpoint, on_note)
        history = history or History(
            initial_loss=self.problem.score(), snapshots=[self.snapshot(0)]
        )
        self.resumed_from, earlier_seconds = history.step, history.seconds
        steps, measured = self.spec.steps, snapshot_steps(self.spec.steps)
        next_save = started + CHECKPOINT_SECONDS
        for updates, losses in self._read_in_groups(self.resumed_from, measured):
            for update, loss in zip(updates, losses, strict=True):
                history.add(update.step, update.rate, loss, steps)
                if not math.isfinite(loss):
                    history.seconds = earlier_seconds + time.monotonic() - started
                    return self._record(run_id, history, math.nan)
            on_progress(history.step, losses[-1])
            if history.step in measured:
                history.snapshots.append(self.snapshot(history.step, self._update.relative_sizes()))
                self._note_lost_signal(history.snapshots, on_note)
            now, stopping = time.monotonic(), should_stop()
            if self._can_save and (stopping or now >= next_save):
                history.seconds = earlier_seconds + now - started
                self._can_save = self._save(checkpoint, history, on_note)
                if stopping and self._can_save:
                    return None
                next_save = now + max(CHECKPOINT_SECONDS, (time.monotonic() - now) / _SAVING_SHARE)
        loss = history.initial_loss if steps == 0 else self.problem.score()
        history.seconds = earlier_seconds + time.monotonic() - started
        return self._record(run_id, history, loss)

    def updates(self, start: int = 0) -> Iterator[Update]:
        problem = self.problem
        compiled = torch.compile(problem.loss) if self.spec.compile else problem.loss
        kind, in_bfloat16 = torch.device(self.device).type, self.spec.precision == "bfloat16"

        def loss_of(batch: Any) -> Loss:
            if not in_bfloat16:
                return compiled(batch)
            with torch.autocast(kind, torch.bfloat16):
                return compiled(batch)

        model, optimizer = problem.model, problem.optimizer
        return train(model, optimizer, loss_of, problem.batches_at, self.spec, self.seed, start)

    def snapshot(self, step: int, updates: Sequence[float] = ()) -> Snapshot:
        problem = self.problem
        seed_streams(0, "snapshot")
        batch = problem.probe_batch()
        return take_snapshot(
            problem.model, problem.blocks, lambda: problem.loss(batch).reported, step, updates
        )

    def _read_in_groups(
        self, start: int, measured: set[int]
    ) -> Iterator[tuple[list[Update], list[float]]]:
        """The updates with their losses, so that the device is waited for once a group."""
        group: list[Update] = []
        last_read = time.monotonic()
        updates = self.updates(start)
        for step in range(start + 1, self.spec.steps + 1):
            if step in measured:
                self._update = WeightChange(self.problem.blocks)
            group.append(update := next(updates))
            if update.step in measured or time.monotonic() - last_read >= self.seconds_ahead:
                yield group, torch.stack([each.loss for each in group]).tolist()
                group, last_read = [], time.monotonic()

    def _note_lost_signal(self, snapshots: list[Snapshot], on_note: Callable[[str], None]) -> None:
        """Measured in float32, whatever the precision of the training."""
        *earlier, latest = (is_gone(each.head, low_precision=False) for each in snapshots)
        if latest and not any(earlier):
            on_note(f"At step {snapshots[-1].step:,}, its output no longer depends on its input.")

    def _save(self, checkpoint: Path, history: History, on_note: Callable[[str], None]) -> bool:
        try:
            problem = self.problem
            save_checkpoint(checkpoint, problem.model, problem.optimizer, history.model_dump())
        except UnsavableError as error:
            on_note(f"The optimizer's state holds a {error}, so a stopped run will start again.")
            return False
        return True

    def _resume(self, checkpoint: Path, on_note: Callable[[str], None]) -> History | None:
        try:
            content = load_checkpoint(checkpoint, self.problem.model, self.problem.optimizer)
        except DamagedFileError as error:
            on_note(f"{error}, so its run starts again.")
            return None
        return History.model_validate(content) if content else None

    def _record(self, run_id: str, history: History, loss: float) -> RunRecord:
        trained, problem = self.spec.steps > 0, self.problem
        gradient = history.snapshots[0].gradient or [None]
        prompt, sample = problem.sample() if trained else ("", "")
        return RunRecord(
            id=run_id,
            seed=self.seed,
            status=problem.judge(loss, history.initial_loss) if trained else "untrained",
            loss=loss,
            initial_loss=history.initial_loss,
            grad_ratio=gradient[-1] / gradient[0] if gradient[0] and gradient[-1] else None,
            steps_trained=history.step,
            resumed_from_step=self.resumed_from,
            seconds=round(history.seconds, 2),
            parameters=sum(parameter.numel() for parameter in problem.model.parameters()),
            curve=history.curve,
            snapshots=history.snapshots,
            prompt=prompt,
            sample=sample,
            predictions=problem.predictions() if trained else [],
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
