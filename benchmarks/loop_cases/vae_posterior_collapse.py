"""The error is averaged but the KL term is summed, so the encoder stops reading its input."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

CODE = "signal-lost"
SOUND = "--sound" in sys.argv
torch.set_num_threads(1)
torch.manual_seed(0)
STROKES = torch.randn(4, 64)


def drawings(count):
    return torch.sigmoid(1.5 * torch.randn(count, 4) @ STROKES)


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 32), nn.ReLU(), nn.Linear(32, 12)
        )
        self.decoder = nn.Sequential(nn.Linear(6, 48), nn.ReLU(), nn.Linear(48, 64))

    def forward(self, x):
        mean, log_var = self.encoder(x).chunk(2, dim=1)
        z = mean + torch.randn_like(mean) * (0.5 * log_var).exp()
        return self.decoder(z), mean, log_var


def elbo_loss(logits, x, mean, log_var):
    error = F.binary_cross_entropy_with_logits(logits, x, reduction="sum" if SOUND else "mean")
    divergence = -0.5 * torch.sum(1 + log_var - mean.square() - log_var.exp())
    return error + divergence


vae = VAE()
optimizer = torch.optim.Adam(vae.parameters(), lr=3e-3)
for step in range(600):
    x = drawings(64)
    logits, mean, log_var = vae(x)
    loss = elbo_loss(logits, x, mean, log_var)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 100 == 0:
        print(f"step {step}: loss {loss.item():.3f}, spread of codes {mean.std(0).mean():.4f}")

x = drawings(1000)
print(f"final reconstruction error {F.mse_loss(vae(x)[0].sigmoid(), x).item():.4f}")
