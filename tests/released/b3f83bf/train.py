import torch
from torch import nn


def build(lr):
    torch.manual_seed(0)
    blocks = [nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True) for _ in range(6)]
    model = nn.Sequential(nn.Embedding(16, 8), nn.Sequential(*blocks), nn.Linear(8, 16))
    return model, torch.optim.AdamW(model.parameters(), lr, betas=(0.9, 0.95))


def update(model, optimizer, step, rows=8):
    draw = torch.Generator().manual_seed(step)
    tokens = torch.randint(16, (rows, 8), generator=draw)
    targets = tokens * (torch.rand(rows, 8, generator=draw) < 0.4)
    nn.functional.cross_entropy(model(tokens).flatten(0, 1), targets.flatten()).backward()
    optimizer.step()
    optimizer.zero_grad()


if __name__ == "__main__":
    model, optimizer = build(0.1)
    for step in range(40):
        update(model, optimizer, step)
