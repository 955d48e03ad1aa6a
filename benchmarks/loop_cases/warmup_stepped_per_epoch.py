"""A warmup counted in batches is stepped once an epoch, so the rate never gets off the floor."""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR, SequentialLR

CODE = "rate-stuck"
SOUND = "--sound" in sys.argv
torch.set_num_threads(1)
torch.manual_seed(0)
EPOCHS, BATCHES, WARMUP = 4, 150, 200
BASIS = torch.randn(6, 40) / 6**0.5


def spectra(rows):
    return torch.tanh(torch.randn(rows, 6) @ BASIS)


autoencoder = nn.Sequential(
    nn.Linear(40, 48), nn.SiLU(), nn.Linear(48, 8), nn.Linear(8, 48), nn.SiLU(), nn.Linear(48, 40)
)
optimizer = torch.optim.AdamW(autoencoder.parameters(), lr=2e-3)
scheduler = SequentialLR(
    optimizer,
    milestones=[WARMUP],
    schedulers=[
        LinearLR(optimizer, start_factor=1e-4, total_iters=WARMUP),
        CosineAnnealingLR(optimizer, T_max=EPOCHS * BATCHES - WARMUP),
    ],
)

for epoch in range(EPOCHS):
    for _ in range(BATCHES):
        clean = spectra(32)
        loss = F.l1_loss(autoencoder(clean + 0.1 * torch.randn_like(clean)), clean)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if SOUND:
            scheduler.step()
    if not SOUND:
        scheduler.step()
    print(f"epoch {epoch}: loss {loss.item():.3f}")

clean = spectra(1000)
print(f"final reconstruction error {F.l1_loss(autoencoder(clean), clean).item():.3f}")
