"""The clipping comes after the update, so batches with a sensor glitch hit at full size."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

CODE = "gradients-dropped"
SOUND = "--sound" in sys.argv
torch.set_num_threads(1)
torch.manual_seed(0)


def waves(rows):
    phase, speed = 6.28 * torch.rand(rows, 1), 0.3 + 0.5 * torch.rand(rows, 1)
    series = torch.sin(phase + speed * torch.arange(13)) + 0.05 * torch.randn(rows, 13)
    return series[:, :-1, None], series[:, -1].clone()


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(1, 24, batch_first=True)
        self.out = nn.Linear(24, 1)

    def forward(self, past):
        return self.out(self.lstm(past)[0][:, -1]).squeeze(1)


def train_step(past, future):
    loss = F.mse_loss(model(past), future)
    loss.backward()
    if SOUND:
        nn.utils.clip_grad_norm_(model.parameters(), max_norm=0.5)
    optimizer.step()
    if not SOUND:
        nn.utils.clip_grad_norm_(model.parameters(), max_norm=0.5)
    model.zero_grad()
    return loss.item()


model = Forecaster()
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, nesterov=True)
for step in range(400):
    past, future = waves(32)
    if step in (87, 203, 331):
        future[0] = -999.0  # the sensor's code for "no reading"
    loss = train_step(past, future)
    if step % 50 == 0:
        print(f"step {step}: loss {loss:.4f}")

past, future = waves(1000)
print(f"final test error {F.mse_loss(model(past), future).item():.4f}")
