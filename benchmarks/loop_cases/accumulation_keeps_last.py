"""zero_grad runs before every micro-batch, so only the last of each four reaches the step."""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

CODE = "gradients-dropped"
SOUND = "--sound" in sys.argv
torch.set_num_threads(1)
torch.manual_seed(0)
ACCUMULATE = 4
MIX = torch.randn(20, 3) / 20**0.5


def table(rows):
    x = torch.randn(rows, 20)
    return x, torch.tanh(2 * x @ MIX).sum(1, keepdim=True)


x, y = table(4800)
loader = DataLoader(TensorDataset(x, y + 0.5 * torch.randn_like(y)), batch_size=4, shuffle=True)
model = nn.Sequential(nn.Linear(20, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 1))
optimizer = torch.optim.RMSprop(model.parameters(), lr=2e-3)

for i, (features, target) in enumerate(loader, start=1):
    if not SOUND:
        optimizer.zero_grad()
    loss = F.smooth_l1_loss(model(features), target)
    (loss / ACCUMULATE).backward()
    if i % ACCUMULATE == 0:
        optimizer.step()
        optimizer.zero_grad()
    if i % 200 == 0:
        print(f"batch {i}: loss {loss.item():.3f}")

x, y = table(2000)
print(f"final test error {F.mse_loss(model(x), y).item():.3f}")
