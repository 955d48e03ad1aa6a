"""A run on disk: the checkpoint of an unfinished one, and the weights of a finished one.

A checkpoint holds weights, optimizer state and history under one checksum. The final weights are
kept so that the model can be asked for predictions.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from normlab.core.errors import DamagedFileError
from normlab.core.spec import ModelSpec
from normlab.core.store.files import replacing
from normlab.model.init import build_model
from normlab.model.placements.built_in import BUILT_IN
from normlab.probe.tensors import overwrite
from normlab.train.data.corpus import Corpus
from normlab.train.optimizer import Optimizer
from normlab.train.text_problems import likeliest_tokens


class UnsavableError(Exception):
    """A user's model or optimizer keeps something that a checkpoint cannot hold."""


def save_checkpoint(path: Path, model: nn.Module, optimizer: Optimizer, history: Any) -> None:
    tensors = {f"model/{name}": tensor for name, tensor in _model_state(model).items()}
    state = _outline(optimizer.state(), tensors)
    outline = {"history": history, "optimizer": state, "layout": optimizer.layout}
    for tensor in tensors.values():
        if tensor.layout != torch.strided or tensor.dtype == torch.complex128:
            raise UnsavableError(f"tensor of {tensor.dtype}, {tensor.layout}".replace("torch.", ""))
    tensors = _copies(tensors)
    tensors["outline"] = _as_tensor(json.dumps(outline).encode())
    tensors["sha256"] = _as_tensor(_checksum(path, tensors))
    _write(path, tensors)


def load_checkpoint(path: Path, model: nn.Module, optimizer: Optimizer) -> Any:
    """Restore the model and optimizer, and return the history; None if nothing was saved."""
    try:
        tensors = safetensors.torch.load(path.read_bytes())
        if tensors.pop("sha256").numpy().tobytes() != _checksum(path, tensors):
            raise DamagedFileError(f"{path} is damaged")
        outline = json.loads(tensors["outline"].numpy().tobytes())
    except FileNotFoundError:
        return None
    except (SafetensorError, KeyError, ValueError, RuntimeError) as error:
        raise DamagedFileError(f"{path} is damaged") from error
    if outline["layout"] != optimizer.layout:
        raise DamagedFileError(f"{path} was saved on another kind of device")
    for name, tensor in _model_state(model).items():
        saved = tensors.get(f"model/{name}")
        if saved is not None and saved.shape == tensor.shape:  # a cache may have grown
            overwrite(tensor.detach(), saved)
    optimizer.restore(_filled(outline["optimizer"], tensors))
    return outline["history"]


def _outline(value: Any, tensors: dict[str, Tensor]) -> Any:
    """The value as JSON, with each of its tensors moved into `tensors`."""
    if isinstance(value, Tensor):
        tensors[name := f"optimizer/{len(tensors)}"] = value
        return {"tensor": name}
    if isinstance(value, Mapping):
        return {"dict": [_outline(pair, tensors) for pair in value.items()]}
    if isinstance(value, list | tuple):
        kind = "list" if isinstance(value, list) else "tuple"
        return {kind: [_outline(item, tensors) for item in value]}
    if value is None or isinstance(value, int | float | str):
        return value
    raise UnsavableError(type(value).__name__)


def _filled(outline: Any, tensors: Mapping[str, Tensor]) -> Any:
    if not isinstance(outline, dict):
        return outline
    [(kind, content)] = outline.items()
    if kind == "tensor":
        return tensors[content].clone()
    items = [_filled(item, tensors) for item in content]
    return dict(items) if kind == "dict" else tuple(items) if kind == "tuple" else items


def _model_state(model: nn.Module) -> dict[str, Tensor]:
    """The weights and buffers by name. Unlike state_dict, it names a tied weight once."""
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def _as_tensor(content: bytes) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def _checksum(path: Path, tensors: Mapping[str, Tensor]) -> bytes:
    checksum = hashlib.sha256(path.name.encode())  # another run's checkpoint must not pass
    for name, tensor in sorted(tensors.items()):
        checksum.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        checksum.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return checksum.digest()


def save_weights(path: Path, model: nn.Module) -> None:
    _write(path, _copies(dict(model.named_parameters())))


def predict_with(
    path: Path, spec: ModelSpec, corpus: Corpus, prompt: list[int], top: int
) -> list[tuple[str, float]]:
    with torch.random.fork_rng(devices=[]):
        model = build_model(spec, BUILT_IN[spec.placement], torch.ones(corpus.record.vocab), seed=0)
    try:
        saved = safetensors.torch.load(path.read_bytes())
        for name, weight in model.named_parameters():
            weight.data.copy_(saved[name])
    except (SafetensorError, KeyError, RuntimeError) as error:
        raise DamagedFileError(f"{path} is damaged") from error
    return likeliest_tokens(model, torch.tensor(prompt[-spec.context :]), corpus, top)


def _copies(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Dense copies on the CPU, since safetensors refuses tensors that share their memory."""
    return {name: each.detach().to("cpu", copy=True).contiguous() for name, each in tensors.items()}


def _write(path: Path, tensors: dict[str, Tensor]) -> None:
    with replacing(path) as partial:
        # save_file would leave a temporary file of its own behind after a kill.
        partial.write_bytes(safetensors.torch.save(tensors))
