"""A small model and loop for the watcher's tests. At `BAD_RATE` it collapses within ten steps."""

import contextlib
import re
import time

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import normlab
from normlab.probe.aside import SidePass

VOCAB, WIDTH = 32, 16
GOOD_RATE, BAD_RATE = 2e-3, 5e-2


def global_hooks():
    """Their keys. Compare as sets, since a collection may remove an older one at any time."""
    return set(nn.modules.module._global_forward_pre_hooks)


class Model(nn.Module):
    def __init__(self, depth=6, dropout=0.1, reentrant=None, pre=False):
        super().__init__()
        self.embedding, self.reentrant = nn.Embedding(VOCAB, WIDTH), reentrant
        self.norm = nn.BatchNorm1d(WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, dropout, batch_first=True, norm_first=pre)
            for _ in range(depth)
        )
        self.head = nn.Linear(WIDTH, VOCAB, bias=False)

    def forward(self, tokens):
        x = self.norm(self.embedding(tokens).mT).mT
        for block in self.blocks:
            is_plain = self.reentrant is None
            x = block(x) if is_plain else checkpoint(block, x, use_reentrant=self.reentrant)
        return self.head(x)


def batch(rows=8):
    """Most answers are 0, which a model can learn without its input. The rest copy the input."""
    tokens = torch.randint(VOCAB, (rows, 8))
    return tokens, tokens * (torch.rand(rows, 8) < 0.4)


def loss_of(logits, targets):
    return nn.functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def train(model, optimizers, steps, rows=8, passes=1, dtype=None, after_step=lambda step: None):
    scaler = torch.amp.GradScaler("cpu", enabled=dtype == torch.float16)
    losses = []
    for step in range(1, steps + 1):
        for _ in range(passes):
            tokens, targets = batch(rows)
            with torch.autocast("cpu", dtype) if dtype else contextlib.nullcontext():
                loss = loss_of(model(tokens), targets) / passes
            scaler.scale(loss).backward()
            losses.append(loss.item())
        for optimizer in optimizers:
            scaler.step(optimizer)
            optimizer.zero_grad()
        scaler.update()
        after_step(step)
    return losses


def fresh(lr=BAD_RATE, **options):
    torch.manual_seed(0)
    model = Model(**options)
    return model, [torch.optim.AdamW(model.parameters(), lr, betas=(0.9, 0.95), foreach=True)]


def are_identical(first, second):
    pairs = zip(first.state_dict().values(), second.state_dict().values(), strict=True)
    return all(torch.equal(a, b) for a, b in pairs)


def watch(*arguments, **options):
    return normlab.watch(*arguments, out=False, **options)


def only(watcher, code):
    """The text of its one finding."""
    assert codes(watcher) == [code]
    [finding] = watcher.result().findings
    return f"{finding['message']} {finding['remedy']}"


def unmeasured(watcher):
    """The measures that its notes name as missing. It has no other note."""
    return [re.match(r"The (.+?) is not measured: ", note)[1] for note in watcher.result().notes]


def codes(watcher):
    return [finding["code"] for finding in watcher.result().findings]


def snapshot_of(model, blocks, *inputs):
    return SidePass(model, blocks).snapshot([lambda: model(*inputs)], 0, with_gradients=False)


def leave_process_group():
    """Gloo's threads take the GIL to free a tensor, and abort the process if Python is exiting."""
    torch.distributed.barrier()
    time.sleep(0.5)
    torch.distributed.destroy_process_group()
