"""The answer of `check`, in plain sentences."""

from collections.abc import Iterator, Sequence

from normlab.core.labels import value_label
from normlab.core.spec import WARMUP, is_own
from normlab.core.text import count, duration, listing
from normlab.reporting.auto_warmup import fallback_sentences, warmup_length
from normlab.reporting.cells import CellRuns, share_done
from normlab.reporting.finding import Finding, caveats, fate
from normlab.studies.check.advice import advise, offer_auto_warmup
from normlab.studies.check.budget import overrun_sentence
from normlab.studies.check.start import Look
from normlab.studies.check.start_finding import rare_collapses, search_sentences, start_sentence
from normlab.studies.check.suspects import blocking_faults, findings_of, leak_warning, suspicion
from normlab.studies.check.verdict import CheckRecord, Need, rescued


def rule_of_thumb(cell: CellRuns) -> int | None:
    """2 / (1 - beta2) steps (Ma and Yarats 2021); None if no second moment is known."""
    target, train = cell.record.target, cell.spec.train
    beta2 = None if train.optimizer == "sgd" or is_own(train.optimizer) else train.beta2
    beta2 = target.beta2 if target and target.optimizer else beta2
    return None if beta2 is None or beta2 >= 1 else round(2 / (1 - beta2))


def check_finding(need: Need, looks: Sequence[Look], rules: CheckRecord) -> Finding:
    on, look = need.with_warmup, looks[0]
    if rules.quick:
        headline, details = f"{look.start}: {start_sentence(looks)}", []
    else:
        headline = f"{need.verdict}: {_answer(need, rules)}"
        details = [*_evidence(need), *_searches(need, rules)]
        if look.runs and not need.without_warmup.runs:
            details.append(f"The quick look says {look.start}: {start_sentence(looks)}")
    if on.spec.model.stand_in:
        headline = f"For a smaller stand-in, which may differ from the model itself, {headline}"
    if rules.search and look.cell.record.until == "start":
        details += search_sentences(looks)
    if rules.present_warmup:
        details.append(advise(rules.present_warmup, look.start, need)[1])
    elif rules.quick and look.start == "learns":
        details.append("It may still end far worse than with warmup. Whole trials measure that.")
    if not suspicion([each.cell for each in looks]):
        details.append(offer_auto_warmup(look.start, need))
    details += fallback_sentences([on])
    if (faults := blocking_faults(on)) and faults[0].code not in headline:
        details.append(
            f"Mend the fault {faults[0].code} first: this answer is for the model with it."
        )
    details.append(leak_warning([need.without_warmup, on, look.cell]))
    if need.verdict in ("not-needed", "warmup-helps") or (rules.quick and look.start == "learns"):
        details.append(rare_collapses(len(look.runs)))
    scored = [cell for cell in (need.without_warmup, on) if cell.scores]
    details += [_scope(cell) for cell in (on, look.cell) if cell.runs][:1]
    details += caveats(scored) if scored else []
    return Finding(headline, list(filter(None, details)))


def _answer(need: Need, rules: CheckRecord) -> str:
    off, on = need.without_warmup, need.with_warmup
    rate, measure = f"at a rate of {value_label(on.spec.train.lr)}", on.measure
    helps, needs = f"{100 * (rules.helps - 1):g}%", f"{rules.needs:g} times"
    longer = "Raise train.steps, or check a higher rate."
    if rules.overrun:
        return (
            f"{overrun_sentence(rules.overrun, rules)} They were left out; the same command again "
            "starts on them."
        )
    if need.verdict == "inconclusive" and _was_cut_short(need, rules):
        return _cut_short(need, rules)
    match need.reason, need.verdict:
        case "rescued", _:
            saved, seeds = len(rescued(off, on, rules)), count(len(off.runs), "seed")
            how = "falls far behind" if off.trains else "fails"
            return (
                f"{rate}, the model {how} without warmup and trains with it in {saved} of {seeds}."
            )
        case "faulty", _:
            blame = suspicion([on, *need.other_rates])
            return f"neither arm trained {rate}, and the rate is not to blame. {blame}"
        case "gap", "needs-warmup":
            return f"{rate}, {measure} is over {needs} worse without warmup."
        case "gap", "warmup-helps":
            return f"{rate}, the model trains without warmup, but ends over {helps} worse."
        case "gap", _:
            return f"{rate}, the model does as well without warmup as with it, to within {helps}."
        case "too-high", _:
            fixed = f"a warmup of {warmup_length(on)}"
            return (
                f"{rate}, the model fails with warmup and without it. The rate is too high for "
                f"{'the automatic warmup' if on.spec.train.has_auto_warmup else fixed}."
            )
        case "too-low", _:
            return f"{rate}, neither arm learns within a trial, though a higher rate does. {longer}"
        case "no-rate-trains", _:
            faults = listing([issue.code for issue in findings_of(on) if issue.fault])
            suspects = f"its fault {faults}" if faults else "whether its input can tell its labels"
            return (
                f"neither arm trained {rate}, nor did any other rate that was tried. A plateau is "
                f"not yet a collapse: raise train.steps. Then suspect the model: check {suspects}."
            )
        case "stuck", _:
            return f"{rate}, both arms may be stuck, since a lower rate does far better."
        case "little-learned", _:
            return f"{rate}, the model learns too little in a trial for a failure to show. {longer}"
        case "small-losses", _:
            return (
                f"{rate}, the perplexities are close, but one run's loss is over {needs} that of "
                "its pair or of a lower rate. With rare labels that is how a collapse looks. To "
                "compare the losses as ratios, pass Task(in_nats=False)."
            )
        case "overfit", _:
            return (
                f"{rate}, the model fits its training batches far better than the validation "
                "ones, which hides what warmup does. Lower train.steps, or give it more data."
            )
    if not (off.trains and on.trains):
        return (
            f"{rate}, some runs trained and others did not, but not clearly for want of warmup. "
            "A plateau is not yet a collapse: raise train.steps, or check a lower rate."
        )
    if need.gap and need.gap.seeds == 1:
        return f"{rate}, the model trained without warmup, but one seed proves little. Add seeds."
    return (
        f"{rate}, the model trained without warmup in all {len(off.runs)} seeds, but the gap is "
        f"too noisy to place against {helps} and {needs}. Add seeds, or raise train.steps."
    )


def _was_cut_short(need: Need, rules: CheckRecord) -> bool:
    is_searching = need.reason == "no-rate-trains" and (
        rules.out_of_time or not need.other_rates or bool(share_done(need.other_rates))
    )
    return need.reason in ("unfinished", "unguarded") or is_searching


def _cut_short(need: Need, rules: CheckRecord) -> str:
    cells = [need.without_warmup, need.with_warmup, *need.other_rates]
    if any(run.status == "failed" for cell in cells for run in cell.stored.values()):
        return "a trial crashed before the evidence was in. The finished ones are kept."
    share = f" ({done})" if (done := share_done(cells)) else ""
    if rules.out_of_time:
        return (
            f"the budget of {duration(60 * rules.minutes)} ended before the evidence was "
            f"in{share}. The same command goes on from here, and --minutes gives it longer."
        )
    return f"the trials are unfinished{share}. The same command goes on from here."


def _evidence(need: Need) -> Iterator[str]:
    off, on = need.without_warmup, need.with_warmup
    if not (off.loss and on.loss and need.gap):
        return
    kind = "automatic warmup" if on.spec.train.has_auto_warmup else "warmup"
    yield (
        f"Without warmup it {fate(off)} ({on.measure} {off.loss.value_text}). With "
        f"{warmup_length(on)} of {kind} it {fate(on)} ({on.loss.value_text}). "
        f"The gap is {need.gap}."
    )
    if any(
        off.stored[s].initial_loss != on.stored[s].initial_loss
        for s in on.scores
        if s in off.scores
    ):
        yield (
            "The two arms of a seed did not start alike, so they are not paired. Something in the "
            "model or its batches draws from a random stream of its own, or keeps state."
        )


def _searches(need: Need, rules: CheckRecord) -> Iterator[str]:
    if need.with_warmup.spec.train.has_auto_warmup:
        if need.verdict == "needs-warmup" and not need.with_warmup.trains:
            yield "The automatic warmup does not suffice: a seed failed with it. Lower the rate."
    elif best := need.shortest:
        warmup = best.spec.train.fixed_warmup
        failed = [c for c in need.shorter if c.spec.train.fixed_warmup < warmup and c.is_done]
        tried = listing([value_label(cell.factors[WARMUP]) for cell in failed])
        said = f"The shortest warmup that sufficed is {count(warmup, 'step')}"
        said += f"; {tried} did not." if failed else "."
        if not rules.search:
            said = f"A warmup of {count(warmup, 'step')} sufficed, and no shorter one was tried."
        elif rules.out_of_time or (need.shorter and share_done(need.shorter)):
            said += " The search is unfinished, so a shorter one may do."
        if thumb := rule_of_thumb(best):
            said += f" The rule of thumb 2 / (1 - beta2) gives {count(thumb, 'step')}."
        yield said
    elif need.verdict == "needs-warmup" and not need.with_warmup.trains:
        steps = warmup_length(need.with_warmup)
        yield f"A warmup of {steps} does not suffice, since a seed failed with it. Lengthen it."
    if (better := need.better_rate) and better.loss:
        yield (
            f"With warmup, a rate of {value_label(better.spec.train.lr)} {fate(better)} "
            f"({better.measure} {better.loss.value_text}). Check that rate next."
        )
    elif need.other_rates and need.lacks_a_rate:
        rates = sorted(cell.spec.train.lr for cell in need.other_rates)
        yield f"No rate was found that trains, from {rates[0]:g} to {rates[-1]:g}."


def _scope(on: CellRuns) -> str:
    train, target = on.spec.train, on.record.target
    beta2 = "" if train.optimizer == "sgd" else f"beta2 {train.beta2:g}, "
    optimizer = (
        f"{train.optimizer} (beta1 {train.beta1:g}, {beta2}weight_decay {train.weight_decay:g})"
    )
    if target and target.optimizer:
        optimizer = f"the task's {target.optimizer}"
    elif is_own(train.optimizer):
        optimizer = train.optimizer
    clipping = f"gradients clipped at {train.clip:g}" if train.clip else "no gradient clipping"
    batches = "the task's own batches"
    if on.data:
        shape = f"{train.batch * train.accumulate} x {on.spec.model.context}"
        batches = f"batches of {shape} tokens of {on.spec.data.source}"
    elif on.spec.data.label:
        batches = f"batches of {train.batch * train.accumulate} rows of {on.spec.data.source}"
    weights = "the pretrained weights at " if on.spec.model.pretrained else ""
    length = f"{count(train.steps, 'step')} on the {train.schedule} schedule"
    length = f"the first of {length}" if on.record.until == "start" else length
    return (
        f"This holds for {weights}a rate of {value_label(on.spec.train.lr)} with {optimizer}, "
        f"{length}, {clipping}, "
        f"{batches}, and {count(len(on.runs), 'seed')}. It says nothing of failures that "
        "come later in a long run."
    )
