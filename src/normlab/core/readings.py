"""The numbers that are taken from a training run, and what the judge makes of them.

These are plain dataclasses, so that a watched process loads no library for them.
"""

import math
from dataclasses import dataclass, field, fields
from typing import Any, Literal, Self

WatchStatus = Literal[
    "learning",  # from step 32: a gain beyond chance, and no fault; the rate may still be poor
    "plateau",  # no gain yet, and no fault; many runs leave such a plateau
    "collapsed",  # `signal-lost` stands
    "diverged",  # the weights are not finite, 20 steps in a row were not, or the loss explodes
    "failing",  # a finding stands, other than a note
    "unknown",  # no fault and no proof: the gain is not measured, or the loss goes under zero
]
Code = Literal[
    "signal-lost",  # the output no longer depends on the input, by the gradient ratio or the signal
    "non-finite",  # a NaN or an infinity, and where it arises; a scaler's skips do not count
    "rate-stuck",  # the rate stays near zero, or has decayed to zero long before the end
    "weights-not-trained",  # trainable weights have never moved, and why
    "attention-logits-grow",  # the largest is over 5,000, and ten times its first value
    "loss-explodes",  # the loss stays over 100, and 100 times its first value
    "loss-spike",  # the loss leapt over its trend; a new task with no gain at all looks the same
    "loss-regressed",  # it has stayed there for 128 steps or crept up, or the weights were replaced
    "rate-jump",  # the rate tripled within eight steps, and the loss leapt
    "labels-unrelated",  # no gain for long; a model that cannot reach its input looks the same
    "labels-missing",  # no label counts in the loss
    "labels-leak",  # the labels stand in the input, unshifted or without a causal mask
    "labels-sorted",  # eight batches in a row hold one class, and then eight hold another
    "gradients-pile-up",  # they are not cleared between updates
    "gradients-dropped",  # they are cleared between micro-batches, or clipped after the update
    "eval-mode",  # a note: a model with dropout or a trained batch norm trains in eval mode
    "input-scale",  # no gain, and the examples hardly differ beside their offset or size
    "optimizer-reset",  # a note: a resume lost the optimizer's state
    "schedule-restarted",  # a note: a resume went back to the first rate
]
# What changed where the loss left its trend.
Cause = Literal["", "rate", "gradient", "logits", "batch", "weights"]
Ending = Literal["running", "finished", "stopped", "interrupted", "killed"]
Start = Literal[
    "collapses",  # it stopped reading its input, or diverged, and stayed so
    "learns",  # it starts to learn; it may still end worse than with warmup
    "unclear",  # it is on its plateau, or near the edge, where seeds differ
]
Fallback = Literal[
    "unmeasured",  # the model cannot be run again, as inside a compiled function, or in parts
    "plateau",  # the signal has been under 1e-2 for 1,000 steps
]
BlockPlacement = Literal["", "pre-norm", "post-norm"]
ROUNDING = 1e-12  # the signal that identical examples give
MOST_READINGS = 160
_KEPT_AT_EACH_END = 24


def finite(number: Any) -> Any:
    """The value, or None for a NaN or an infinity, which JSON cannot hold."""
    return None if isinstance(number, float) and not math.isfinite(number) else number


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """One value a block, first to last. A measure that could not be taken is empty or None."""

    step: int
    # the norm over a block's parameters, before clipping
    gradient: list[float | None] = field(default_factory=list)
    stream: list[float | None] = field(default_factory=list)  # the root mean square of its output
    # the mean cosine between two positions
    likeness: list[float | None] = field(default_factory=list)
    signal: list[float | None] = field(default_factory=list)  # the share that depends on the input
    update: list[float | None] = field(default_factory=list)  # its size, over the weights'
    logit: list[float | None] = field(default_factory=list)  # the largest in attention
    entropy: list[float | None] = field(default_factory=list)  # of attention, in nats
    head: float | None = None  # the signal that reaches the output layer

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not isinstance(value, list):
                vars(self)[name] = finite(value)
            elif not math.isfinite(sum(filter(None, value))):  # a large study has millions
                vars(self)[name] = [*map(finite, value)]


MEASURES = tuple(each.name for each in fields(Snapshot) if each.name not in ("step", "head"))


@dataclass(frozen=True, kw_only=True)
class Reading(Snapshot):
    """A snapshot of a live run, with the course of the steps since the last one."""

    rate: float | None = None  # the highest of any group, at this step
    share: float = 1.0  # of the script's own rate, where a rate controller has lowered it
    loss: float | None = None  # the mean since the last reading
    highest_loss: float | None = None
    gain: float | None = None  # over those steps, as a share of the loss without the input
    low_precision: bool = False  # 16 bits or TF32, whose rounding puts a floor under the signal


@dataclass(kw_only=True)
class Setup:
    """How the script trains, as far as a cause or a remedy depends on it."""

    families: list[BlockPlacement] = field(default_factory=list)  # of each block
    scheduled_peak: float = 0.0  # the rate that a torch scheduler was given
    has_auto_warmup: bool = False
    has_vanishing_eps: bool = False  # an optimizer's eps rounds to zero in the weights' dtype
    clips: bool = False
    counts_updates: bool = False  # as Adam does, and SGD does not
    had_state: bool = False  # the optimizer, before its first watched update
    earlier_updates: int = 0  # that the optimizer had made before it was watched
    input_size: float | None = None  # the root mean square of a floating-point input
    input_signal: float | None = None  # the share of its energy that differs between examples


@dataclass(kw_only=True)
class Step:
    """One update, or an attempt at one. None could not be measured, and NaN was not finite."""

    step: int  # updates so far, with this one
    loss: float | None = None  # the sum of what went into its backward passes
    rate: float | None = None
    share: float = 1.0  # of the script's own rate, where a rate controller has lowered it
    gradient: list[float | None] = field(default_factory=list)  # by block, before clipping
    gradient_norm: float | None = None  # of the whole model
    gain: float | None = None  # by how much other examples' labels fit worse than a row's own
    fit: float | None = None  # the loss of those rows under their own labels
    labels: int | None = None  # how many count in the loss
    sole_label: int | None = None  # the class of them all, if they have only one
    task: str = ""  # the kind and shape of the loss
    weight_norm: float | None = None  # of one weight, before the update
    is_skipped: bool = False  # its gradients were cleared, and no update came
    is_undone: bool = False  # a rescue went back to an earlier state in place of this update
    is_scaled: bool = False  # by a gradient scaler, which expects some steps to overflow
    carries_gradient: bool = False  # the last step's gradient was still there
    clips_late: bool = False  # clipping was called, but not between backward and the update
    has_fresh_optimizer: bool = False
    in_eval_mode: bool = False
    has_input_gradient: bool = False  # a skipped pass was for the input, as in an attack
    origin: str = ""  # where a NaN or an infinity arose, if that is known
    # Only with a reading:
    reading: Reading | None = None
    copied: float | None = None  # the share of the labels that the model can see in its input
    unmoved: dict[str, list[str]] | None = None  # names of weights, by the cause
    setup: Setup | None = None


@dataclass(frozen=True)
class Finding:
    code: Code
    step: int  # at which it was raised
    message: str
    remedy: str
    until: int | None = None  # the step at which it stopped standing
    cause: Cause = ""

    def __str__(self) -> str:
        over = "" if self.until is None else f" It was over by step {self.until:,}."
        return f"{self.message} {self.remedy}{over}"


@dataclass(frozen=True)
class Rescue:
    step: int
    cause: str  # the code of a finding, or "wild-gradient"
    action: Literal["skip", "cap", "rewind", "give-up"]
    back_to: int | None  # the step whose state was restored
    scale: float  # of the script's own rate from then on, apart from a warmup
    message: str
    held_at: float | None = None  # the rate, in place of a jump
    times: int = 1  # skips of one cause are counted in the first of them


@dataclass(frozen=True)
class Advice:
    """What to put in a script, so that its next run needs no rescue. None is no change."""

    peak: float | None = None  # in the group with the highest rate
    warmup: int | None = None  # steps of a linear one
    cap: float | None = None  # on the rate, where it jumped
    clip: float | None = None  # on the gradient's norm
    skips_non_finite: bool = False
    drops_non_finite_inputs: bool = False
    text: str = ""


@dataclass
class Ceiling:
    """Holds a script's rate down, by a factor that keeps the shape of its decay."""

    rate: float
    highest: float = 0.0  # of the rates that it has been given
    latest: float = 0.0

    def share_of(self, rate: float) -> float:
        self.highest, self.latest = max(self.highest, rate), rate
        return self.rate / self.highest if self.highest > self.rate else 1.0


@dataclass
class Restraint:
    """What rescues have left in force, which a resumed run keeps."""

    peak: Ceiling | None = None
    cap: Ceiling | None = None  # for as long as a jump of the rate lasts
    is_climbing: bool = False

    @classmethod
    def of(cls, stored: dict[str, Any]) -> Self:
        peak, cap = (stored[name] and Ceiling(**stored[name]) for name in ("peak", "cap"))
        return cls(peak, cap, stored["is_climbing"])


@dataclass(kw_only=True)
class ProbeRecord:
    """What a probe of `check` saw of a script: its first steps, at one peak rate."""

    peak: float | None = None  # None is the script's own schedule
    planned: int = 0  # steps
    steps: int = 0
    is_over: bool = False
    start: Start = "unclear"
    losses: list[float | None] = field(default_factory=list)
    gain: float | None = None  # over its last steps
    update: float = 0.0  # the largest of late, as a share of its weights
    findings: list[dict[str, Any]] = field(default_factory=list)  # that stood at its end
    trouble: str = ""  # why its rate cannot be set
    seconds: float = 0.0  # with the command's start
    # The script, as it was found:
    own_peak: float = 0.0
    own_rates: list[float] = field(default_factory=list)  # the first, the highest and the last
    run_steps: int | None = None
    has_ended: bool = False  # by itself, before the probe did
    is_resumed: bool = False
    model: str = ""
    parameters: int = 0
    optimizers: list[str] = field(default_factory=list)
    clips: bool = False
    code: list[str] = field(default_factory=list)  # the user's own modules that it has loaded


@dataclass(kw_only=True)
class WatchRecord:
    """What a watcher stores."""

    name: str
    command: list[str] = field(default_factory=list)
    model: str = ""
    parameters: int = 0
    blocks: list[str] = field(default_factory=list)  # their names in the model
    stack_ends: list[int] = field(default_factory=list)  # each stack's last block, from 1
    status: WatchStatus = "plateau"
    signal: float | None = None  # the lowest, of the head and each stack's last block
    steps: int = 0
    ending: Ending = "running"
    error: str = ""  # the class of the exception that ended it, and its line
    resumes: list[int] = field(default_factory=list)  # the steps from which it went on
    updates_ahead: int = 0  # of the optimizer's own count over `steps`
    updated: float | None = None  # the time of the last news from the run
    findings: list[Finding] = field(default_factory=list)
    rescues: list[Rescue] = field(default_factory=list)
    advice: Advice | None = None
    restraint: Restraint | None = None
    notes: list[str] = field(default_factory=list)
    readings: list[Reading] = field(default_factory=list)

    @classmethod
    def of(cls, stored: dict[str, Any]) -> Self:
        findings = [Finding(**each) for each in stored["findings"]]
        readings = [Reading(**each) for each in stored["readings"]]
        parts: dict[str, Any] = {"findings": findings, "readings": readings}
        parts["rescues"] = [Rescue(**each) for each in stored.get("rescues", ())]
        if stored.get("advice"):
            parts["advice"] = Advice(**stored["advice"])
        if stored.get("restraint"):
            parts["restraint"] = Restraint.of(stored["restraint"])
        return cls(**stored | parts)

    def metrics(self) -> dict[str, float]:
        """The latest reading as numbers for a logger."""
        if not self.readings:
            return {}
        last = self.readings[-1]
        values = {"step": last.step, "signal": self.signal, "gain": last.gain} | scalars(last)
        if any(reading.share < 1 for reading in self.readings):  # the script logs its own rate
            values["rate"] = last.rate
        return {f"normlab/{name}": value for name, value in values.items() if value is not None}

    def add(self, reading: Reading) -> None:
        """Keep a reading. Past a limit, drop the one that leaves the smallest hole."""
        kept = self.readings
        kept.append(reading)
        if len(kept) > MOST_READINGS:
            middle = range(_KEPT_AT_EACH_END, len(kept) - _KEPT_AT_EACH_END)
            del kept[min(middle, key=lambda i: kept[i + 1].step - kept[i - 1].step)]


def scalars(snapshot: Snapshot) -> dict[str, float | None]:
    """The reading's measures, by the tags that a logger shows."""
    return {"signal/head": snapshot.head} | {
        f"{measure}/block-{block:02}": value
        for measure in MEASURES
        for block, value in enumerate(getattr(snapshot, measure), start=1)
    }
