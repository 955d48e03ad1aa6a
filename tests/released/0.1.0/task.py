import torch
from torch import nn

from normlab import Task

x = torch.arange(-32.0, 32.0).reshape(16, 4) / 32
task = Task(
    model=lambda: nn.Linear(4, 1),
    batches=[(x, 3 * x.sum(1, keepdim=True))],
    loss=lambda model, batch: 1 + (model(batch[0]) - batch[1]).square().mean(),
)
