"""What the quick looks found, in plain sentences."""

from collections.abc import Iterator, Sequence

from normlab.core.labels import value_label
from normlab.core.text import count, percent
from normlab.probe.judging.thresholds import FEWEST_STEPS
from normlab.studies.check.start import Look, highest_safe
from normlab.studies.check.suspects import suspicion


def start_sentence(looks: Sequence[Look]) -> str:
    look = looks[0]
    where = f"at a rate of {value_label(look.rate)} without warmup"
    seeds = count(len(look.runs), "seed")
    if look.start != "learns" and (blame := suspicion([each.cell for each in looks])):
        return f"{where}, the model fails, and the rate is not to blame. {blame}"
    if look.start == "collapses":
        run = min(look.failures, key=lambda run: run.steps_trained)
        how = "diverges" if run.status == "diverged" else "stops reading its input"
        how = "reaches a loss that is not finite" if run.loss is None else how
        said = f"{where}, the model {how} within {count(run.steps_trained, 'step')}"
        said += f" ({len(look.failures)} of {seeds} failed)."
        before = run.snapshots[0].head
        if run.status == "collapsed" and run.signal is not None and before:
            said += f" Its signal fell from {percent(before)} to {percent(run.signal)}."
        return said
    if look.start == "learns":
        is_proven = all(run.baseline is not None for run in look.runs)
        evidence = "it beats what can be reached without its input"
        evidence = evidence if is_proven else "its loss has fallen, though it has no baseline"
        steps = count(max(run.steps_trained for run in look.runs), "step")
        said = f"{where}, the model starts to learn in {len(look.runs)} of {seeds}"
        return f"{said}: after {steps} {evidence}."
    return f"{where}, {_doubt(look)}"


def _doubt(look: Look) -> str:
    if any(run.status == "failed" for run in look.cell.stored.values()):
        return "a run crashed before the evidence was in."
    if len(look.runs) < len(look.cell.record.runs):
        return "the runs are unfinished. The same command goes on, and --minutes gives it longer."
    steps = max(run.steps_trained for run in look.runs)
    if steps < FEWEST_STEPS:
        return f"{count(steps, 'step')} are too few to say. Raise train.steps."
    stuck = sum(run.status != "trained" for run in look.runs)
    outlook = (
        "Its signal is healthy, so it may only be slow."
        if look.is_slow
        else "Its signal is weak or its loss has risen, so do not count on it."
    )
    return (
        f"the model has not collapsed, but after {steps:,} steps it makes no use of its input in "
        f"{stuck} of {count(len(look.runs), 'seed')}. {outlook}"
    )


def search_sentences(looks: Sequence[Look]) -> Iterator[str]:
    rates = sorted(look.rate for look in looks if look.runs)
    if safe := highest_safe(looks):
        above = [value_label(rate) for rate in rates if rate > safe.rate]
        edge = f"{above[0]} did not" if above else "no higher one was tried"
        yield (
            f"The highest rate seen to start without warmup is {value_label(safe.rate)}; {edge}. "
            "It is near the edge, and need not be the best, so take less."
        )
    elif len(rates) > 1:
        yield f"No rate from {rates[0]:g} to {rates[-1]:g} was seen to start without warmup."


def rare_collapses(seeds: int) -> str:
    """What so few seeds can exclude, by the binomial distribution."""
    return (
        f"{count(seeds, 'seed')} can miss a collapse that strikes only some runs: they rule out "
        f"(at 95%) only one that strikes over {1 - 0.05 ** (1 / seeds):.0%}. --seeds adds more."
    )
