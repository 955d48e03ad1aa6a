"""Does the judge stay silent on published curves of healthy runs at real size?

    git clone https://github.com/KellerJordan/modded-nanogpt
    python benchmarks/watch_published.py modded-nanogpt/records

It reads every log under the folder that has a training loss for 500 steps or more.
"""

import re
import sys
from pathlib import Path

from normlab.core.readings import Step
from normlab.probe.judging.judge import Judge

NUMBER = r"(\d+\.\d+)"
LINE = re.compile(
    rf"^s(?:tep)?:\d+\S* (?:trl|train_loss):{NUMBER}(?: lr:{NUMBER} norm:{NUMBER})?", re.MULTILINE
)


def main():
    runs = steps = alarms = 0
    for path in sorted(Path(sys.argv[1]).rglob("*")):
        is_log = path.suffix in (".txt", ".log")
        rows = LINE.findall(path.read_text(errors="replace")) if is_log else []
        if len(rows) < 500:
            continue
        judge = Judge()
        for step, row in enumerate(rows, start=1):
            loss, rate, norm = (float(value) if value else None for value in row)
            judge.add(Step(step=step, loss=loss, rate=rate, gradient_norm=norm))
        runs, steps, alarms = runs + 1, steps + len(rows), alarms + bool(judge.findings)
        for finding in judge.findings:
            print(path.name, finding.code, finding)
    print(f"{runs} runs of {steps:,} steps in all. {alarms} got a finding.")


if __name__ == "__main__":
    main()
