"""In which of the watcher's stored runs would a rescue have gone back? Nothing is trained.

python benchmarks/rescue_alarms.py
"""

import collections
from pathlib import Path

import watch_accuracy
import watch_late
from watch_runs import as_steps

from normlab.probe.judging.judge import Judge
from normlab.probe.judging.trouble import hopeless, trouble_of

RAW = Path(__file__).parent / "raw"


def first_trouble(run):
    judge = Judge(run["stack_ends"])
    for step in as_steps(run):
        judge.add(step)
        if not hopeless(judge, []) and (trouble := trouble_of(judge, 0, is_rescued=False)):
            return step.step, trouble.code
    return None


def main():
    runs = watch_accuracy.with_truth(watch_accuracy.FAMILIES, RAW / "watch-accuracy")
    runs += watch_late.runs_of(watch_late.FAMILIES, RAW / "watch-late")
    counts = collections.defaultdict(list)
    for run in runs:
        counts[run["truth"]].append(trouble := first_trouble(run))
        if trouble and run["truth"] in ("well", "healthy"):
            print("Needless:", run.get("case") or (run["family"], run["plan"]), trouble)
    for truth, found in counts.items():
        print(f"{truth}: {sum(map(bool, found))} of {len(found)}")


if __name__ == "__main__":
    main()
