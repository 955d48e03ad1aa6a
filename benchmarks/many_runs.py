"""Times planning, resuming and reporting a study of many runs.

python benchmarks/many_runs.py [RUNS ...]

Training them would take hours, so one real run of the default shape is stored under every name.
"""

import sys
import tempfile
import time
from pathlib import Path

from measuring import NORMLAB, measure

import normlab
from normlab.core.store.folder import Store
from normlab.studies.design.files import load_study
from normlab.studies.runner.planner import Request
from normlab.studies.runner.progress import Observer
from normlab.studies.runner.session import open_session

SEEDS, STEPS = 5, 200  # enough steps for a curve of full length


def one_real_run(folder):
    changes = {"model.placement": "pre", "train.warmup": 20, "train.steps": STEPS}
    result = normlab.run(set=changes, seeds=1, out=folder, progress=False)
    return Store(folder).read_run(result.runs[0]["id"])


def main():
    print(
        "| Runs | Planning | Resuming, with the report | `report` | Page |\n|---|---|---|---|---|"
    )
    with tempfile.TemporaryDirectory() as scratch:
        run = one_real_run(Path(scratch, "real"))
        for runs in map(int, sys.argv[1:] or (1000, 2000, 4000)):
            out, study = Path(scratch, str(runs)), Path(scratch, f"{runs}.toml")
            rates = [round(1e-3 * 1.01**number, 7) for number in range(runs // SEEDS // 4)]
            study.write_text(
                f"seeds = {SEEDS}\ntrain.steps = {STEPS}\n[vary]\ntrain.lr = {rates}\n"
                'model.placement = ["pre", "post"]\ntrain.warmup = [0, 20]\n'
            )
            started, request = time.monotonic(), Request(load_study(study), [], out)
            seeded = [(cell, range(SEEDS)) for cell in request.study.cells()]
            with open_session(request, [cell for cell, _ in seeded], [], Observer()) as session:
                session.describe(seeded)
                jobs = session.missing(session.jobs(seeded))
                planning = time.monotonic() - started
                for number, job in enumerate(jobs):
                    own = {"id": job.id, "seed": job.seed, "loss": run.loss + number % 7 / 100}
                    session.store.write_run(run.model_copy(update=own))
            resuming = measure([*NORMLAB, "run", str(study), "--out", str(out)])
            reporting = measure([*NORMLAB, "report", str(out)])
            megabytes = (out / "report.html").stat().st_size / 1e6
            print(
                f"| {len(jobs):,} | {planning:.1f} s | {resuming.seconds:.1f} s "
                f"| {reporting.seconds:.1f} s | {megabytes:.1f} MB |"
            )


if __name__ == "__main__":
    main()
