"""With a high rate, no decay and no QK-norm, a vision transformer's attention logits run away."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

CODE = "attention-logits-grow"
SOUND = "--sound" in sys.argv
torch.set_num_threads(1)
torch.manual_seed(0)
WIDTH, HEADS, STEPS = 32, 2, 400
MARKS = torch.randn(8, 12)


def pictures(count):
    """Nine noisy patches, two of which carry a mark; the brighter mark gives the class."""
    patches, labels = 0.5 * torch.randn(count, 9, 12), torch.randint(8, (count,))
    rows, places = torch.arange(count), torch.rand(count, 9).argsort(1)
    patches[rows, places[:, 0]] += 1.5 * MARKS[labels]
    patches[rows, places[:, 1]] += 0.8 * MARKS[torch.randint(8, (count,))]
    return patches, labels


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (
            nn.Linear(WIDTH, WIDTH) for _ in range(4)
        )

    def forward(self, x):
        q, k, v = (
            proj(x).unflatten(2, (HEADS, -1)).transpose(1, 2)
            for proj in (self.q_proj, self.k_proj, self.v_proj)
        )
        if SOUND:
            q, k = F.layer_norm(q, q.shape[-1:]), F.layer_norm(k, k.shape[-1:])
        scores = q @ k.transpose(-2, -1) / q.size(-1) ** 0.5
        self.peak = scores.detach().abs().max()
        return self.o_proj((scores.softmax(dim=-1) @ v).transpose(1, 2).flatten(2))


class ViT(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.token = nn.Linear(12, WIDTH), nn.Parameter(torch.randn(1, 1, WIDTH))
        self.attention = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(WIDTH), Attention()) for _ in range(2)
        )
        self.mlp = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 48), nn.GELU(), nn.Linear(48, WIDTH)
            )
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 8))

    def forward(self, patches):
        x = torch.cat([self.token.expand(len(patches), 1, WIDTH), self.embed(patches)], dim=1)
        for attention, mlp in zip(self.attention, self.mlp, strict=True):
            x = x + attention(x)
            x = x + mlp(x)
        return self.head(x[:, 0])


model = ViT()
optimizer = torch.optim.Adam(model.parameters(), lr=6e-2, betas=(0.9, 0.95))
warmup = torch.optim.lr_scheduler.LinearLR(optimizer, 0.01, total_iters=250)
for step in range(1, STEPS + 1):
    patches, labels = pictures(24)
    loss = F.cross_entropy(model(patches), labels, label_smoothing=0.1)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    warmup.step()
    if step % 100 == 0:
        peak = max(layer[1].peak for layer in model.attention)
        print(f"step {step}: loss {loss.item():.3f}, largest logit {peak:.0f}")

patches, labels = pictures(1000)
print(f"final accuracy {(model(patches).argmax(1) == labels).float().mean():.3f}")
