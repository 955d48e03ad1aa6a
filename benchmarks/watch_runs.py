"""Trains one watched run to its end, for the benchmarks of the watcher."""

import json
import math
import statistics
from dataclasses import asdict, dataclass

import torch

import normlab
from normlab.live.records import WatchRecord
from normlab.probe.judge import Judge


@dataclass(frozen=True)
class Case:
    family: str
    placement: str
    lr: float
    warmup: int | str  # or "auto"
    dropout: float
    steps: int
    seed: int = 0
    bfloat16: bool = False

    @property
    def name(self):
        return "_".join(map(str, asdict(self).values())).replace(" ", "-")


def updates(problem, case):
    """A plain loop: AdamW, clipping at 1, and a cosine decay to a tenth. It yields each loss."""
    model, draw = problem.model.train(), torch.Generator().manual_seed(case.seed)
    optimizer = torch.optim.AdamW(model.parameters(), case.lr, (0.9, 0.95), fused=True)

    def share(step):
        decay = 0.55 + 0.45 * math.cos(math.pi * step / case.steps)
        return decay if case.warmup == "auto" else decay * min(1, (step + 1) / max(1, case.warmup))

    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, share)
    if case.warmup == "auto":
        schedule = normlab.AutoWarmup(optimizer, model, schedule)
    for _ in range(case.steps):
        with torch.autocast("cpu", torch.bfloat16, enabled=case.bfloat16):
            loss = problem.loss(model, problem.batch(draw, False))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        yield loss.item()


@torch.no_grad()
def gain(problem, batches=48):
    """Nats by which the validation loss beats the best guess that ignores the input."""
    draw, model = torch.Generator().manual_seed(12345), problem.model.eval()
    losses = [problem.loss(model, problem.batch(draw, True)).item() for _ in range(batches)]
    return problem.blind_loss - statistics.fmean(losses)


def prepare_process():
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)


def trained(build, case, folder):
    """The run's truth, losses and readings. A stored one is not trained again."""
    path = folder / f"{case.name}.json"
    if not path.exists():
        prepare_process()
        torch.manual_seed(case.seed)
        problem = build(case.dropout, case.placement == "pre")
        with normlab.watch(out=False, progress=False) as watcher:
            losses = list(updates(problem, case))
        run = {"gain": gain(problem), "losses": losses, "record": watcher.record.model_dump()}
        folder.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".partial").write_text(json.dumps(run))
        path.with_suffix(".partial").replace(path)
    return json.loads(path.read_text())


def first_alarm(run, only=None):
    """The readings are judged again, so that a change of the rules needs no new training."""
    record = WatchRecord.model_validate(run["record"])
    judge = Judge(record.stack_ends)
    judged = ("signal-lost", "attention-logits-grow", "loss-explodes")
    alarms = [(alarm.step, alarm.code) for alarm in record.findings if alarm.code not in judged]
    for reading in record.readings:
        alarms += [(alarm.step, alarm.code) for alarm in judge.add(reading)]
        alarms += [(reading.step, "signal-lost")] * (judge.status == "collapsed")
    return min((step for step, code in alarms if only in (None, code)), default=None)
