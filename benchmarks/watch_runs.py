"""Trains one watched run to its end, for the benchmarks of the watcher."""

import collections
import contextlib
import json
import lzma
import math
import statistics
from dataclasses import asdict, dataclass
from unittest import mock

import torch

import normlab
from normlab.core.readings import Reading, Setup, Step
from normlab.probe.internals import DispatchMode
from normlab.probe.judging.judge import Judge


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


class Widened(DispatchMode):
    """Multiplies bfloat16 as hardware does, summing in float32. Many CPUs take 20 times longer."""

    def __torch_dispatch__(self, func, _types, args=(), kwargs=None):
        is_product = func.__name__.startswith(("mm.", "addmm.", "bmm.", "baddbmm."))
        if is_product and args[0].dtype is torch.bfloat16:
            return func(*(each.float() for each in args), **kwargs or {}).bfloat16()
        return func(*args, **kwargs or {})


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
        with Widened() if case.bfloat16 else contextlib.nullcontext():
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


@contextlib.contextmanager
def steps_of(**options):
    """Watches, and collects what the judge is given: the raw numbers, with the model's stacks."""
    raw, steps = {}, collections.defaultdict(list)

    def keep(judge, step):
        add(judge, step)
        steps[judge].append(asdict(step, dict_factory=_compact))

    add = Judge.add
    watcher = normlab.watch(out=False, progress=False, **options)
    with mock.patch.object(Judge, "add", keep), watcher:
        yield raw
    raw |= {"stack_ends": watcher.record.stack_ends, "notes": watcher.record.notes}
    raw["resumes"], raw["steps"] = watcher.record.resumes, steps[watcher._runs.current.judge]
    if raw["resumes"]:
        raw["steps"] = [step for own in steps.values() for step in own]


def _compact(fields):
    """Four digits are enough, except for the slow change of a weight."""

    def short(value):
        if isinstance(value, list):
            return [*map(short, value)]
        return float(f"{value:.4g}") if isinstance(value, float) else value

    given = ((name, value) for name, value in fields if value is not None and value is not False)
    return {name: value if name == "weight_norm" else short(value) for name, value in given}


def stored(path, work):
    """What `work` returns. It is done only once."""
    if not path.exists():
        prepare_process()
        content = lzma.compress(json.dumps(work(), separators=(",", ":")).encode())
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".partial").write_bytes(content)
        path.with_suffix(".partial").replace(path)
    return json.loads(lzma.decompress(path.read_bytes()))


def trained(build, case, folder, replays=True):
    """The run's truth and its raw numbers, with the readings of a replay beside them."""

    def work():
        torch.manual_seed(case.seed)
        problem = build(case.dropout, case.placement == "pre")
        with (
            steps_of() as raw,
            steps_of(replay=True) if replays else contextlib.nullcontext({"steps": []}) as replayed,
        ):
            for _ in updates(problem, case):
                pass
        readings = [step["reading"] for step in replayed["steps"] if "reading" in step]
        return raw | {"gain": gain(problem), "replayed": readings}

    return stored(folder / f"{case.name}.json.xz", work)


def as_steps(run):
    for fields in run["steps"]:
        parts = {"reading": Reading, "setup": Setup}
        yield Step(**fields | {n: kind(**fields[n]) for n, kind in parts.items() if n in fields})


def judged(run):
    """The numbers are judged again, so that a change of the rules needs no new training."""
    judge, readings = Judge(run["stack_ends"]), []
    for step in as_steps(run):
        if step.step - 1 in run.get("resumes", ()) and step.setup:
            earlier, judge = judge, Judge(run["stack_ends"])
            kept = [reading for reading in readings if reading.step < step.step]
            judge.resume(kept, earlier.findings, step.step - 1, step)
        judge.add(step)
        readings += [step.reading] * bool(step.reading)
    return judge


def first_alarm(run):
    return min((finding.step for finding in judged(run).findings), default=None)


def first_alarm_of_replay(run):
    """By the readings alone, as release 0.1.0 judged."""
    judge = Judge(run["stack_ends"])
    for reading in run["replayed"]:
        judge.add_reading(Reading(**reading))
    return min((finding.step for finding in judge.findings), default=None)
