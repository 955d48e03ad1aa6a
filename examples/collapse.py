"""An ordinary training script, which knows nothing of normlab, and whose model collapses.

normlab watch examples/collapse.py                  # post-norm without warmup
normlab watch examples/collapse.py --warmup 200     # the same model learns
"""

import argparse
from pydoc_data.topics import topics

import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=3e-3)
parser.add_argument("--warmup", type=int, default=0)
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--pre-norm", action="store_true")
options = parser.parse_args()

WIDTH, CONTEXT = 64, 32
text = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode()))


class ByteModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.bytes, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                WIDTH, 2, 4 * WIDTH, 0.0, batch_first=True, norm_first=options.pre_norm
            )
            for _ in range(12)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, window):
        x = self.bytes(window) + self.positions.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return self.head(x)


torch.manual_seed(0)
model = ByteModel()
optimizer = torch.optim.AdamW(model.parameters(), options.lr, betas=(0.9, 0.95))
schedule = torch.optim.lr_scheduler.LambdaLR(
    optimizer, lambda step: min(1, (step + 1) / max(1, options.warmup))
)
for step in range(1, options.steps + 1):
    windows = text[torch.randint(len(text) - CONTEXT, (16, 1)) + torch.arange(CONTEXT + 1)]
    logits = model(windows[:, :-1])
    loss = nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    schedule.step()
    if step % 50 == 0:
        print(f"step {step}: loss {loss.item():.2f}")
