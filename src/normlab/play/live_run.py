"""One run of the page: a study's trial, which takes orders between its updates."""

import math
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from normlab.core.spec import PLACEMENT
from normlab.core.text import number, rate_text, rounded, sentence
from normlab.model.placements.built_in import BUILT_IN
from normlab.model.placements.describe import wirings
from normlab.play.settings import STEPS, Recipe
from normlab.probe.judging import thresholds as limit
from normlab.probe.judging.trial import Score
from normlab.probe.ramp import Ramp
from normlab.reporting.diagram import normed_blocks
from normlab.train.checkpoint import load_checkpoint, save_checkpoint
from normlab.train.data.corpus import Corpus
from normlab.train.history import History
from normlab.train.settings import resolve
from normlab.train.text_problems import built_in_problem
from normlab.train.trial import Trial

_READ_EVERY = 8
_READINGS = {1, 2, 4, 6, 12, *range(_READ_EVERY, STEPS + 1, _READ_EVERY)}
_SCORE_EVERY, _SAMPLE_EVERY, _SAMPLE_TOKENS = 32, 64, 32
_KEPT_STATES = 3
_FAILED = ("collapsed", "diverged")


class _State(NamedTuple):
    """A moment at which the run was learning."""

    path: Path
    recipe: Recipe


class LiveRun:
    """Trains one update at a time, and tells `send` of each, with a kind and its fields."""

    def __init__(
        self, recipe: Recipe, seed: int, corpus: Corpus, folder: Path, send: Callable[..., None]
    ) -> None:
        self._seed, self._corpus, self._folder, self._send = seed, corpus, folder, send
        self._is_rescued, self._status = False, "plateau"
        self._baseline = math.log(corpus.record.baselines.unigram)
        self._begin(recipe)
        drawn = wirings(PLACEMENT, BUILT_IN[recipe.placement], recipe.depth)
        self._send("began", baseline=self._baseline, normed=normed_blocks(drawn, recipe.depth))
        self._read()

    def _begin(self, recipe: Recipe) -> None:
        self._recipe, spec = recipe, resolve(recipe.settings())
        problem = built_in_problem(spec, BUILT_IN[recipe.placement], self._corpus, self._seed)
        self._trial = trial = Trial(problem, spec.train, self._seed)
        first = trial.snapshot(0)
        self._history = History(
            initial_loss=problem.loss(problem.fixed_batch()).reported.item(),
            snapshots=[first],
            ramp=Ramp() if spec.train.has_auto_warmup else None,
        )
        self._updates = trial.updates(0, self._history.ramp)
        self._states = deque[_State](maxlen=_KEPT_STATES)
        self._score: Score | None = None
        self._loss, self._recent_loss = 0.0, self._history.initial_loss

    @property
    def is_over(self) -> bool:
        return self._history.step >= STEPS or not math.isfinite(self._loss)

    def advance(self, is_by_hand: bool = False) -> None:
        """Make one update. A step by hand is always measured."""
        update, history = next(self._updates), self._history
        self._loss = update.loss.item()
        self._recent_loss += (self._loss - self._recent_loss) / 4
        history.add(update.step, update.rate, self._loss, STEPS)
        self._send("point", step=update.step, loss=self._loss, rate=update.rate)
        if is_by_hand or update.step in _READINGS or self.is_over:
            history.snapshots.append(self._trial.snapshot(update.step))
            self._read()
        if self._is_rescued and history.ramp and (foothold := history.ramp.foothold):
            self._is_rescued = False  # as in a script's rescue, the foothold bounds the peak
            if (share := limit.USUAL_PEAK * foothold) < 1:
                self._start_again(max(1e-5, rounded(share * self._recipe.rate, 1)))

    def set_rate(self, rate: float) -> None:
        self._recipe = self._recipe.model_copy(update={"rate": rate})
        self._trial.spec = self._trial.spec.model_copy(update={"lr": rate})
        self._updates = self._trial.updates(self._history.step, self._history.ramp)

    def rescue(self) -> None:
        """Go back to where it was learning, with a lower rate; or to the start, with a warmup."""
        rate = self._recipe.rate
        if self._status not in _FAILED:
            return
        cut = max(1e-5, rounded(rate / limit.PEAK_CUT, 1))
        if not self._states:
            self._is_rescued = self._recipe.warmup != "auto"
            self._start_again(rate if self._is_rescued else cut)
            return
        gentler = [each for each in self._states if each.recipe.rate < rate]
        state = gentler[-1] if gentler else self._states[0]
        while self._states.pop() is not state:
            pass
        problem = self._trial.problem
        self._history = History(**load_checkpoint(state.path, problem.model, problem.optimizer))
        self._recipe, self._loss, self._score = state.recipe, 0.0, None
        self._recent_loss = 0.0
        self.set_rate(state.recipe.rate if gentler else cut)
        how = f"to step {self._history.step}, where it was still learning, and goes on"
        self._tell_rescue(f"{how} at a rate of {rate_text(self._recipe.rate)}")

    def _start_again(self, rate: float) -> None:
        self._begin(self._recipe.model_copy(update={"warmup": "auto", "rate": rate}))
        self._tell_rescue(f"to its start, and climbs to {rate_text(rate)} as fast as it can bear")

    def _tell_rescue(self, how: str) -> None:
        recipe, step = self._recipe.model_dump(), self._history.step
        self._send("rescued", step=step, recipe=recipe, text=f"Rescued: it went back {how}.")
        self._read(is_quick=True)

    def _read(self, is_quick: bool = False) -> None:
        """Tell the page how it stands. The slow parts come last, and only now and then."""
        problem, history = self._trial.problem, self._history
        step, snapshot = history.step, history.snapshots[-1]
        is_scored = step > 0 and not is_quick and (self._is_score_due() or self.is_over)
        if is_scored:
            self._score = problem.brief_score() if math.isfinite(self._loss) else Score(math.nan)
        self._status, text = self._verdict()
        shown: dict[str, Any] = {"signal": snapshot.signal, "gradient": snapshot.gradient}
        self._send("reading", step=step, status=self._status, text=text, over=self.is_over, **shown)
        if is_scored and self._status == "learning" and not (step % _SCORE_EVERY or self.is_over):
            paths = {self._folder / f"state-{n}.safetensors" for n in range(_KEPT_STATES + 1)}
            path = min(paths - {state.path for state in self._states})
            save_checkpoint(path, problem.model, problem.optimizer, history.model_dump())
            self._states.append(_State(path, self._recipe))
        if not is_quick and (step % _SAMPLE_EVERY == _SAMPLE_EVERY // 4 or self.is_over):
            prompt, sample = problem.sample(_SAMPLE_TOKENS)
            whole = sample.replace("\ufffd", "")  # it may draw a byte that is part of a letter
            self._send("sample", step=step, prompt=prompt, sample=whole)

    def _is_score_due(self) -> bool:
        """True if a score is worth its cost: on a plateau, seldom until the training loss falls."""
        step = self._history.step
        if self._status != "plateau":
            return step % _SCORE_EVERY == 0
        has_left = self._recent_loss < self._baseline - limit.BEATS_BASELINE
        return step % (_READ_EVERY if has_left else 3 * _SCORE_EVERY) == 0

    def _verdict(self) -> tuple[str, str]:
        """The judge's status, in the words of a watched run, and its sentence."""
        judge, score = self._trial.judge(self._history), self._score
        if not (score and score.reads_input):
            judge.weigh_gradients(self._history.snapshots)
        outcome = judge.outcome(score) if score else "plateau"
        if judge.status in _FAILED and (finding := judge.standing("signal-lost", "non-finite")):
            return judge.status, finding.message
        if outcome == "diverged" or judge.status == "diverged":
            return "diverged", "Its loss is higher than before any training."
        if outcome == "collapsed":
            return outcome, "It makes no use of its input, which fades on the way up."
        if not score or not score.baseline:
            return "plateau", "It is too early to tell."
        ours, blind = number(math.exp(score.loss)), number(math.exp(score.baseline))
        facts = (
            f"on text that it has not seen, its perplexity is {ours}. Not reading gives {blind}."
        )
        if outcome == "trained":
            return "learning", f"It reads its input: {facts}"
        if self._loss < score.baseline - 1 and not judge.is_signal_weak:
            return "learning", f"It is learning its short text by heart: {facts}"
        return "plateau", f"It has neither failed nor learned yet. {sentence(facts)}"
