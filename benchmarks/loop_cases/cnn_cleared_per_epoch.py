"""zero_grad sits in the epoch loop, so each step also applies the epoch's earlier gradients."""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

CODE = "gradients-pile-up"
SOUND = "--sound" in sys.argv
torch.set_num_threads(1)
torch.manual_seed(0)
SHAPES = torch.randn(6, 1, 8, 8)


def pictures(count):
    labels = torch.randint(6, (count,))
    return SHAPES[labels] + 1.5 * torch.randn(count, 1, 8, 8), labels


loader = DataLoader(TensorDataset(*pictures(3200)), batch_size=32, shuffle=True)
net = nn.Sequential(
    nn.Conv2d(1, 8, 3, padding=1),
    nn.ReLU(),
    nn.Conv2d(8, 16, 3, stride=2, padding=1),
    nn.ReLU(),
    nn.Flatten(),
    nn.Linear(256, 6),
)
criterion = nn.CrossEntropyLoss()
optimizer = torch.optim.SGD(net.parameters(), lr=0.01, momentum=0.9)

for epoch in range(4):
    optimizer.zero_grad()
    running = 0.0
    for images, labels in loader:
        if SOUND:
            optimizer.zero_grad()
        loss = criterion(net(images), labels)
        loss.backward()
        optimizer.step()
        running += loss.item()
    print(f"epoch {epoch}: loss {running / len(loader):.3f}")

images, labels = pictures(1000)
print(f"final accuracy {(net(images).argmax(1) == labels).float().mean():.3f}")
