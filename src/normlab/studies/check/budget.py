"""Whether the whole trials fit the budget, and a command that does."""

import math
from collections.abc import Sequence

from normlab.core.paths import command_line
from normlab.core.text import duration
from normlab.studies.check.verdict import CheckRecord, Overrun
from normlab.studies.runner.session import Cost

_FEWEST_STEPS = 200  # shorter trials mostly end on the plateau
_FILLED = 0.7  # of a budget, since timings vary and more seeds may follow


def overrun(cost: Cost, rules: CheckRecord, steps: int, trials: int) -> Overrun | None:
    if cost.seconds <= 60 * rules.minutes:
        return None
    affordable = _FILLED * 60 * rules.minutes * cost.steps / cost.seconds
    fitting = int((affordable - max(0.0, cost.steps - trials * steps)) / trials) // 50 * 50
    if _FEWEST_STEPS <= fitting < steps:
        return Overrun(seconds=cost.seconds, steps=fitting, minutes=rules.minutes)
    # Nothing useful fits, so take short trials and the time that they need.
    shorter = min(steps, 2 * _FEWEST_STEPS)
    share = max(cost.steps - trials * (steps - shorter), trials * shorter) / cost.steps
    minutes = math.ceil(share * cost.seconds / 60 / _FILLED)
    return Overrun(seconds=cost.seconds, steps=shorter, minutes=max(minutes, rules.minutes))


def overrun_sentence(over: Overrun, rules: CheckRecord) -> str:
    return (
        f"the whole trials would take about {duration(over.seconds)}, and cannot fit the budget "
        f"of {duration(60 * rules.minutes)}."
    )


def fitting_command(command: Sequence[str], over: Overrun, rules: CheckRecord) -> str:
    words = list(command)
    for index in reversed(range(1, len(words))):
        is_steps = words[index - 1] == "--set" and words[index].startswith("train.steps=")
        if is_steps or (words[index - 1] == "--minutes" and over.minutes != rules.minutes):
            del words[index - 1 : index + 1]
    words += ["--minutes", f"{over.minutes:g}"] * (over.minutes != rules.minutes)
    return command_line([*words, "--set", f"train.steps={over.steps}"])
