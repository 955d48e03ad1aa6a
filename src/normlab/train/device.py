"""Which devices there are, and what makes a run the same from one process to the next."""

import random

import numpy as np
import torch

from normlab.core.errors import InputError
from normlab.core.records import Value
from normlab.model.init import random_seed


def devices_for(name: str) -> list[str]:
    """The torch devices that `name` stands for. `auto` is CUDA, or else MPS, or else the CPU."""
    kind, _, index = name.partition(":")
    if kind == "cpu":
        return ["cpu"]
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0  # a driver may be too old
    found = {
        "cuda": [f"cuda:{number}" for number in range(gpus)],
        "mps": ["mps"] if torch.backends.mps.is_available() else [],
    }
    if kind == "auto":
        return found["cuda"] or found["mps"] or ["cpu"]
    chosen = found[kind][int(index) : int(index) + 1] if index else found[kind]
    if not chosen:
        raise InputError(f"--device {name}: torch finds no such device here. Use --device cpu.")
    return chosen


def free_memory(device: str) -> int | None:
    """Bytes that an accelerator has free; None for the CPU."""
    if device.startswith("cuda"):
        return torch.cuda.mem_get_info(device)[0]
    return torch.mps.recommended_max_memory() if device == "mps" else None


def prepare_device(name: str, slot: int = 0) -> str:
    """The device of the worker with this number. Call it before any other work in the process."""
    torch.set_num_threads(1)  # the thread count changes the order of sums, and so the bits
    torch.set_flush_denormal(True)  # a collapsed run's tiny gradients would slow a CPU badly
    devices = devices_for(name)
    device = devices[slot % len(devices)]
    if device.startswith("cuda"):
        torch.cuda.set_device(device)
    return device


def describe_device(device: str) -> dict[str, Value]:
    if device.startswith("cuda"):
        return {"device": "cuda", "gpu": torch.cuda.get_device_name(device)}
    return {
        "device": device,
        "threads": torch.get_num_threads(),
        "flush_denormal": (torch.tensor(1e-30) * 1e-10).item() == 0,
    }


def seed_streams(seed: int, purpose: str) -> None:
    """Seed every global stream that a user's code might draw from."""
    derived = random_seed(seed, purpose)
    random.seed(derived)
    np.random.seed(derived % 2**32)
    torch.default_generator.manual_seed(derived)  # torch.manual_seed is far slower
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(derived)
    elif torch.backends.mps.is_available():
        torch.mps.manual_seed(derived)
