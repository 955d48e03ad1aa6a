"""The loop clears the encoder's gradients only, so those of the separate head keep adding up."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

CODE = "gradients-pile-up"
SOUND = "--sound" in sys.argv
torch.set_num_threads(1)
torch.manual_seed(0)
KIND = torch.randint(6, (60,))


def sentences(count):
    """A word's tag is its own kind, unless the word before it is of kind zero."""
    words = torch.randint(60, (count, 10))
    tags = torch.where(KIND[words.roll(1, 1)] == 0, 6, KIND[words])
    return words, torch.where(torch.rand(count, 10) < 0.1, torch.randint(7, (count, 10)), tags)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(60, 16)
        self.lstm = nn.LSTM(16, 24, batch_first=True, bidirectional=True)

    def forward(self, words):
        return self.lstm(self.embed(words))[0]


def tagging_loss(words, tags):
    return F.cross_entropy(head(encoder(words)).reshape(-1, 7), tags.reshape(-1))


encoder, head = Encoder(), nn.Linear(48, 7)
optimizer = torch.optim.Adam(
    [{"params": encoder.parameters(), "lr": 3e-3}, {"params": head.parameters(), "lr": 1e-2}]
)
for step in range(400):
    (optimizer if SOUND else encoder).zero_grad()
    loss = tagging_loss(*sentences(24))
    loss.backward()
    optimizer.step()
    if step % 50 == 0:
        print(f"step {step}: loss {loss.item():.3f}")
print(f"final test loss {tagging_loss(*sentences(1000)).item():.3f}")
