"""Do the watcher's memory and files stay flat over a million steps? It takes about ten minutes.

python benchmarks/watch_endurance.py [STEPS]
"""

import sys
import tempfile
from pathlib import Path

import psutil
import torch
from torch import nn

import normlab


def main():
    steps = int(sys.argv[1]) if sys.argv[1:] else 1_000_000
    torch.set_num_threads(1), torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4))
    optimizer, process = torch.optim.SGD(model.parameters(), 0.01), psutil.Process()
    print("| Step | The training process | The writer | The files | Status |")
    with tempfile.TemporaryDirectory() as folder, normlab.watch(out=folder) as watcher:
        for step in range(1, steps + 1):
            x = torch.randn(16, 8)
            nn.functional.cross_entropy(model(x), x[:, :4].argmax(1)).backward()
            optimizer.step(), optimizer.zero_grad()
            if step % (steps // 10) == 0:
                sizes = [each.memory_info().rss for each in (process, *process.children())]
                files = Path(folder).glob("**/[!.]*.*")
                sizes.append(sum(file.stat().st_size for file in files))
                megabytes = " | ".join(f"{size / 1e6:.2f} MB" for size in sizes)
                print(f"| {step:,} | {megabytes} | {watcher.status} |", flush=True)


if __name__ == "__main__":
    main()
