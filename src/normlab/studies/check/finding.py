"""The answer of `check`, in plain sentences."""

from collections.abc import Iterator, Sequence
from typing import Literal

from normlab.core.labels import value_label
from normlab.core.readings import Start
from normlab.core.spec import is_own
from normlab.core.text import count, duration, listing, rate_text
from normlab.probe.judging.thresholds import FEWEST_STEPS
from normlab.reporting.cells import CellRuns, share_done
from normlab.reporting.finding import (
    GO_ON,
    Answer,
    caveats,
    fallback_sentences,
    fate,
    warmup_length,
)
from normlab.studies.check.verdict import Need, overrun_sentence, rescued, suspicion
from normlab.studies.ladder import RATE_STEP
from normlab.studies.search import Look, blocking_faults, highest_start, safe_rate

WarmupAdvice = Literal[
    "keep",  # it is at most twice the shortest that sufficed, or the model collapses without
    "shorten",  # under half of it sufficed, or none is needed
    "cannot-tell",  # anything else, as after a look alone
]
_SAFETY = 2  # times the shortest warmup that sufficed, which is near the edge
_LONGER = 3  # times a warmup that failed; of a quarter of a trial, that still fits in it


def rule_of_thumb(cell: CellRuns) -> int | None:
    """2 / (1 - beta2) steps (Ma and Yarats 2021); None if no second moment is known."""
    target, train = cell.record.target, cell.spec.train
    beta2 = None if train.optimizer == "sgd" or is_own(train.optimizer) else train.beta2
    beta2 = target.beta2 if target and target.optimizer else beta2
    return None if beta2 is None or beta2 >= 1 else round(2 / (1 - beta2))


def check_finding(need: Need, looks: Sequence[Look]) -> Answer:
    on, look, rules = need.with_warmup, looks[0], need.rules
    if rules.quick:
        headline, details = f"{look.answer}: {start_sentence(looks)}", []
    else:
        headline = f"{need.verdict}: {_cut_short(need) or _answer(need)}"
        details = [*_evidence(need), *_searches(need)]
        if look.runs and not need.without_warmup.runs:
            details.append(f"The quick look says {look.answer}: {start_sentence(looks)}")
    if on.spec.model.stand_in:
        headline = f"For a smaller stand-in, which may differ from the model itself, {headline}"
    if rules.search and look.cell.is_look:
        details += search_sentences(looks)
    if rules.present_warmup:
        details.append(advise(rules.present_warmup, look.answer, need)[1])
    elif rules.quick and look.answer == "learns":
        details.append("It may still end far worse than with warmup. Whole trials measure that.")
    if not suspicion([each.cell for each in looks]):
        details.append(_offer_auto_warmup(look.answer, need))
    details += fallback_sentences([on])
    if (faults := blocking_faults(on)) and faults[0].code not in headline:
        details.append(
            f"Mend the fault {faults[0].code} first: this answer is for the model with it."
        )
    details.append(_leak_warning([need.without_warmup, on, look.cell]))
    if need.verdict in ("not-needed", "warmup-helps") or (rules.quick and look.answer == "learns"):
        details.append(_rare_collapses(len(look.runs)))
    scored = [cell for cell in (need.without_warmup, on) if cell.scores]
    details += [_scope(cell) for cell in (on, look.cell) if cell.runs][:1]
    details += caveats(scored) if scored else []
    return Answer(headline, list(filter(None, details)))


def _answer(need: Need) -> str:
    """The sentence after the verdict, chosen by its reason."""
    off, on, rules = need.without_warmup, need.with_warmup, need.rules
    rate, seeds = f"at a rate of {value_label(on.rate)}", count(len(off.runs), "seed")
    helps, needs = f"{100 * (rules.helps - 1):g}%", f"{rules.needs:g} times"
    more = f"Raise train.steps to {2 * on.spec.train.steps:,}"
    higher, lower = (rate_text(on.rate * factor) for factor in (RATE_STEP, 1 / RATE_STEP))
    longer = f"{more}, or check a rate of {higher}."
    faults = listing([issue.code for issue in on.findings if issue.fault])
    suspects = f"its fault {faults}" if faults else "whether its input can tell its labels"
    answers = {
        "rescued": f"{rate}, the model {'falls far behind' if off.trains else 'fails'} without "
        f"warmup and trains with it in {len(rescued(off, on, rules))} of {seeds}.",
        "needs-warmup": f"{rate}, {on.measure} is over {needs} worse without warmup.",
        "warmup-helps": f"{rate}, the model trains without warmup, but ends over {helps} worse.",
        "not-needed": f"{rate}, the model does as well without warmup as with it, to within "
        f"{helps}.",
        "faulty": f"neither arm trained {rate}, and the rate is not to blame. "
        f"{suspicion([on, *need.other_rates])}",
        "too-high": f"{rate}, the model fails with warmup and without it. The rate is too high for "
        f"a warmup of {warmup_length(on)}.",
        "too-low": f"{rate}, neither arm learns within a trial, though a higher rate does. "
        f"{longer}",
        "no-rate-trains": f"neither arm trained {rate}, nor did any other rate that was tried. A "
        f"plateau is not yet a collapse. {more}. Then suspect the model: check "
        f"{suspects}.",
        "stuck": f"{rate}, both arms may be stuck, since a lower rate does far better.",
        "little-learned": f"{rate}, the model learns too little in a trial for a failure to show. "
        f"{longer}",
        "small-losses": f"{rate}, the perplexities are close, but one run's loss is over {needs} "
        "that of its pair or of a lower rate. With rare labels that is how a collapse looks. To "
        "compare the losses as ratios, pass Task(in_nats=False).",
        "overfit": f"{rate}, the model fits its training batches far better than the validation "
        "ones, which hides what warmup does. Lower train.steps to "
        f"{on.spec.train.steps // 2:,}, or give it more data.",
    }
    if need.reason != "noisy":
        return answers[need.verdict if need.reason == "gap" else need.reason]
    if not (off.trains and on.trains):
        return (
            f"{rate}, some runs trained and others did not, but not clearly for want of warmup. "
            f"A plateau is not yet a collapse. {more}, or check a rate of {lower}."
        )
    return (
        f"{rate}, the model trained without warmup in {seeds}, which is too few to place the gap "
        f"against {helps} and {needs}. {more}, or pass --seeds {2 * len(off.runs)}."
    )


def _cut_short(need: Need) -> str:
    """Why the evidence is not all in. Empty if it is."""
    rules, cells = need.rules, [need.without_warmup, need.with_warmup, *need.other_rates]
    if rules.overrun:
        said = overrun_sentence(rules.overrun, rules)
        return f"{said} They were left out; the same command again starts on them."
    is_searching = need.reason == "no-rate-trains" and (
        rules.out_of_time or not need.other_rates or bool(share_done(need.other_rates))
    )
    if need.reason not in ("unfinished", "unguarded") and not is_searching:
        return ""
    if any(run.status == "failed" for cell in cells for run in cell.stored.values()):
        return "a trial crashed before the evidence was in. The finished ones are kept."
    cause = "the trials stopped"
    if rules.out_of_time:
        cause = f"the budget of {duration(60 * rules.minutes)} ended"
    return f"{cause} before the evidence was in. {GO_ON}"


def _evidence(need: Need) -> Iterator[str]:
    off, on = need.without_warmup, need.with_warmup
    if not need.gap:
        return
    kind = "automatic warmup" if on.spec.train.has_auto_warmup else "warmup"
    yield (
        f"Without warmup it {fate(off)} ({on.measure} {off.loss_text}). With "
        f"{warmup_length(on)} of {kind} it {fate(on)} ({on.loss_text}). "
        f"The gap is {need.gap}."
    )
    seeds = off.scores.keys() & on.scores.keys()
    if any(off.stored[seed].initial_loss != on.stored[seed].initial_loss for seed in seeds):
        yield (
            "The two arms of a seed did not start alike, so they are not paired. Something in the "
            "model or its batches draws from a random stream of its own, or keeps state."
        )


def _searches(need: Need) -> Iterator[str]:
    on, best = need.with_warmup, need.shortest
    if need.verdict == "needs-warmup" and not on.trains:
        longer = _LONGER * (on.spec.train.fixed_warmup or on.spec.train.steps // 4)
        yield (
            f"This warmup does not suffice: a seed failed with it. Lengthen it to {longer:,} "
            f"steps, or lower the rate to {rate_text(on.rate / RATE_STEP)}."
        )
    elif best and not on.spec.train.has_auto_warmup:
        yield f"The shortest warmup that sufficed is {warmup_length(best)}."
        if not need.rules.search or need.rules.out_of_time or share_done([on, *need.shorter]):
            yield "The search was left out or is unfinished, so a shorter one may do."
        if thumb := rule_of_thumb(best):
            yield f"The rule of thumb 2 / (1 - beta2) gives {count(thumb, 'step')}."
    if better := need.better_rate:
        yield (
            f"With warmup, a rate of {value_label(better.rate)} {fate(better)} "
            f"({better.measure} {better.loss_text}). Check that rate next."
        )
    elif need.other_rates and need.lacks_a_rate:
        rates = sorted(cell.rate for cell in need.other_rates)
        yield f"No rate was found that trains, from {rates[0]:g} to {rates[-1]:g}."


def _scope(on: CellRuns) -> str:
    train, target = on.spec.train, on.record.target
    optimizer = f"the task's {target.optimizer}" if target and target.optimizer else train.optimizer
    if optimizer == train.optimizer and not is_own(optimizer):
        beta2 = f"beta2 {train.beta2:g}, " * (optimizer != "sgd")
        optimizer += f" (beta1 {train.beta1:g}, {beta2}weight_decay {train.weight_decay:g})"
    batches = "the task's own batches"
    if on.data or on.spec.data.label:
        shape = f"{train.batch * train.accumulate} x {on.spec.model.context}"
        batches = f"batches of {shape} tokens of {on.spec.data.source}"
    conditions = [
        *["the pretrained weights"] * on.spec.model.pretrained,
        f"a rate of {value_label(on.rate)} with {optimizer}",
        f"{'the first of ' * on.is_look}{train.steps:,} steps on the {train.schedule} schedule",
        f"gradients clipped at {train.clip:g}" if train.clip else "no gradient clipping",
        batches,
        count(len(on.runs), "seed"),
    ]
    return f"This holds for {listing(conditions)}. It says nothing of failures late in a long run."


def start_sentence(looks: Sequence[Look]) -> str:
    return f"at a rate of {value_label(looks[0].rate)} without warmup, {_start_evidence(looks)}"


def _start_evidence(looks: Sequence[Look]) -> str:
    look, seeds = looks[0], count(len(looks[0].runs), "seed")
    steps = max((run.steps_trained for run in look.runs), default=0)
    if look.answer == "learns":
        evidence = "it beats what can be reached without its input"
        if any(run.baseline is None for run in look.runs):
            evidence = "its loss has fallen, though it has no baseline"
        return f"the model starts to learn in {seeds}: after {steps:,} steps {evidence}."
    if blame := suspicion([each.cell for each in looks]):
        return f"the model fails, and the rate is not to blame. {blame}"
    if look.answer == "collapses":
        run = min(look.failures, key=lambda run: run.steps_trained)
        how = "diverges" if run.status == "diverged" else "stops reading its input"
        failed = f"{len(look.failures)} of {seeds} failed"
        return f"the model {how} within {count(run.steps_trained, 'step')} ({failed})."
    if len(look.runs) < len(look.cell.record.runs):
        return f"a run crashed or is unfinished. {GO_ON}"
    if look.failures or any(run.is_marginal for run in look.runs):
        seen = f"{len(look.failures)} of {seeds} failed"
        seen = seen if look.failures else "a seed learned only narrowly, or nearly collapsed"
        remedy = f"Keep a warmup, or check a rate of {rate_text(look.rate / RATE_STEP)}"
        return f"the model is near its edge: {seen}. {remedy}; whole trials would settle it."
    if steps < FEWEST_STEPS:
        return f"{count(steps, 'step')} are too few to say. Raise train.steps to {FEWEST_STEPS}."
    said = f"after {steps:,} steps a seed has neither collapsed nor made use of its input"
    if look.is_slow:
        return f"{said}. Its signal is healthy, so it may only be slow."
    return f"{said}. Its signal is weak or its loss has risen, so do not count on it."


def search_sentences(looks: Sequence[Look]) -> Iterator[str]:
    rates = sorted(look.rate for look in looks if look.runs)
    if (safe := safe_rate(looks)) and (highest := highest_start(looks)):
        above = [value_label(rate) for rate in rates if rate > highest]
        edge = f"{above[0]} did not surely" if above else "no higher one was tried"
        yield (
            f"The highest safe rate without warmup is {value_label(safe)}: "
            f"{value_label(highest)} started, and {edge}. It need not be the best."
        )
    elif len(rates) > 1:
        yield f"No rate from {rates[0]:g} to {rates[-1]:g} was seen to start without warmup."


def _rare_collapses(seeds: int) -> str:
    """A warning of how rare a collapse so few seeds can miss, by the binomial distribution."""
    return (
        f"{count(seeds, 'seed')} can miss a collapse that strikes only some runs: they rule out "
        f"(at 95%) only one that strikes over {1 - 0.05 ** (1 / seeds):.0%}. --seeds adds more."
    )


def advise(present: int, start: Start, need: Need) -> tuple[WarmupAdvice, str]:
    yours = f"your warmup of {count(present, 'step')}"
    late = "A longer one may still steady a long run, which was not tested."
    if need.verdict == "not-needed":
        return "shorten", f"You can shorten {yours}, or drop it. {late}"
    if need.shortest:
        enough = _SAFETY * need.shortest.spec.train.fixed_warmup
        if enough >= present:
            return "keep", f"Keep {yours}: it is at most twice the shortest that sufficed."
        return "shorten", f"You can shorten {yours} to {enough:,}, twice what sufficed. {late}"
    if need.with_warmup.runs and not need.with_warmup.trains:
        tried = warmup_length(need.with_warmup)
        return "cannot-tell", f"Whether {yours} is enough is open: a seed failed with {tried}."
    if start == "collapses":
        return "keep", f"Keep {yours}: the model fails without one. Whether it is enough is open."
    if start == "learns" and not need.with_warmup.runs:
        return "cannot-tell", (
            f"The model starts without {yours}, and may still end far worse. Keep it until whole "
            "trials have measured that."
        )
    return "cannot-tell", f"Whether {yours} can be shortened cannot be told from these runs."


def _offer_auto_warmup(start: Start, need: Need) -> str:
    """Suggest AutoWarmup where warmup may be the cure: not for a fault, or too high a peak."""
    on = need.with_warmup
    is_called_for = need.verdict == "needs-warmup" if on.runs else start == "collapses"
    if not is_called_for or on.spec.train.has_auto_warmup or blocking_faults(on):
        return ""
    return (
        "normlab.AutoWarmup(optimizer, model) finds a warmup's length as it trains. To try it on "
        "this model, run whole trials with --set train.warmup=auto."
    )


def _leak_warning(cells: Sequence[CellRuns]) -> str:
    for run in (run for cell in cells if cell.in_nats for run in cell.runs):
        if run.loss is not None and 0 <= run.loss < (run.initial_loss or 0) / 100:
            return (
                f"The loss fell almost to zero, from {run.initial_loss:.3g} to {run.loss:.2g}. "
                "Unless the task is that easy, the answer leaks into the input: check that the "
                "labels are shifted, and hidden from the model."
            )
    return ""
