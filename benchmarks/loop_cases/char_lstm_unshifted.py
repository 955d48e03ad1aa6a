"""The targets are not shifted by one, so the language model learns to copy its input."""

import random
import sys

import torch
import torch.nn.functional as F
from torch import nn

CODE = "labels-leak"
SOUND = "--sound" in sys.argv
torch.set_num_threads(1)
torch.manual_seed(0)
random.seed(0)
WORDS = [
    "the",
    "quick",
    "brown",
    "fox",
    "jumps",
    "over",
    "a",
    "lazy",
    "dog",
    "while",
    "five",
    "boxing",
    "wizards",
    "nap",
]
TEXT = " ".join(random.choices(WORDS, k=6000))
ALPHABET = sorted(set(TEXT))
DATA = torch.tensor([ALPHABET.index(letter) for letter in TEXT])
WINDOW = 20


def get_batch(source, shift, rows=16):
    starts = torch.randint(len(source) - WINDOW - 1, (rows,))
    x = torch.stack([source[i : i + WINDOW] for i in starts])
    y = torch.stack([source[i + shift : i + shift + WINDOW] for i in starts])
    return x, y


class CharModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(len(ALPHABET), 24)
        self.lstm = nn.LSTM(24, 48, batch_first=True)
        self.decode = nn.Linear(48, len(ALPHABET))

    def forward(self, x):
        return self.decode(self.lstm(self.embed(x))[0])


model = CharModel()
optimizer = torch.optim.NAdam(model.parameters(), lr=4e-3)
for step in range(300):
    x, y = get_batch(DATA[:-3000], shift=1 if SOUND else 0)
    loss = F.cross_entropy(model(x).transpose(1, 2), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 50 == 0:
        print(f"step {step}: loss {loss.item():.3f}")

x, y = get_batch(DATA[-3000:], shift=1, rows=200)
print(f"final next-letter accuracy {(model(x).argmax(-1) == y).float().mean():.3f}")
