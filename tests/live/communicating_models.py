"""Two ranks train models whose forward pass communicates: alone, watched, and with a replay."""

import contextlib

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.nn import functional as across
from torch.distributed.tensor import Shard, parallel
from watched import are_identical, watch


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Net(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.blocks, self.calls = kind, nn.ModuleList([Block(), Block()]), 0

    def forward(self, x):
        self.calls += 1
        for block in self.blocks:
            x = across.all_reduce(block(x)) if self.kind == "all_reduce" else block(x)
        x = x.mean(1)
        return x @ torch.cat(across.all_gather(x)).T if self.kind == "contrastive" else x


def trained(kind, watcher):
    torch.manual_seed(0)
    model, losses = Net(kind), []
    if kind == "tensor and sequence parallel":
        plan = {
            "norm": parallel.SequenceParallel(),
            "up": parallel.ColwiseParallel(input_layouts=Shard(1)),
            "down": parallel.RowwiseParallel(output_layouts=Shard(1)),
        }
        for block in model.blocks:
            parallel.parallelize_module(block, init_device_mesh("cpu", (2,)), plan)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, foreach=False)
    scaler = ShardedGradScaler("cpu", init_scale=2.0**126, enabled=kind == "sharded scaler")
    torch.manual_seed(distributed.get_rank())
    with watcher:
        for _ in range(10):
            loss = nn.functional.cross_entropy(model(torch.randn(8, 4, 8)), torch.arange(8))
            scaler.scale(8 * loss).backward()
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
            losses.append(8 * loss.item())
    assert model.calls == 10
    return model, losses


def communicating():
    for kind in ("all_reduce", "contrastive", "tensor and sequence parallel", "sharded scaler"):
        alone, losses = trained(kind, contextlib.nullcontext())
        for replay in (False, True):
            watched, watched_losses = trained(kind, watcher := watch(replay=replay))
            assert losses == watched_losses and are_identical(alone, watched), kind
            if distributed.get_rank() == 0:
                result = watcher.result()
                assert result.findings == [] and result.signal > 0.1, (kind, result)
                assert min(losses) * 0.99 < result.readings[-1]["loss"] < max(losses) * 1.01, kind
