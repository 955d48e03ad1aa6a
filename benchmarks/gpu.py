"""The watcher on a GPU: does it change the weights, miss a collapse, make the host wait, or cost?

    python benchmarks/gpu.py                 # under ten minutes
    python benchmarks/gpu.py --device cpu    # a small rehearsal, without the CUDA graph

Each way to train runs twice, unwatched and watched. torch itself reports every call that waits.
"""

import argparse
import contextlib
import os
import statistics
import time
import warnings

os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # for repeatable products

import torch
from torch import nn
from torch.nn import functional

import normlab

SMALL = {"vocab": 64, "width": 64, "heads": 2, "depth": 8, "context": 16, "is_pre": False}
GPT_2 = {"vocab": 50_304, "width": 768, "heads": 12, "depth": 12, "context": 1024, "is_pre": True}
WAYS = {
    "float32": {},
    "bfloat16": {"dtype": torch.bfloat16},
    "float16 with a scaler": {"dtype": torch.float16},
    "a fused optimizer": {"dtype": torch.float16, "fused": True},
    "torch.compile": {"compiles": True},
    "a CUDA graph": {"captures": True},
}
EAGER_STEPS = 24  # before a CUDA graph takes over


class Model(nn.Module):
    def __init__(self, vocab, width, heads, depth, context, is_pre):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocab, width), nn.Embedding(context, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, heads, 4 * width, 0.0, batch_first=True, norm_first=is_pre
            )
            for _ in range(depth)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocab, bias=False))
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(context))

    def forward(self, tokens):
        x = self.tokens(tokens) + self.positions.weight
        for block in self.blocks:
            x = block(x, self.mask, is_causal=True)
        return self.head(x)


def trainer(device, shape, lr, dtype=None, fused=False, compiles=False, captures=False):
    """A model, and a function that takes one step. Most labels are 0, and the rest are copies."""
    torch.manual_seed(0), torch.compiler.reset()
    model = Model(**shape).to(device)
    optimizer = torch.optim.AdamW(
        model.parameters(), lr, (0.9, 0.95), fused=fused, capturable=captures
    )
    scaler = torch.amp.GradScaler(device, enabled=dtype is torch.float16)
    called = torch.compile(model) if compiles else model
    tokens = torch.zeros(8, shape["context"], dtype=torch.long, device=device)
    labels, graph, steps = tokens.clone(), None, 0

    def update():
        with torch.autocast(device, dtype, enabled=dtype is not None):
            loss = functional.cross_entropy(called(tokens).flatten(0, 1), labels.flatten())
        scaler.scale(loss).backward()
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad()

    def step():
        nonlocal graph, steps
        labels.copy_(tokens.random_(shape["vocab"]) * (torch.rand_like(tokens.float()) < 0.4))
        if captures and steps == EAGER_STEPS:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                update()
        steps += 1
        graph.replay() if graph else update()

    return model, step


@contextlib.contextmanager
def counting_waits(device):
    """Gives a list that holds, afterwards, a warning for each call that waited."""
    with warnings.catch_warnings(record=True) as caught, contextlib.ExitStack() as undo:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", ".*called a synchronizing")
        if device == "cuda":
            undo.enter_context(torch.cuda.stream(torch.cuda.Stream()))  # as a capture needs
            torch.cuda.set_sync_debug_mode("warn")
            undo.callback(torch.cuda.set_sync_debug_mode, "default")
        yield caught


def try_way(device, options):
    weights, waits = [], []
    for watcher in (contextlib.nullcontext(), normlab.watch(out=False, progress=False)):
        model, step = trainer(device, SMALL, 3e-2, **options)
        synchronize(device)
        with watcher, counting_waits(device) as caught:
            for _ in range(48):
                step()
        synchronize(device)
        weights.append(nn.utils.parameters_to_vector(model.parameters()))
        waits.append(len(caught))
    result = watcher.result()
    first = min((finding["step"] for finding in result.findings), default=None)
    return torch.equal(*weights), waits[1] - waits[0], result.status, first, result.notes


def try_rescue(device, options):
    """Its rescues, the last status, and by how many bytes they raise the device's peak."""
    peaks = []
    for rescue in (False, True):
        _, step = trainer(device, SMALL, 3e-2, **options)
        if device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        with normlab.watch(out=False, progress=False, rescue=rescue) as watcher:
            for _ in range(160 if rescue else 8):
                step()
        peaks.append(torch.cuda.max_memory_allocated() if device == "cuda" else 0)
    rescues = [(each["step"], each["cause"]) for each in watcher.result().rescues]
    return rescues, watcher.status, peaks[1] - peaks[0]


def synchronize(device):
    getattr(torch, device).synchronize()


def overhead(device, shape, steps):
    """Whole runs in turn, with the start and the end of the watching."""
    _, step = trainer(device, shape, 1e-4, torch.bfloat16 if device == "cuda" else None, True)
    seconds = {False: [], True: []}
    for is_watched in (False, False, True, False, True):
        synchronize(device)
        began = time.perf_counter()
        with normlab.watch(out=False, progress=False) if is_watched else contextlib.nullcontext():
            for _ in range(steps):
                step()
        synchronize(device)
        seconds[is_watched].append(time.perf_counter() - began)
    plain, watched = statistics.fmean(seconds[False][1:]), statistics.fmean(seconds[True])
    print(f"A step takes {1e3 * plain / steps:.1f} ms. Watching its first {steps}, which have most")
    print(f"of a long run's readings, adds {watched / plain - 1:.2%}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    device = parser.parse_args().device
    if device == "cuda" and not torch.cuda.is_available():
        raise SystemExit("torch finds no GPU. --device cpu rehearses without one.")
    torch.use_deterministic_algorithms(True)
    print("| Way | Bit for bit | More waits | Status | Told at step | Notes |")
    for name, options in WAYS.items():
        if device == "cuda" or "captures" not in options:
            print(f"| {name} |", " | ".join(map(str, try_way(device, options))), "|", flush=True)
    print("| Way | Rescues | Status | More device memory |")
    for name, options in WAYS.items():
        if "captures" not in options:
            print(f"| {name} |", " | ".join(map(str, try_rescue(device, options))), "|", flush=True)
    torch.use_deterministic_algorithms(False), torch.compiler.reset()
    overhead(device, *((GPT_2, 400) if device == "cuda" else (SMALL, 20)))


if __name__ == "__main__":
    main()
