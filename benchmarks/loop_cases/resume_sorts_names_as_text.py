"""Checkpoints are sorted as text, so the run resumes from step 50 instead of step 400."""

import sys
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

CODE = "loss-regressed"
SOUND = "--sound" in sys.argv
torch.set_num_threads(1)
torch.manual_seed(0)
CENTERS = torch.randn(40, 16)


def points(count):
    labels = torch.randint(40, (count,))
    return CENTERS[labels] + 0.6 * torch.randn(count, 16), labels


def build():
    model = nn.Sequential(
        nn.Linear(16, 48), nn.Tanh(), nn.Linear(48, 48), nn.Tanh(), nn.Linear(48, 40)
    )
    return model, torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)


def fit(model, optimizer, folder, first, last):
    for step in range(first, last + 1):
        x, labels = points(64)
        loss = F.cross_entropy(model(x), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 50 == 0:
            print(f"step {step}: loss {loss.item():.3f}")
            torch.save(model.state_dict(), folder / f"weights-{step}.pt")
            torch.save({"step": step, "optimizer": optimizer.state_dict()}, folder / "state.pt")


def newest(folder):
    key = (lambda path: int(path.stem.split("-")[1])) if SOUND else None
    return sorted(folder.glob("weights-*.pt"), key=key)[-1]


with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    fit(*build(), folder, 1, 400)

    model, optimizer = build()  # the job was preempted and starts again
    state = torch.load(folder / "state.pt")
    model.load_state_dict(torch.load(newest(folder)))
    optimizer.load_state_dict(state["optimizer"])
    fit(model, optimizer, folder, state["step"] + 1, 500)

x, labels = points(2000)
print(f"final test loss {F.cross_entropy(model(x), labels).item():.3f}")
