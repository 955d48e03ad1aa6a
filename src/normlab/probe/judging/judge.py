"""The judge of every run: watched, in a study or under `check`."""

import itertools
import math
import pickle
from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from normlab.core.readings import Cause, Code, Finding, Reading, Setup, Step, WatchStatus
from normlab.core.text import rate_text, sentence
from normlab.probe.judging import loop
from normlab.probe.judging import thresholds as limit
from normlab.probe.judging.collapse import GradientRatio, Signal, since
from normlab.probe.judging.course import Course, Gain, Leap, Trend, median
from normlab.probe.judging.loop import Words
from normlab.probe.judging.rates import Rates

# These say something that the script may mean, so they do not make a run `failing`.
NOTES = ("eval-mode", "optimizer-reset", "schedule-restarted")
LEAPS: tuple[Code, ...] = ("loss-spike", "loss-regressed", "rate-jump")
_WITHOUT_GAIN: tuple[Code, ...] = ("labels-unrelated", "input-scale")
_OUTLAST_A_REWIND = ("gradients-pile-up", "gradients-dropped", "eval-mode", "labels-missing")
_MOST_OF_A_CODE = 8  # findings; after that, each new one replaces the last
_SUSPECTS = "Look for a log, a root or a division at zero, an overflow, or a fully masked row."
_CLIP = "torch.nn.utils.clip_grad_norm_(model.parameters(), {}) before each optimizer.step()"


class Judge:
    """Turns each step of a live run, or the readings of a trial, into a status and findings."""

    def __init__(self, stack_ends: Sequence[int] = (), block_names: Sequence[str] = ()) -> None:
        stacks = [range(*ends) for ends in itertools.pairwise([0, *stack_ends]) if ends[1]]
        self.step, self.setup, self.rates = 0, Setup(), Rates()
        self.signal, self.ratio = Signal(stacks), GradientRatio(stacks)
        self.course = Course(self.rates)
        self.findings: list[Finding] = []
        self.gain: Gain | None = None  # of the recent steps
        self._names, self._standing = block_names, dict[Code, Finding]()
        self._stack_ends = stack_ends
        self._habits, self._order = loop.Habits(), loop.LabelOrder()
        self._readings = deque[Reading](maxlen=8)
        self._recent = deque[Step](maxlen=limit.WINDOW)
        self._first_logit, self._non_finite_steps, self._are_weights_finite = 0.0, 0, True
        self._first_weight_norm: float | None = None
        self._labels = 0  # that it has been trained on
        self._exploded_since: int | None = None
        self._has_gained = self._has_moved = False

    @property
    def status(self) -> WatchStatus:
        is_lost = self._non_finite_steps >= limit.NON_FINITE_STEPS or not self._are_weights_finite
        if is_lost or "loss-explodes" in self._standing:
            return "diverged"
        if "signal-lost" in self._standing:
            return "collapsed"
        if any(code not in NOTES for code in self._standing):
            return "failing"
        if self.step < limit.FEWEST_STEPS:
            return "plateau"
        if self.gain is None or not self.course.has_floor:
            return "unknown"
        return "learning" if self.gain.is_real and self._has_moved else "plateau"

    @property
    def largest_update(self) -> float:
        """The largest update of any block in the last readings, as a share of its weights' size."""
        return max((size or 0.0 for each in self._readings for size in each.update), default=0.0)

    @property
    def weight_growth(self) -> float:
        """The size of two of its weights, over their size at the start."""
        latest = self._recent[-1].weight_norm if self._recent else None
        return latest / self._first_weight_norm if latest and self._first_weight_norm else 1.0

    @property
    def wants_reading(self) -> bool:
        """True as a leap begins, since the attention logits may explain it."""
        leap = self.course.leap
        return bool(leap and self._readings and self._readings[-1].step < leap.found)

    def resume(
        self, readings: Sequence[Reading], findings: Sequence[Finding], step: int, first: Step
    ) -> None:
        """Go on from an earlier run's readings at `step`. `first` is the step that comes next."""
        for reading in readings:
            self.add_reading(reading)
        self.step = self.course.resumed_at = step
        # What still holds is found again within a few steps.
        self.findings = [replace(each, until=each.until or self.step) for each in findings]
        self._standing.clear()
        losses = [each.loss for each in readings if each.loss is not None]
        if len(losses) > 1:
            share = readings[-1].gain
            gain = None if share is None else Gain(share, 0.0)
            trend = Trend(self.step, losses[-1], abs(losses[-1] - losses[-2]) / 4, [0.0], gain)
            self.course.resume(losses[0], trend)
            self._has_gained = bool(gain and gain.is_real)
        self._judge_gap(readings, first)

    def saved(self) -> bytes:
        return pickle.dumps(self)

    def rewound(self, saved: bytes, step: int) -> "Judge":
        """The judge as it was saved, for a model that goes back to that state at `step`."""
        judge: Judge = pickle.loads(saved)
        judge.step, judge.setup, judge._habits = self.step, self.setup, self._habits
        judge._standing = {c: each for c, each in self._standing.items() if c in _OUTLAST_A_REWIND}
        judge.findings = [
            each if each in judge._standing.values() else replace(each, until=each.until or step)
            for each in self.findings
        ]
        judge.rates.go_on_from(step)
        judge.signal.go_on_from(step)
        judge.course.gained_at = judge.course.gained_at and step
        return judge

    def afresh(self) -> "Judge":
        """A judge for a training that starts over, without the last one's troubles."""
        return self.rewound(Judge(self._stack_ends, self._names).saved(), self.step)

    def standing(self, *codes: Code) -> Finding | None:
        return next((self._standing[code] for code in codes if code in self._standing), None)

    def add(self, step: Step) -> None:
        self.setup = step.setup or self.setup
        self.step = self.step if step.is_skipped else step.step
        if step.is_undone:
            return
        if not step.is_skipped and step.share:
            self.rates.add(step.step, step.rate, may_jump=step.share == 1)
        is_finite = self._judge_finiteness(step)
        for code, words in self._habits.add(step, is_finite, self.setup).items():
            self._set(code, words)
        if is_finite and not step.is_skipped:
            self._recent.append(step)
            self._first_weight_norm = self._first_weight_norm or step.weight_norm
            self._labels += step.labels or limit.NO_GAIN_LABELS // limit.NO_GAIN_STEPS
            is_gaining = self.gain is not None and self.gain.share > limit.LUCKY_GAIN
            self.ratio.add(step.step, step.gradient, is_gaining)
            self.course.add(step)
            for code, words in self._order.add(step).items():
                self._set(code, words)
            self._judge_explosion(step.loss, limit.HABIT_STEPS)
        if step.reading:
            self._take_reading(step.reading)
            self._set("labels-leak", loop.leak(step, self.course.first or 0, self.course.level))
        if not step.is_skipped and step.step % 4 == 0:
            self._judge_gain()
        if step.unmoved is not None:
            is_warm = self.rates.highest_since < self.step - 16 and not self.standing("rate-stuck")
            self._set("weights-not-trained", loop.unmoved(step.unmoved, self.step, is_warm))
        self._judge_leap()
        self._judge_collapse()

    def add_reading(self, reading: Reading) -> None:
        """Take a reading in place of the steps up to it."""
        self.step = reading.step
        self.rates.add(reading.step, reading.rate, may_jump=False)
        self.course.first = reading.loss if self.course.first is None else self.course.first
        self._take_reading(reading)
        self._judge_collapse()
        self._judge_explosion(reading.loss, 1)

    def _set(self, code: Code, words: Words | None, cause: Cause = "", step: int = 0) -> None:
        """Let a finding stand, with its message and remedy, or end it."""
        if words is None:
            if ended := self._standing.pop(code, None):
                self.findings[self.findings.index(ended)] = replace(ended, until=self.step)
        elif code not in self._standing:
            for surplus in [each for each in self.findings if each.code == code][_MOST_OF_A_CODE:]:
                self.findings.remove(surplus)
            self._standing[code] = Finding(code, step or self.step, *words, cause=cause)
            self.findings.append(self._standing[code])

    def _calmer(self, step: int) -> str:
        clip = f" Or call {_CLIP.format(1.0)}." * (not self.setup.clips and not self.rates.jump)
        return sentence(self.rates.gentler(step, self.setup)) + clip

    def _judge_finiteness(self, step: Step) -> bool:
        if step.loss is None and step.gradient_norm is None:
            return True
        loss, gradient = step.loss or 0.0, step.gradient_norm or 0.0
        self._are_weights_finite = math.isfinite(step.weight_norm or 0)
        if math.isfinite(loss + gradient) and self._are_weights_finite:
            self._non_finite_steps = 0
            self._set("non-finite", None)
            return True
        if step.labels == 0 and math.isfinite(gradient):  # a mean over no labels does no harm
            return False
        self._non_finite_steps += 1
        # A scaler expects some steps to overflow, and skips them.
        is_overflow = step.is_scaled and not math.isnan(loss) and self._are_weights_finite
        is_new = not any(finding.code == "non-finite" for finding in self.findings)
        if (is_new and not is_overflow) or self.status == "diverged":
            at = step.step + step.is_skipped
            what = "a gradient is not finite" if math.isfinite(loss) else f"the loss is {loss}"
            origin, remedy = self._origin_of_nan(step)
            message = f"At step {at:,} {what}. {origin}"
            self._set("non-finite", (message, remedy), self._rate_cause(), at)
        return False

    def _origin_of_nan(self, step: Step) -> Words:
        if self.setup.has_vanishing_eps:
            return (
                "The weights are float16, in which the optimizer's eps rounds to zero.",
                "Keep the weights in float32 and use autocast, or give the optimizer eps=1e-4.",
            )
        losses = [abs(each.loss or 0) for each in self._recent]
        has_grown = max(losses[-2:], default=0) > limit.EXPLOSION * max(1, *losses[:1], 0)
        if not self._are_weights_finite or has_grown or self.rates.has_just_jumped:
            message = f"The updates had grown too large. {self.rates.history()}"
            return message, self._calmer(self.step)
        if step.origin:
            return step.origin, _SUSPECTS
        if step.fit is not None and math.isfinite(step.fit):
            return "The model's predictions are finite, so it arises in the loss.", _SUSPECTS
        return (
            "The weights were finite, so it arises in the input, the model or the loss.",
            f"{_SUSPECTS} --replay names the module.",
        )

    def _judge_explosion(self, loss: float | None, patience: int) -> None:
        first, leap = self.course.first, self.course.leap
        if loss is None or first is None:
            return
        # A policy gradient's loss starts near zero, and may go anywhere.
        is_exploded = loss > limit.EXPLOSION * max(1, abs(first))
        is_exploded &= not (leap and leap.cause == "batch")  # another phase may have another loss
        start = self._exploded_since = since(self._exploded_since, self.step, is_exploded)
        if start is None:
            if loss < limit.WILD * max(1, abs(first)):
                self._set("loss-explodes", None)
        elif self.step >= max(limit.FEWEST_STEPS, start + patience):
            message = (
                f"Since step {start:,} the loss has been over {limit.EXPLOSION:.0f} times its "
                f"first value. It has gone from {first:.3g} to {loss:.3g}. {self.rates.history()}"
            )
            self._set("loss-explodes", (message, self._calmer(start)), self._rate_cause())

    def _rate_cause(self) -> Cause:
        return "rate" if self.rates.has_just_jumped or self.rates.is_climbing else ""

    def _take_reading(self, reading: Reading) -> None:
        self._readings.append(reading)
        self.signal.add(reading)
        if not (logit := max(filter(None, reading.logit), default=0.0)):
            return
        self._first_logit = self._first_logit or logit
        grown = limit.LOGIT_GROWTH * self._first_logit
        self.course.has_big_logits = logit > max(limit.BIG_LOGIT, grown)
        huge = max(limit.HUGE_LOGIT, grown)
        if logit < (huge / 2 if self._has_gained else limit.BIG_LOGIT):
            self._set("attention-logits-grow", None)
        elif logit >= huge and not self.standing("signal-lost", "rate-jump"):
            message = (
                f"By step {reading.step:,} the largest attention logit, in block "
                f"{reading.logit.index(logit) + 1}, has grown from {self._first_logit:.3g} to "
                f"{logit:,.0f}. Such attention picks one token, and passes back almost no gradient."
            )
            self._set("attention-logits-grow", (message, self._against_logits()), "logits")

    def _against_logits(self) -> str:
        lower = f", or lower the rate to {rate_text(self.rates.highest / 10)}"
        return (
            "Normalize the queries and keys (QK-norm), as in q = F.rms_norm(q, q.shape[-1:])"
            f"{lower * bool(self.rates.highest)}."
        )

    def _judge_collapse(self) -> None:
        signal, ratio, families = self.signal, self.ratio, self.setup.families
        if signal.lost_since is None and ratio.lost_since is None:
            self._set("signal-lost", None)
        elif not self.standing("signal-lost"):
            if signal.lost_since is not None:
                start = signal.lost_since
                text = signal.describe(self._readings[-1], self._names, families)
            else:
                start, text = ratio.lost_since or 0, ratio.describe(self._names, families)
            remedy = f"Runs like this rarely recover: {self.rates.gentler(start, self.setup)}"
            if start <= 1:
                remedy = "It was so before any update: check the init, and the input's way in."
            if words := loop.input_scale(self.setup, self.step):
                self._set("input-scale", words)
                remedy = words[1]
            self._set("signal-lost", (f"{text} {self.rates.history()}", remedy), self._rate_cause())

    def _judge_gain(self) -> None:
        """Judge whether the run is learning and, if it never has been, what holds it back."""
        step, rates = self.step, self.rates
        self.gain = gain = Gain.of(self._recent)
        norms = [each.weight_norm for each in self._recent if each.weight_norm]
        # A fresh model may gain a little by luck, and keep that at a rate that teaches nothing.
        is_large = gain is not None and gain.share > limit.LUCKY_GAIN
        lowest = limit.TRAINING_RATE if is_large else limit.TINY_RATE
        has_rate = rates.latest is None or rates.highest >= lowest
        self._has_moved |= has_rate and len(set(norms)) != 1
        if gain and gain.is_real and step >= limit.FEWEST_STEPS:
            self._has_gained, self.course.gained_at = True, step
        is_idle = gain is not None and not self._has_gained and self.course.has_floor
        is_still = gain is not None and not self._has_moved
        self._set("rate-stuck", rates.stuck(step, self.setup, is_still))
        if self._has_gained:
            for code in _WITHOUT_GAIN:
                self._set(code, None)
        if is_idle and gain and self.status == "plateau" and not self.standing("eval-mode"):
            self._explain_no_gain(gain)

    def _explain_no_gain(self, gain: Gain) -> None:
        step, waited = self.step, self.step - self.rates.warmed_since
        if waited >= 2 * limit.WINDOW:
            self._set("input-scale", loop.input_scale(self.setup, step))
        is_long = waited >= limit.NO_GAIN_STEPS and self._labels >= limit.NO_GAIN_LABELS
        is_slow = gain.share + 2 * gain.error > limit.GAINING / 2
        is_by_heart = self.course.level < limit.LEAKED_LOSS * (self.course.first or 0)
        is_explained = is_slow or is_by_heart or not self._has_moved or self.standing("input-scale")
        if is_explained or not is_long:
            return
        message = (
            f"After {step:,} steps the predictions fit their own labels no better than other "
            "examples' labels"
        )
        if self.course.has_big_logits:
            logit = max(filter(None, self._readings[-1].logit), default=0)
            message += f", and the largest attention logit has grown to {logit:,.0f}."
            self._set("attention-logits-grow", (message, self._against_logits()), "logits")
            return
        remedy = (
            "Print a few inputs beside their labels, and shuffle both with one index. If they do "
            f"belong together, {self.rates.gentler(0, self.setup)}"
        )
        self._set("labels-unrelated", (f"{message}, though the weights move.", remedy))

    def _judge_leap(self) -> None:
        leap = self.course.leap
        if leap is None or leap.is_back:
            for each in LEAPS:
                self._set(each, None)
        elif self._is_confirmed(leap) and not self.standing(*LEAPS[1:], "labels-sorted"):
            is_lasting = leap.cause == "weights" or self.step - leap.onset >= 2 * limit.WINDOW
            code: Code = "loss-regressed" if is_lasting or leap.is_gradual else "loss-spike"
            code = "rate-jump" if leap.cause == "rate" else code
            if not self.standing(code) and self.status not in ("collapsed", "diverged"):
                self._set(code, *self._describe(leap, code))

    def _is_confirmed(self, leap: Leap) -> bool:
        """Whether a leap counts yet. One with no known cause waits for more evidence."""
        is_high = self.course.level > leap.before.loss + self.course.margin(leap.before)
        if leap.cause or not leap.is_fault:
            return leap.is_fault
        is_read = leap.is_gradual and not (self._first_logit and self.wants_reading)
        return is_high and (is_read or self.step > leap.found + limit.LEAP_STEPS)

    def _describe(self, leap: Leap, code: Code) -> tuple[Words, Cause]:
        before, onset, level = leap.before, leap.onset, self.course.level
        opening = f"At step {onset:,} the loss leapt from {before.loss:.3g} to {level:.3g}."
        if leap.is_gradual:
            opening = f"The loss has risen from {before.loss:.3g} at step {onset:,} to {level:.3g}."
        elif code == "loss-regressed" and leap.cause != "weights":
            opening = f"The loss leapt from {before.loss:.3g} at step {onset:,}, and is still at "
            opening += f"{level:.3g}."
        back = f"If it does not come back, return to a checkpoint from before step {onset:,}"
        norm, usual = leap.evidence.gradient_norm or 0.0, before.gradient[-1]
        logits = [(r.step, max(filter(None, r.logit))) for r in self._readings if any(r.logit)]
        earlier = median(logit for step, logit in logits if step <= onset) or math.inf
        cause = leap.cause or self._rate_cause()
        latest = logits[-1][1] if logits else 0.0
        if not leap.cause and latest > max(limit.JUMP * earlier, limit.BIG_LOGIT):
            cause = "logits"
            text = f"The largest attention logit has grown from {earlier:.3g} to {latest:.3g}."
            remedy = self._against_logits()
        elif cause == "rate":
            text, remedy = self.rates.history(), self._calmer(onset)
        elif cause == "weights":
            text = "The weights are not those of the step before, as if older or fresh ones were "
            text += "loaded, or none were."
            remedy = "Check that load_state_dict is called on the model that the loop trains, with "
            remedy += "the latest checkpoint, and that it reports no missing keys."
        elif cause == "batch":
            text = "The rate and the weights went on as before, so it is the batches that changed."
            text += " Their labels no longer follow from their inputs." * bool(before.gain)
            remedy = f"Look at the data from step {onset:,} on. If it is a new task, all is well."
        elif norm > limit.JUMP * usual > 0:
            pairs = zip(leap.evidence.gradient, before.gradient, strict=False)
            growth = {n: new / old for n, (new, old) in enumerate(pairs, start=1) if new and old}
            block = f", most in block {max(growth, key=growth.__getitem__)}" if growth else ""
            cause = "gradient"
            text = f"The gradient at step {leap.evidence.step:,} was {norm / usual:,.0f} times its "
            text += f"usual size{block}."
            remedy = f"{back}, and call {_CLIP.format(f'{3 * usual:.1g}')}."
            remedy = self._calmer(onset) if self.setup.clips else remedy
        else:
            text, remedy = "Neither the rate nor the gradient changed much.", self._calmer(onset)
        return (f"{opening} {text}", remedy), cause

    def _judge_gap(self, readings: Sequence[Reading], first: Step) -> None:
        """Note what a resume has lost, besides the weights."""
        step, setup = self.step, first.setup or Setup()
        rate = first.rate and first.rate / (first.share or 1)  # the script's own
        if setup.counts_updates and not setup.earlier_updates:
            message = f"The run resumes at step {step:,} with a fresh optimizer: its state is lost."
            remedy = "Save optimizer.state_dict() with the weights, and load it too."
            self._set("optimizer-reset", (message, remedy))
        rates = [r.rate / r.share for r in readings if r.rate is not None and r.share]
        if rate is not None and rates:
            is_back = math.isclose(rate, rates[0], rel_tol=1e-3, abs_tol=1e-12)
            if is_back and not math.isclose(rate, rates[-1], rel_tol=0.25):
                message = (
                    f"The run resumes at step {step:,} with the rate of its first step, "
                    f"{rate_text(rate)}, where it had come to {rate_text(rates[-1])}."
                )
                remedy = "Save scheduler.state_dict() or the step's number, and load it too."
                self._set("schedule-restarted", (message, remedy))
