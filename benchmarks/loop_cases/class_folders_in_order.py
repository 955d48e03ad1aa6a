"""One dataset per class is concatenated, and the loader goes through them without shuffling."""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, TensorDataset

CODE = "labels-sorted"
SOUND = "--sound" in sys.argv
torch.set_num_threads(1)
torch.manual_seed(0)
LOOKS = torch.randn(5, 3, 8, 8)


def folder(label, count):
    images = 0.4 * LOOKS[label] + torch.randn(count, 3, 8, 8)
    return TensorDataset(images, torch.full((count,), label))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 12, 3, padding=1), nn.BatchNorm2d(12)
        self.fc1, self.fc2 = nn.Linear(192, 32), nn.Linear(32, 5)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.norm(self.conv(x))), 2)
        return F.log_softmax(self.fc2(F.relu(self.fc1(x.flatten(1)))), dim=1)


train_loader = DataLoader(ConcatDataset([folder(c, 600) for c in range(5)]), 24, shuffle=SOUND)
test_loader = DataLoader(ConcatDataset([folder(c, 200) for c in range(5)]), 250)
model = Net()
optimizer = torch.optim.Adadelta(model.parameters(), lr=1.0)
for epoch in range(3):
    model.train()
    for data, target in train_loader:
        optimizer.zero_grad()
        loss = F.nll_loss(model(data), target)
        loss.backward()
        optimizer.step()
    model.eval()
    with torch.no_grad():
        correct = sum((model(x).argmax(1) == y).sum().item() for x, y in test_loader)
    print(f"epoch {epoch}: last loss {loss.item():.3f}, {correct} of 1000 right")
print(f"final accuracy {correct / 1000:.3f}")
