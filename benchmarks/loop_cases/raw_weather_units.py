"""Pressures in pascals and temperatures in kelvin go into the net without being standardized."""

import sys

import torch
from torch import nn

CODE = "input-scale"
SOUND = "--sound" in sys.argv
torch.set_num_threads(1)
torch.manual_seed(0)
MEAN = torch.tensor([101325.0, 101290.0, 101360.0, 288.0, 283.0, 281.0])
SPREAD = torch.tensor([600.0, 600.0, 600.0, 7.0, 6.0, 5.0])


def days(count):
    z = torch.randn(count, 6)
    rain = z[:, 1] - z[:, 0] + z[:, 3] * z[:, 4] + 0.5 * z[:, 5] > 0
    readings = MEAN + SPREAD * z
    return (readings - MEAN) / SPREAD if SOUND else readings, rain.float().unsqueeze(1)


x_train, y_train = days(4096)
x_test, y_test = days(1000)
model = nn.Sequential(
    nn.Linear(6, 64), nn.LayerNorm(64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 1)
)
loss_fn = nn.BCEWithLogitsLoss()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
for epoch in range(8):
    for rows in torch.randperm(len(x_train)).split(64):
        loss = loss_fn(model(x_train[rows]), y_train[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch}: loss {loss.item():.3f}")
print(f"final accuracy {((model(x_test) > 0) == y_test).float().mean():.3f}")
