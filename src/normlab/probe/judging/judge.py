"""The judge of every run: watched, in a study or under `check`. docs/watch.md states its rules."""

import itertools
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from normlab.core.readings import Code, Finding, Reading, Setup, Status, Step
from normlab.core.text import count
from normlab.probe.judging import thresholds as limit
from normlab.probe.judging.collapse import GradientRatio, Signal, since
from normlab.probe.judging.rates import Rates

_MOST_OF_A_CODE = 8  # findings; after that, the last one stands again
_SUSPECTS = (
    "Look there for a log, a root or a division at zero, an overflow, or a fully masked row."
)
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


class Judge:
    """Give it each step of a live run, or only the readings of a trial."""

    def __init__(self, stack_ends: Sequence[int] = (), block_names: Sequence[str] = ()) -> None:
        stacks = [range(*ends) for ends in itertools.pairwise([0, *stack_ends]) if ends[1]]
        self.findings: list[Finding] = []
        self.step, self.setup, self.rates = 0, Setup(), Rates()
        self.signal, self.ratio = Signal(stacks), GradientRatio(stacks)
        self._names, self._standing = block_names, dict[Code, int]()
        self._reading: Reading | None = None
        self._recent: deque[Step] = deque(maxlen=limit.WINDOW)
        self._first_logit, self._non_finite_steps, self._are_weights_finite = 0.0, 0, True
        self._first_loss: float | None = None
        self._exploded_since: int | None = None

    @property
    def status(self) -> Status:
        is_lost = self._non_finite_steps >= limit.NON_FINITE_STEPS or not self._are_weights_finite
        if is_lost or "loss-explodes" in self._standing:
            return "diverged"
        if "signal-lost" in self._standing:
            return "collapsed"
        if self._standing:
            return "failing"
        if self.step < limit.FEWEST_STEPS:
            return "plateau"
        if not any(each.gain is not None for each in self._recent):
            return "unknown"
        return "learning" if self.is_gaining() and self._is_moving() else "plateau"

    def is_gaining(self) -> bool:
        """Whether the predictions fit their own labels better than others', beyond chance."""
        rows = [each for each in self._recent if each.gain is not None]
        gains = [each.gain or 0.0 for each in rows]
        if len(gains) < limit.WINDOW // 8:
            return False
        total, blind = sum(gains), sum(each.fit or 0.0 for each in rows) + sum(gains)
        squares = sum((gain - total / len(gains)) ** 2 for gain in gains)
        return total > max(limit.GAINING * blind, limit.STANDARD_ERRORS * math.sqrt(squares))

    def add(self, step: Step) -> None:
        self.setup = step.setup or self.setup
        if self._is_finite(step) and not step.is_skipped:
            self._recent.append(step)
            self.ratio.add(step)
        if not step.is_skipped:
            self.step = step.step
            self.rates.add(step.step, step.rate)
            self._set("rate-stuck", self.rates.stuck(step.step, self.setup))
        if step.unmoved is not None:
            self._set("weights-not-trained", self._unmoved(step.unmoved))
        if step.reading:
            self.add_reading(step.reading)
        else:
            self._judge_collapse()

    def add_reading(self, reading: Reading) -> None:
        if not self._recent:
            self.step = reading.step
            self.rates.add(reading.step, reading.rate)
        self._reading = reading
        self.signal.add(reading)
        self._judge_collapse()
        self._judge_logits(reading)
        self._judge_explosion(reading)

    def _set(self, code: Code, words: tuple[str, str] | None, step: int | None = None) -> None:
        """Lets a finding stand, with its message and remedy, or ends it."""
        if words is None:
            if (index := self._standing.pop(code, None)) is not None:
                self.findings[index] = replace(self.findings[index], until=self.step)
        elif code not in self._standing:
            earlier = [n for n, finding in enumerate(self.findings) if finding.code == code]
            if len(earlier) >= _MOST_OF_A_CODE:
                del self.findings[earlier[-1]]
                self._standing = {c: n - (n > earlier[-1]) for c, n in self._standing.items()}
            self._standing[code] = len(self.findings)
            self.findings.append(Finding(code, self.step if step is None else step, *words))

    def _is_moving(self) -> bool:
        norms = [each.weight_norm for each in self._recent if each.weight_norm]
        return not norms or max(norms) - min(norms) > limit.SMALLEST_UPDATE * max(norms)

    def _is_finite(self, step: Step) -> bool:
        if step.loss is None and step.gradient_norm is None:
            return True
        loss, gradient = step.loss or 0.0, step.gradient_norm or 0.0
        self._are_weights_finite = math.isfinite(step.weight_norm or 0)
        if math.isfinite(loss + gradient) and self._are_weights_finite:
            self._non_finite_steps = 0
            self._set("non-finite", None)
            return True
        self._non_finite_steps += 1
        # A scaler expects some steps to overflow, and skips them.
        is_overflow = step.is_scaled and not math.isnan(loss) and self._are_weights_finite
        is_new = not any(finding.code == "non-finite" for finding in self.findings)
        if (is_new and not is_overflow) or self.status == "diverged":
            self._set("non-finite", self._non_finite(step), step.step + step.is_skipped)
        return False

    def _non_finite(self, step: Step) -> tuple[str, str]:
        is_backward = math.isfinite(step.loss or 0)
        what = "a gradient is not finite" if is_backward else f"the loss is {step.loss}"
        origin, remedy = step.origin, _SUSPECTS
        if self.setup.has_vanishing_eps:
            origin = "The weights are float16, in which the optimizer's eps rounds to zero."
            remedy = "Keep the weights in float32 and use autocast, or pass eps=1e-4."
        elif not self._are_weights_finite or self._exploded_since is not None:
            origin, remedy = "The updates before it had grown without bound.", self._calmer()
        elif step.labels == 0:
            origin, remedy = "Its labels are all ignored.", "Leave out such batches."
        elif not origin and step.fit is not None and math.isfinite(step.fit):
            origin = "The model's predictions are finite, so it arises in the loss."
        elif not origin:
            origin = "The weights are finite, so it arises in the input, the model or the loss."
            remedy += " --replay names the module."
        return f"At step {step.step + step.is_skipped:,} {what}. {origin}", remedy

    def _calmer(self) -> str:
        remedy = self.rates.gentler(self.step, self.setup)
        clip = (
            " Or call torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0) before each update."
        )
        return remedy[0].upper() + remedy[1:] + clip * (not self.setup.clips)

    def _judge_collapse(self) -> None:
        signal, ratio, families = self.signal, self.ratio, self.setup.families
        if signal.lost_since is None and ratio.lost_since is None:
            self._set("signal-lost", None)
        elif "signal-lost" not in self._standing:
            if signal.lost_since is not None and self._reading:
                start, text = (
                    signal.lost_since,
                    signal.describe(self._reading, self._names, families),
                )
            else:
                start, text = ratio.lost_since or 0, ratio.describe(self._names, families)
            remedy = f"Runs like this rarely recover: {self.rates.gentler(start, self.setup)}"
            if start <= 1:
                remedy = "It was so before any update: check the init, and the input's way in."
            self._set("signal-lost", (f"{text} {self.rates.history()}", remedy))

    def _judge_logits(self, reading: Reading) -> None:
        logits = {block: logit for block, logit in enumerate(reading.logit, start=1) if logit}
        if not logits:
            return
        block = max(logits, key=logits.__getitem__)
        self._first_logit = self._first_logit or logits[block]
        huge = max(limit.HUGE_LOGIT, limit.LOGIT_GROWTH * self._first_logit)
        if logits[block] < huge / 2:
            self._set("attention-logits-grow", None)
        elif logits[block] >= huge:
            message = (
                f"By step {reading.step:,} the largest attention logit, in block {block}, has "
                f"grown from {self._first_logit:.3g} to {logits[block]:,.0f}. Such attention picks "
                "one token, and passes back almost no gradient."
            )
            remedy = "Lower the rate, or normalize the queries and keys (QK-norm)."
            self._set("attention-logits-grow", (message, remedy))

    def _judge_explosion(self, reading: Reading) -> None:
        if (loss := reading.loss) is None:
            return
        first = self._first_loss = loss if self._first_loss is None else self._first_loss
        # A policy gradient's loss starts near zero, and may go anywhere.
        is_exploded = loss > limit.EXPLOSION * max(1, abs(first))
        start = self._exploded_since = since(self._exploded_since, reading.step, is_exploded)
        if start is None:
            self._set("loss-explodes", None)
        elif reading.step >= max(limit.FEWEST_STEPS, start + 1):
            message = (
                f"Since step {start:,} the loss has been over {limit.EXPLOSION:.0f} times its "
                f"first value. It has gone from {first:.3g} to {loss:.3g}."
            )
            self._set("loss-explodes", (message, self._calmer()))

    def _unmoved(self, unmoved: dict[str, list[str]]) -> tuple[str, str] | None:
        # During a warmup, a small update or a rate of zero proves nothing.
        is_warm = self.rates.highest_since < self.step - 16 and "rate-stuck" not in self._standing
        causes = [c for c in unmoved if is_warm or c in ("unowned", "no-gradient", "no-backward")]
        if not causes:
            return None
        opening = f"In {self.step:,} steps," if self.step else "No update has come, and"
        message = " ".join(
            f"{opening} training has not moved {count(len(unmoved[cause]), 'trainable tensor')}, "
            f"such as {unmoved[cause][0]}: {_UNMOVED[cause][0]}."
            for cause in causes
        )
        first = "" if self.step else "Call optimizer.step() after each backward pass. "
        return message, first + " ".join(_UNMOVED[cause][1] for cause in causes)
