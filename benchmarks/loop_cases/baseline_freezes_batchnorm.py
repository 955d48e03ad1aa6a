"""A baseline score leaves the net in eval mode, so batch norm and dropout never come on."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

CODE = "eval-mode"
SOUND = "--sound" in sys.argv
torch.set_num_threads(1)
torch.manual_seed(0)
BEATS = torch.randn(5, 2, 6)


def recordings(count):
    """Noise, with the beat of the class at a random place."""
    labels, signal = torch.randint(5, (count,)), 0.7 * torch.randn(count, 2, 24)
    places = torch.randint(19, (count, 1, 1)) + torch.arange(6).expand(count, 2, 6)
    return signal.scatter_add(2, places, BEATS[labels]), labels


def block(inputs):
    return nn.Sequential(nn.Conv1d(inputs, 16, 3, padding=1), nn.BatchNorm1d(16), nn.ReLU())


@torch.no_grad()
def accuracy(net, signal, labels):
    net.eval()
    return (net(signal).argmax(1) == labels).float().mean().item()


net = nn.Sequential(
    block(2),
    *(block(16) for _ in range(4)),
    nn.AdaptiveAvgPool1d(1),
    nn.Flatten(),
    nn.Dropout(0.1),
    nn.Linear(16, 5),
)
optimizer = torch.optim.SGD(net.parameters(), lr=0.03, momentum=0.9, weight_decay=1e-4)
held_out = recordings(1000)
print(f"accuracy before training {accuracy(net, *held_out):.3f}")
if SOUND:
    net.train()

for step in range(300):
    signal, labels = recordings(32)
    loss = F.cross_entropy(net(signal), labels)
    optimizer.zero_grad(set_to_none=True)
    loss.backward()
    optimizer.step()
    if step % 50 == 0:
        print(f"step {step}: loss {loss.item():.3f}")
print(f"final accuracy {accuracy(net, *held_out):.3f}")
