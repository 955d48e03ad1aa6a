"""Trains under torchrun, and writes a digest of this rank's weights."""

import hashlib
import json
import sys
from pathlib import Path

import torch
from torch import distributed, nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from watched import BAD_RATE, Model, leave_process_group, train

import normlab


def run(kind, steps, how):
    torch.manual_seed(0)
    model = Model()
    if kind == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    elif kind == "fully_shard":
        mesh = init_device_mesh("cpu", (2,))
        for module in [*model.blocks, model]:
            fsdp.fully_shard(module, mesh=mesh)
    else:
        policy = fsdp.wrap.ModuleWrapPolicy([nn.TransformerEncoderLayer])
        model = fsdp.FullyShardedDataParallel(
            model, auto_wrap_policy=policy, device_id=torch.device("cpu")
        )
    torch.manual_seed(distributed.get_rank())
    optimizer = torch.optim.AdamW(model.parameters(), BAD_RATE, betas=(0.9, 0.95))
    schedule = normlab.AutoWarmup(optimizer, model) if "auto" in sys.argv else None
    train(model, [optimizer], steps, passes=2)
    if schedule:
        chosen = [schedule.fallback, schedule.get_last_lr(), schedule.paste]
        Path(f"warmup-{kind}-{distributed.get_rank()}").write_text(json.dumps(chosen))
    shards = (w.to_local() if hasattr(w, "to_local") else w for w in model.parameters())
    digest = hashlib.sha256(b"".join(shard.detach().numpy().tobytes() for shard in shards))
    Path(f"rank-{distributed.get_rank()}-{kind}-{how}").write_text(digest.hexdigest())


distributed.init_process_group("gloo")
for kind in sys.argv[1].split(","):
    run(kind, int(sys.argv[2]), "alone")
    if "twice" in sys.argv:
        with normlab.watch(out=kind):
            run(kind, int(sys.argv[2]), "watched")
leave_process_group()
