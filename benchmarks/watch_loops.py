"""Does each script with a fault in its loop get that fault's code, and its sound twin none?

    python benchmarks/watch_loops.py

It judges the stored numbers of the scripts in loop_cases/. With another --out it runs them again,
in about three minutes. The scripts were written by a model that had not seen the rules.
"""

import argparse
import contextlib
import io
import re
import runpy
import sys
from pathlib import Path
from unittest import mock

from watch_runs import judged, steps_of, stored

HERE = Path(__file__).parent


def watched(script, is_sound, folder):
    def work():
        arguments = [str(script), *["--sound"] * is_sound]
        quietly = contextlib.redirect_stdout(io.StringIO())
        with mock.patch.object(sys, "argv", arguments), quietly, steps_of() as raw:
            runpy.run_path(str(script), run_name="__main__")
        return raw

    return judged(stored(folder / f"{script.stem}{'-sound' * is_sound}.json.xz", work))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", type=Path, default=HERE / "loop_cases")
    parser.add_argument("--out", type=Path, default=HERE / "raw/watch-loops")
    options = parser.parse_args()
    scripts, right, false = sorted(options.cases.glob("*.py")), 0, 0
    print("| Script | Its fault | Findings | Status | The twin's findings | Status |")
    for script in scripts:
        expected = "".join(re.findall(r'CODE = "(.+)"', script.read_text()))
        faulty, twin = (watched(script, is_sound, options.out) for is_sound in (False, True))
        right += expected in (finding.code for finding in faulty.findings)
        false += bool(twin.findings)
        found = [
            f"{', '.join(f'{each.code} at {each.step}' for each in own.findings)} | {own.status}"
            for own in (faulty, twin)
        ]
        print(f"| {script.stem} | {expected} | {' | '.join(found)} |", flush=True)
    print(f"Of {len(scripts)}, {right} get their code, and {false} twins get a finding.")


if __name__ == "__main__":
    main()
