"""What a rescue does at each update: the least that works.

It skips an update whose gradient is wild, and holds a rate that jumps. After a collapse, an
explosion, growing logits, a long stall or a leap that lasts, it goes back to a good state and
climbs again with the automatic warmup. From the start, the model's foothold sets the new peak. From
a state that had learned, it is half of that state's rate. It leaves bad batches alone, and gives up
on a fault of the loop or of the labels.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from normlab.core.readings import Advice, Rescue, WatchRecord
from normlab.core.text import listing, rate_text, rounded
from normlab.probe.judging import thresholds as limit
from normlab.probe.judging.judge import Judge
from normlab.probe.judging.marks import Mark, Marks, UpdatePath, has_learned
from normlab.probe.judging.restraint import Gradients, Reins
from normlab.probe.judging.trouble import Trouble, hopeless, is_sound, trouble_of


class Turn(NamedTuple):
    """An update that is about to be made."""

    step: int
    rate: float  # the script's own, in its highest group
    applied: float  # the rate that the last update really had
    is_overflow: bool  # a gradient scaler skips it anyway
    is_planned: bool  # a scheduler was given this rate or a higher one
    is_warming: bool = False  # the automatic warmup is under way
    foothold: float | None = None  # which that has found, as a rate
    gradient_norm: float = 0.0


@dataclass(frozen=True)
class Order:
    """What every rank is to do at one update."""

    share: float = 1.0  # of the script's rate, at most
    skips: bool = False
    keeps: int | None = None  # the name under which to keep the present state
    drops: list[int] = field(default_factory=list)
    back_to: int | None = None  # the name of the state to restore
    climbs: bool = False  # with the automatic warmup, from then on


class _HeldJump(NamedTuple):
    mark: Mark  # from just before it
    rate: float  # the script's own, then
    highest: float
    is_sudden: bool


class Triage:
    """Gives an order for each update, and writes what it does into the run's record."""

    def __init__(self, record: WatchRecord, say: Callable[[str], None]) -> None:
        self.can_act, self.gradients, self._say = True, Gradients(), say
        self._record, self._marks, self._reins = record, Marks(), Reins(record)
        self._undone = 0  # updates, in all
        self._rewinds = self._furthest = 0  # since the run last got further than ever, and how far
        self._first_rescue = len(record.rescues)  # those before belong to an earlier phase
        self._rescues_before = self._first_rescue if record.steps else None  # or a resume
        self._last_rate = 0.0
        self._jump: _HeldJump | None = None
        self._pending: tuple[Mark, Rescue | None, int] | None = None
        self._has_climbed = self._has_sought_peak = self._is_spent = self._is_hopeless = False

    @property
    def has_hope(self) -> bool:
        return self.can_act and not self._is_spent and not self._is_hopeless

    @property
    def _rescues(self) -> list[Rescue]:
        """The rescues of this phase."""
        return self._record.rescues[self._first_rescue :]

    def order(self, judge: Judge, turn: Turn) -> Order:
        record, marks, reins = self._record, self._marks, self._reins
        if record.resumes and self._rescues_before is None and (order := self._resume(judge, turn)):
            return order
        self._has_climbed |= turn.is_warming
        if record.restraint:
            self._follow_climb(judge, turn)
        if not self.can_act:
            return Order(reins.take(turn.step, turn.rate))
        if order := self._answer_trouble(judge, turn):
            return order
        before, self._last_rate = (self._last_rate, reins.highest), turn.rate
        is_jump = reins.begins_jump(turn.step, turn.rate) and not self._caps(judge, turn, *before)
        is_sudden, is_jump = is_jump, is_jump or reins.passes_old_peak(turn.step, turn.rate)
        if self._jump and self._jump_mark(turn) and before[0] > 2 * self._jump.rate:
            is_jump = False  # a second stage of the last one
        order = Order(reins.take(turn.step, turn.rate))
        if turn.is_overflow:
            return order
        if self._skips(turn):
            return replace(order, skips=True)
        if not marks.kept or ((marks.is_due or is_jump) and is_sound(judge)):
            drops = marks.add(judge, turn.step - 1, turn.applied, self._jump_mark(turn))
            marks.kept[-1].undone = self._undone
            order = replace(order, keeps=marks.kept[-1].name, drops=drops)
            self._jump = _HeldJump(marks.kept[-1], *before, is_sudden) if is_jump else self._jump
            if has_learned(judge) and marks.path.steps > self._furthest + 4 * marks.gap:
                self._rewinds = 0
        marks.path.add(turn.applied)
        return order

    def rewound(self, judge: Judge) -> Judge:
        """Note a rewind that every rank can make, and return the judge of that time."""
        assert self._pending
        mark, rescue, step = self._pending
        self._record.rescues += [rescue] if rescue else []
        self._marks.path, self.gradients.skips = replace(mark.path), 0
        undone = mark.undone + step - mark.step
        self._record.updates_ahead -= undone - self._undone  # by which a resume finds its step
        self._undone = undone
        return judge.rewound(mark.judge, step)

    def advice(self) -> Advice | None:
        """What to put in the script, so that its next run needs no rescue."""
        record, gradients, own_peak = self._record, self.gradients, self._reins.highest
        if record.advice and len(record.rescues) == self._rescues_before:
            return record.advice
        rescues = [each for each in self._rescues if each.action != "give-up"]
        if not rescues:
            return None
        rewinds = [each for each in rescues if each.action == "rewind"]
        undone = listing([f"{(each.back_to or 0) + 1:,} to {each.step:,}" for each in rewinds])
        undone = f" Steps {undone} were undone." * bool(undone)
        if record.status in ("collapsed", "diverged", "failing"):
            return Advice(text=f"The rescue has not saved this run: see its findings.{undone}")
        todo, peak, warmup, cap = list[str](), None, None, None
        if rewinds and self._has_climbed:
            peak, warmup = _schedule(self._marks.path, record)
            if self._reins.highest_since >= record.steps - limit.JUMP_STEPS:  # its peak is to come
                cap, peak = peak, None
                todo.append(
                    f"keep the rate at or under {rate_text(cap)}, where it now goes on rising"
                )
            elif peak < 0.8 * own_peak:
                todo.append(
                    f"lower the peak rate from {rate_text(own_peak)} to {rate_text(peak)}, and any "
                    "other group's by as much"
                )
            else:
                peak = None
            todo += [f"warm up linearly for {warmup:,} steps"] if warmup else []
        if jumps := [each.held_at for each in rescues if each.held_at]:
            cap = cap or peak or rounded(max(*jumps, own_peak), 2)
            todo.append(f"mend what makes the rate jump, and keep it at or under {rate_text(cap)}")
        if clip := gradients.clip:
            todo.append(f"call clip_grad_norm_(model.parameters(), {clip:g}) before each update")
        skips = gradients.has_bad_batches
        drops_inputs = skips and gradients.has_spoiled_buffers
        if drops_inputs:
            todo.append("leave out a batch whose input is not finite, before the model sees it")
        elif skips:
            todo.append("skip an update whose gradient is not finite")
        text = f"For a next run without a rescue: {'; '.join(todo)}." * bool(todo) + undone
        return Advice(peak, warmup, cap, clip, skips, drops_inputs, text.strip()) if text else None

    def _note(self, turn: Turn, cause: str, action: Any, message: str, **more: Any) -> Rescue:
        fields: dict[str, Any] = {"back_to": None, "scale": rounded(self._reins.share, 3)} | more
        return Rescue(turn.step, cause, action, message=message, **fields)

    def _resume(self, judge: Judge, turn: Turn) -> Order | None:
        """Take up an earlier rescue. Its record is found only after an update at the full rate."""
        record, marks = self._record, self._marks
        self._rescues_before, marks.path.steps = len(record.rescues), record.resumes[-1]
        for mark in marks.kept:
            mark.step, mark.judge, mark.path = marks.path.steps, judge.saved(), replace(marks.path)
            mark.has_learned = has_learned(judge) or judge.course.has_fallen
        if not (restraint := record.restraint) or not marks.kept:
            return None
        self._reins.resume(turn.rate)
        share = self._reins.take(turn.step, turn.rate)
        if share == 1 and not restraint.is_climbing:
            return None
        self._say(
            f"The run that resumed from step {marks.path.steps:,} keeps the rate that its rescue "
            f"had left it, {rate_text(share * turn.rate)}. Its first two updates were undone."
        )
        self._pending = marks.kept[0], None, turn.step
        return Order(share, skips=True, back_to=marks.kept[0].name, climbs=restraint.is_climbing)

    def _caps(self, judge: Judge, turn: Turn, last: float, highest: float) -> bool:
        if turn.is_planned or not self._reins.is_wild(turn.rate, last, highest, judge):
            return False
        held = self._reins.cap(last, highest)
        message = (
            f"At step {turn.step:,} the script's rate jumps from {rate_text(last)} to "
            f"{rate_text(turn.rate)}. Rescue: it is held at {rate_text(held)} while that lasts."
        )
        more = {"scale": rounded(held / turn.rate, 3), "held_at": held}
        self._record.rescues.append(self._note(turn, "rate-jump", "cap", message, **more))
        return True

    def _skips(self, turn: Turn) -> bool:
        if not (fault := self.gradients.fault_of(turn.gradient_norm)):
            return False
        (cause, what), rescues = fault, self._record.rescues
        for index, earlier in enumerate(rescues):
            if (earlier.action, earlier.cause) == ("skip", cause):
                rescues[index] = replace(earlier, times=earlier.times + 1)
                return True
        message = f"At step {turn.step:,} the gradient is {what}. Rescue: that update is skipped, "
        rescues.append(self._note(turn, cause, "skip", f"{message}as any like it will be."))
        return True

    def _follow_climb(self, judge: Judge, turn: Turn) -> None:
        """Let a climb seek its peak, and record how far it has come as its rewind's scale."""
        self._reins.restraint.is_climbing, rescues = turn.is_warming, self._record.rescues
        if self._reins.follow_climb(judge, turn.foothold, turn.applied):
            index = max(n for n, each in enumerate(rescues) if each.action == "rewind")
            peak = self._reins.restraint.peak
            scale = rounded(peak.share_of(peak.latest), 3) if peak else 1.0
            rescues[index] = replace(rescues[index], scale=scale)

    def _answer_trouble(self, judge: Judge, turn: Turn) -> Order | None:
        if self._is_spent:
            return None
        tries = [each.cause for each in self._rescues if each.action == "rewind"]
        reason = hopeless(judge, tries)
        self._is_hopeless = reason is not None
        if reason:
            self._give_up(turn, *reason)
            if reason[0] == "labels-unrelated" and set(tries) == {"labels-unrelated"}:
                self._reins.release()  # the rate was not to blame
            return None
        trouble = trouble_of(judge, self.gradients.skips, bool(tries))
        if not (trouble := trouble or self._runaway_rate(judge, turn)):
            return None
        if trouble.cause == "weights":  # the script has loaded others, and may mean it
            is_stale = any(each.step < trouble.onset for each in self._marks.kept)
            drops = self._marks.drop_after(-1) if is_stale else []
            return Order(self._reins.take(turn.step, turn.rate), drops=drops) if drops else None
        if self._marks.kept and self._rewinds < limit.MOST_REWINDS:
            return self._rewind(judge, turn, trouble)
        self._is_spent = True
        why = f"{self._rewinds} returns at ever lower rates have not mended it"
        self._give_up(turn, trouble.code, why if self._marks.kept else "no step has been sound")
        return None

    def _runaway_rate(self, judge: Judge, turn: Turn) -> Trouble | None:
        """Find a rate that creeps up, which does its harm too slowly for the loss to leap."""
        if turn.is_planned or not (jump := self._jump) or not (mark := self._jump_mark(turn)):
            return None
        is_worse = judge.course.recent_loss > mark.loss + limit.LEAP / 2 * abs(mark.loss)
        is_harmed = is_worse and not jump.is_sudden and turn.rate > limit.JUMP * jump.highest
        is_wild = self._reins.is_wild(turn.rate, jump.rate, jump.highest, judge)
        if not is_harmed and not is_wild:
            return None
        rates = f"from {rate_text(jump.rate)} to {rate_text(turn.rate)}"
        text = f"Since step {mark.step:,} the script's rate has climbed {rates}. "
        return Trouble("rate-jump", mark.step + 1, "rate", text)

    def _jump_mark(self, turn: Turn) -> Mark | None:
        """The state from before the rate last rose, for as long as it may be needed."""
        jump = self._jump
        if jump is None or jump.mark.returns or jump.mark not in self._marks.kept:
            return None
        return jump.mark if turn.step - jump.mark.step < 4 * limit.WINDOW else None

    def _is_to_blame(self, jump: _HeldJump, turn: Turn, trouble: Trouble) -> bool:
        # A warm restart goes no higher than before, and is to blame only for a leap that follows.
        has_risen = self._reins.highest > 2 * jump.highest or (
            jump.is_sudden and trouble.cause == "rate"
        )
        is_soon_after = trouble.onset - limit.WINDOW <= jump.mark.step
        return has_risen and (is_soon_after or turn.rate > 2 * jump.rate)

    def _give_up(self, turn: Turn, code: str, reason: str) -> None:
        if not any((each.action, each.cause) == ("give-up", code) for each in self._record.rescues):
            message = f"At step {turn.step:,} the rescue gives up: {reason}."
            self._record.rescues.append(self._note(turn, code, "give-up", message))

    def _rewind(self, judge: Judge, turn: Turn, trouble: Trouble) -> Order:
        marks, jump, held_at, climbs = self._marks, self._jump, None, False
        mark = marks.best_before(trouble.onset)
        if jump and self._jump_mark(turn) and self._is_to_blame(jump, turn, trouble):
            mark, held_at = jump.mark, self._reins.cap(jump.rate, jump.highest)
            plan = f"the rate is held at {rate_text(held_at)} while its jump lasts"
        elif trouble.cause == "gradient" and not self.gradients.clip and not judge.setup.clips:
            self.gradients.tighten()
            plan = "such updates are skipped from now on"
        else:
            climbs, plan = True, self._calm(judge, turn, trouble, mark)
        mark.returns += 1
        self._rewinds, self._furthest = self._rewinds + 1, max(self._furthest, marks.path.steps)
        share = self._reins.take(turn.step, turn.rate)
        message = (
            f"{trouble.text}Rescue: at step {turn.step:,} the run goes back to "
            f"{f'step {mark.step:,}' if mark.step else 'its start'}, and {plan}. Distrust any "
            f"checkpoint from steps {mark.step + 1:,} to {turn.step:,}, which are undone."
        )
        more = {"back_to": mark.step, "held_at": held_at}
        self._pending = mark, self._note(turn, trouble.code, "rewind", message, **more), turn.step
        return Order(share, True, None, marks.drop_after(mark.step), mark.name, climbs)

    def _calm(self, judge: Judge, turn: Turn, trouble: Trouble, mark: Mark) -> str:
        """Set the peak for a new climb, and return the words for that."""
        climb = "climbs again with the automatic warmup"
        highest = self._marks.path.highest_rate or turn.rate
        if not mark.has_learned and not self._has_sought_peak:
            self._has_sought_peak = True
            self._reins.look_for_peak(max(highest, turn.rate))
            return f"{climb}, as far as the model bears"
        peak = highest / limit.PEAK_CUT
        if mark.has_learned:  # it bore the rate that it had then, unless that has failed since
            has_risen = highest > 2 * mark.path.highest_rate and not mark.returns
            peak = min(peak, mark.rate if has_risen else mark.rate / 2)
        if (lowered := self._reins.restraint.peak) and self._rewinds:
            peak = min(peak, lowered.rate / 2)
        self._reins.lower(rounded(peak, 2))
        return f"{climb}, to a peak of {rate_text(peak)}"


def _schedule(climb: UpdatePath, record: WatchRecord) -> tuple[float, int]:
    """A peak and a linear warmup that are nowhere much steeper than the rescue's climb."""
    peak = climb.highest_rate
    if record.restraint and record.restraint.peak:
        peak = min(peak, record.restraint.peak.rate)
    warmup = max(limit.FEWEST_STEPS, climb.warmup, peak / climb.slope)
    longest = max(limit.FEWEST_STEPS, record.steps // 2)
    return rounded(peak * min(1, longest / warmup), 2), int(rounded(min(warmup, longest), 2))
