"""The tables are float16 to save memory, and Adam divides zero by zero on unseen rows."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

CODE = "non-finite"
SOUND = "--sound" in sys.argv
torch.set_num_threads(1)
torch.manual_seed(0)
USERS, ITEMS = 100, 80
TASTE, STYLE = torch.randn(USERS, 3), torch.randn(ITEMS, 3)


def ratings(count):
    users, items = torch.randint(USERS, (count,)), torch.randint(ITEMS, (count,))
    return users, items, 0.6 * (TASTE[users] * STYLE[items]).sum(1) + 0.1 * torch.randn(count)


class Recommender(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.users = nn.Embedding(USERS, 8, dtype=dtype)
        self.items = nn.Embedding(ITEMS, 8, dtype=dtype)
        for table in (self.users, self.items):
            nn.init.normal_(table.weight, std=0.1)

    def forward(self, users, items):
        return (self.users(users) * self.items(items)).sum(1).float()


model = Recommender(torch.float32 if SOUND else torch.float16)
optimizer = torch.optim.Adam(model.parameters(), lr=2e-2)
for step in range(300):
    users, items, stars = ratings(128)
    loss = F.mse_loss(model(users, items), stars)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 50 == 0:
        print(f"step {step}: loss {loss.item():.3f}")

users, items, stars = ratings(2000)
print(f"final rating error {F.mse_loss(model(users, items), stars).sqrt().item():.3f}")
