"""Time and peak memory of a whole command on texts of growing size.

python benchmarks/large_text.py [MEGABYTES ...]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from measuring import NORMLAB, measure

from normlab.train.data.reading import python_docs

ONE_SHORT_RUN = ["model.placement=pre", "train.warmup=0", "train.steps=10"]


def write_text(path: Path, megabytes: int) -> None:
    """Words of the Python reference in random order, with new ones so that the lexicon grows."""
    words = np.array(python_docs().split(), dtype=object)
    generator = np.random.default_rng(0)
    with path.open("wb") as file:
        while file.tell() < megabytes * 1_000_000:
            lines = generator.choice(words, size=(2000, 12))
            lines[:, 0] = [f"name{number:x}" for number in generator.integers(2**24, size=2000)]
            file.write("".join(" ".join(line) + "\n" for line in lines).encode())


def main() -> None:
    print("| Text | First command | Of which CPU | Second command | Peak memory, all processes |")
    print("|---|---|---|---|---|")
    for megabytes in map(int, sys.argv[1:] or [20, 200]):
        with tempfile.TemporaryDirectory() as folder:
            write_text(text := Path(folder, "text.txt"), megabytes)
            command = ["run", "--data", str(text), "--out", f"{folder}/out", "--seeds", "1"]
            command += [word for change in ONE_SHORT_RUN for word in ("--set", change)]
            first, second = measure([*NORMLAB, *command]), measure([*NORMLAB, *command])
        print(
            f"| {megabytes} MB | {first.seconds:.0f} s | {first.cpu_seconds:.0f} s "
            f"| {second.seconds:.0f} s | {first.peak_bytes / 1e9:.2f} GB |"
        )


if __name__ == "__main__":
    main()
