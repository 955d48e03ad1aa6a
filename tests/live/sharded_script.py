"""Trains under torchrun, and writes a digest of this rank's weights.

Give it a kind of model and a number of steps. Without them it does all its jobs, each in a folder.
"""

import contextlib
import datetime
import hashlib
import json
import math
import sys
from pathlib import Path

import torch
from torch import distributed, nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.optim.optimizer import _global_optimizer_pre_hooks, register_optimizer_step_pre_hook
from watched import BAD_RATE, Model, leave_process_group, train

import normlab

KINDS = ["ddp", "fully_shard", "FullyShardedDataParallel"]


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
    schedule = normlab.AutoWarmup(optimizer, model) if how == "warmed" else None
    rates = []
    optimizer.register_step_pre_hook(lambda own, *_: rates.append(own.param_groups[0]["lr"]))

    def spoil_one_rank(_optimizer, *_):
        if len(rates) == 60 and how == "rescued" and distributed.get_rank() == 1:
            gradient = next(w.grad for w in model.parameters() if w.grad is not None)
            (gradient.to_local() if hasattr(gradient, "to_local") else gradient).fill_(math.nan)

    with register_optimizer_step_pre_hook(spoil_one_rank) as hook:
        _global_optimizer_pre_hooks.move_to_end(hook.id, last=False)
        train(model, [optimizer], steps, passes=2)
    Path(f"rates-{distributed.get_rank()}-{kind}-{how}").write_text(json.dumps(rates))
    if schedule:
        chosen = [schedule.fallback, schedule.get_last_lr(), schedule.paste]
        Path(f"warmup-{kind}-{distributed.get_rank()}").write_text(json.dumps(chosen))
    shards = (w.to_local() if hasattr(w, "to_local") else w for w in model.parameters())
    digest = hashlib.sha256(b"".join(shard.detach().numpy().tobytes() for shard in shards))
    Path(f"rank-{distributed.get_rank()}-{kind}-{how}").write_text(digest.hexdigest())


def twice():
    for kind in KINDS:
        run(kind, 34, "alone")
        with normlab.watch(out=kind):
            run(kind, 34, "watched")


def warmed():
    for kind in KINDS[:2]:
        run(kind, 30, "warmed")


def rescued():
    for kind in KINDS:
        with normlab.watch(out=kind, rescue=True):
            run(kind, 130, "rescued")
    normlab.live.pilot._SECONDS_TO_MEET = 0.1  # a watcher on rank 0 alone must not wait for others
    is_first = distributed.get_rank() == 0
    with normlab.watch(out=False, rescue=True) if is_first else contextlib.nullcontext():
        run("ddp", 3, "alone")
    normlab.live.pilot._SECONDS_TO_MEET, normlab.live.ranks._MEETINGS = 60, iter(["join"])
    uneven = nn.parallel.DistributedDataParallel(Model(depth=1))
    with normlab.watch(out=False, rescue=True), uneven.join():
        train(uneven, [torch.optim.AdamW(uneven.parameters())], 3 + 2 * distributed.get_rank())


distributed.init_process_group("gloo", timeout=datetime.timedelta(minutes=2))
if sys.argv[1:]:
    run(sys.argv[1], int(sys.argv[2]), "alone")
else:
    from communicating_models import communicating

    for job in (twice, warmed, communicating, rescued):
        Path(job.__name__).mkdir(exist_ok=True)
        said = Path(job.__name__, "said").open("a")  # noqa: SIM115
        with said, contextlib.redirect_stderr(said), contextlib.chdir(job.__name__):
            job()
leave_process_group()
