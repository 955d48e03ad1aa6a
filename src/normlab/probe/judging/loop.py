"""Faults of the training loop itself: in its gradients, its labels, its input and its weights."""

from normlab.core.readings import Code, Setup, Step
from normlab.core.text import count, rate_text
from normlab.probe.judging import thresholds as limit

Words = tuple[str, str]  # a finding's message and remedy

_UNMOVED = {
    "unowned": (
        "no optimizer has them",
        "Build the optimizer from model.parameters() once the model is complete, and keep layers "
        "in an nn.ModuleList, not a list. To freeze them, set requires_grad to False.",
    ),
    "no-gradient": (
        "they run, but no gradient reaches them",
        "Look for a detach(), a no_grad() or an output that is dropped.",
    ),
    "no-backward": ("no gradient reaches any weight", "Call loss.backward() before each step."),
    "cleared": (
        "they get a gradient, but it is gone by the update",
        "Call zero_grad() after optimizer.step(), not between backward() and step().",
    ),
    "no-rate": ("their group's rate is 0", "Raise it, or set requires_grad to False."),
    "rounded": (
        "each update is too small for their 16 bits, and is rounded away",
        "Keep the weights in float32, and use autocast.",
    ),
}
# Habits that are faults once they have lasted some steps in a row.
_HABITS: dict[str, tuple[Code, str, str]] = {
    "carries": (
        "gradients-pile-up",
        "the gradients have not been cleared between updates, so each adds to all those before.",
        "Call optimizer.zero_grad() after optimizer.step().",
    ),
    "drops": (
        "gradients-dropped",
        "the gradients have been cleared between the backward passes of each update, so only the "
        "last micro-batch counts.",
        "Call optimizer.zero_grad() only after optimizer.step(), and not for each micro-batch.",
    ),
    "clips late": (
        "gradients-dropped",
        "the gradients have been clipped only after the update, so the clipping does nothing.",
        "Move clip_grad_norm_ between loss.backward() and optimizer.step().",
    ),
    "in eval": (
        "eval-mode",
        "the model has trained in eval mode, so its dropout is off and its batch norms are frozen.",
        "If that is not meant, call model.train() before training and after each validation.",
    ),
    "unlabelled": (
        "labels-missing",
        "no label has counted in the loss: all are the index that it ignores.",
        "Print one batch's labels. A mask of the prompt or a cut at the maximum length may cover "
        "every answer.",
    ),
}


class Habits:
    """Finds faults that the loop makes at every step."""

    def __init__(self) -> None:
        self._streaks = dict.fromkeys(_HABITS, 0)
        self._dropped: Step | None = None  # a sound backward pass since the last update

    def add(self, step: Step, is_finite: bool, setup: Setup) -> dict[Code, Words | None]:
        if step.is_skipped:
            self._dropped = step if is_finite and not step.has_input_gradient else None
            return {}
        # A method such as SAM moves the weights between its two passes.
        drops = self._dropped is not None and self._dropped.weight_norm == step.weight_norm
        holds = {
            "carries": step.carries_gradient,
            "drops": drops,
            "clips late": step.clips_late and not setup.clips,
            "in eval": step.in_eval_mode,
            "unlabelled": step.labels == 0,
        }
        self._dropped, found = None, dict[Code, Words | None]()
        for name, (code, message, remedy) in _HABITS.items():
            streak = self._streaks[name] = (self._streaks[name] + 1) * holds[name]
            if streak == limit.HABIT_STEPS:
                found[code] = f"Since step {step.step - streak + 1:,} {message}", remedy
            elif not any(self._streaks[n] for n, habit in _HABITS.items() if habit[0] == code):
                found[code] = None
        return found


class LabelOrder:
    """Finds batch after batch of one class, and then of another. One alone may just be common."""

    def __init__(self) -> None:
        self._label: int | None = None
        self._streak = 0
        self._earlier: tuple[int, int] | None = None  # a class, and its steps in a row

    def add(self, step: Step) -> dict[Code, Words | None]:
        if step.sole_label != self._label:
            if self._label is not None and self._streak >= limit.HABIT_STEPS:
                self._earlier = self._label, self._streak
            self._label, self._streak = step.sole_label, 0
        self._streak += 1
        if self._label is None and self._streak > limit.WINDOW:
            self._earlier = None
            return {"labels-sorted": None}
        if self._label is None or self._streak != limit.HABIT_STEPS or not self._earlier:
            return {}
        label, steps = self._earlier
        message = (
            f"For {steps:,} steps in a row every label was class {label}, and now every one is "
            f"class {self._label}. The model learns to predict whichever class came last."
        )
        remedy = "Shuffle the rows, as with DataLoader(..., shuffle=True)."
        return {"labels-sorted": (message, remedy)} if label != self._label else {}


def leak(step: Step, first_loss: float, level: float) -> Words | None:
    if (step.copied or 0) < limit.COPIED or not 0 <= level < limit.LEAKED_LOSS * first_loss:
        return None
    return (
        f"By step {step.step:,} the loss is down to {level:.2g}, and {step.copied:.0%} of the "
        "labels stand in the input where the model can see them. It learns to copy.",
        "Shift the labels by one, as in inputs = ids[:, :-1] and labels = ids[:, 1:], and give "
        "attention a causal mask.",
    )


def input_scale(setup: Setup, step: int) -> Words | None:
    """The finding's words if the input's scale explains a run without gain."""
    signal, size = setup.input_signal, setup.input_size
    if signal is None or size is None:
        return None
    spread = size * signal**0.5
    if signal > limit.ALIKE_INPUTS and 1 / limit.INPUT_RANGE < spread < limit.INPUT_RANGE:
        return None
    return (
        f"After {step:,} steps there is no gain from the input. Its examples differ by "
        f"{rate_text(spread)}, at a size of {size:.3g}, where a fresh model expects both near 1.",
        "Standardize each feature: x = (x - x.mean(0)) / x.std(0), with the training set's values.",
    )


def unmoved(by_cause: dict[str, list[str]], step: int, is_warm: bool) -> Words | None:
    """The words for weights that have not moved. In a warmup, a tiny update proves nothing."""
    causes = [c for c in by_cause if is_warm or c in ("unowned", "no-gradient", "no-backward")]
    if not causes:
        return None
    opening = f"In {step:,} steps," if step else "No update has come, and"
    message = " ".join(
        f"{opening} training has not moved {count(len(by_cause[cause]), 'trainable tensor')}, "
        f"such as {by_cause[cause][0]}: {_UNMOVED[cause][0]}."
        for cause in causes
    )
    first = "" if step else "Call optimizer.step() after each backward pass. "
    return message, first + " ".join(_UNMOVED[cause][1] for cause in causes)
