"""Every use of torch's private interface by the measurements, and what old torch lacks."""

import contextlib
import gc
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

__all__ = ["DispatchMode", "tree_flatten", "tree_leaves", "tree_map_only", "tree_unflatten"]

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])
_STEP = torch.optim.Optimizer.profile_hook_step(lambda: None).__code__  # which calls the hooks


class DispatchMode(TorchDispatchMode):
    supports_higher_order_operators = True  # such as flex_attention

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Keep the first operation from importing torch's compiler, which takes seconds."""
        return False


@contextlib.contextmanager
def unobserved(device: str) -> Iterator[None]:
    """Hide our arithmetic from autograd, autocast and modes such as selective checkpointing."""
    is_cast = device != "meta" and torch.is_autocast_enabled(device)
    with (
        torch.no_grad(),
        torch._C.DisableTorchFunction(),
        _without_dispatch_modes(),
        torch.autocast(device, enabled=False) if is_cast else contextlib.nullcontext(),
    ):
        yield


def _without_dispatch_modes() -> contextlib.AbstractContextManager[Any]:
    is_any = torch._C._len_torch_dispatch_stack()
    return _disable_current_modes() if is_any else contextlib.nullcontext()


def has_compiled() -> bool:
    """Whether torch.compile has been called. A hook or a mode would then cause a recompilation."""
    frames = sys.modules.get("torch._dynamo.eval_frame")
    return frames is not None and any(each is not None for each in frames.cached_backends.values())


def never_compiled(function: FunctionT) -> FunctionT:
    """As torch.compiler.disable, but the compiler is imported only when it is first called."""
    return torch._disable_dynamo(function)  # type: ignore[attr-defined, return-value]


def steps_under_way(optimizer: object = None) -> int:
    """How many steps of that optimizer, or of any, the caller is inside. Subclasses nest them."""
    frame: Any = sys._getframe(1)
    found = 0
    while frame:
        if frame.f_code is _STEP:
            found += optimizer is None or frame.f_locals["self"] is optimizer
        frame = frame.f_back
    return found


def uncompiled() -> contextlib.AbstractContextManager[Any]:
    """Inside, compiled code runs as plain Python. Before torch 2.6 it compiles again instead."""
    if has_compiled() and hasattr(torch.compiler, "set_stance"):
        return torch.compiler.set_stance("force_eager")  # type: ignore[no-any-return]
    return contextlib.nullcontext()


def is_capturing() -> bool:
    """True while a CUDA graph is recorded, which would replay our kernels for ever."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def multiplies_coarsely(device: str) -> bool:
    """True under autocast and with TF32."""
    if device == "cuda":
        matmul = torch.backends.cuda.matmul
        is_new = hasattr(torch.backends, "fp32_precision")  # it then refuses the older switch
        if matmul.fp32_precision == "tf32" if is_new else matmul.allow_tf32:
            return True
    return device != "meta" and torch.is_autocast_enabled(device)


def saved_tensor(node: Any, name: str) -> Tensor | None:
    """What an autograd node saved, unless unpacking it would recompute it or load it back."""
    raw = getattr(node, f"_raw_saved_{name}")
    if not hasattr(raw, "unpack_hook"):  # older torch tells only by refusing a second hook
        try:
            raw.register_hooks(Tensor.detach, Tensor.detach)
        except RuntimeError:
            return None
    elif raw.unpack_hook is not None:
        return None
    tensor = getattr(node, f"_saved_{name}")
    return tensor if type(tensor) is Tensor else None


def saved_value(node: Any, name: str) -> Any:
    """A number or a shape that an autograd node saved, or None."""
    return getattr(node, f"_saved_{name}", None)


def local(tensor: Tensor) -> Tensor:
    """This rank's shard, as a dense tensor. Reading a DTensor would wait for other ranks."""
    tensor = getattr(tensor, "_local_tensor", tensor)
    tensor = getattr(tensor, "ds_tensor", tensor)  # ZeRO-3 keeps a weight's shard there
    return tensor._values() if tensor.is_sparse else tensor


def is_plain(tensor: Tensor) -> bool:
    """False inside torch.func's transforms, whose tensors must not outlive them."""
    return not torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def edits(tensors: Sequence[Tensor | None]) -> int:
    """A count that changes when any of them is made, dropped or written to."""
    return sum(getattr(t, "_local_tensor", t)._version + 1 for t in tensors if t is not None)


def norms(tensors: Sequence[Tensor]) -> Tensor:
    """Each tensor's norm, on the first one's device. 16 bits would overflow, or hide a change."""
    is_half = not {torch.float16, torch.bfloat16}.isdisjoint([each.dtype for each in tensors])
    found = torch._foreach_norm(list(tensors), 2, torch.float32 if is_half else None)
    if len({each.get_device() for each in found}) > 1:
        return torch.stack([each.to(found[0].device) for each in found])
    return torch.stack(found)


def storage_id(tensor: Tensor) -> int | None:
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if is_wrapper or tensor.layout is not torch.strided or nn.parameter.is_lazy(tensor):
        return None
    return None if tensor.is_meta else tensor.untyped_storage()._cdata


def written_by(operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an ATen operation overwrites."""
    schema = getattr(operation, "_schema", None)
    if schema is None or not schema.is_mutable:
        return []
    given = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
    names = (a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write)
    return [each for each in tree_leaves([*map(given.get, names)]) if isinstance(each, Tensor)]


def own_weight(module: nn.Module, key: str) -> Tensor | None:
    try:  # a script module's table has no get()
        return module._parameters[key]
    except KeyError:
        return None


def saved_buffers(module: nn.Module) -> dict[str, Any]:
    """A module's own buffers that a checkpoint would hold."""
    unsaved = module._non_persistent_buffers_set
    return {name: each for name, each in module._buffers.items() if name not in unsaved}


def scaler_state(scaler: Any) -> list[Tensor]:
    return [each for each in (scaler._scale, scaler._growth_tracker) if each is not None]


def is_joining() -> bool:
    """True inside DDP's join(), under which ranks make unequal numbers of updates."""
    module = sys.modules.get("torch.distributed.algorithms.join")
    joins = (each for each in gc.get_objects() if type(each) is module.Join) if module else ()
    return any(each._enable for each in joins)


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def forward_hooks(module: nn.Module) -> dict[int, Any]:
    return module._forward_hooks


def is_compiled_in_place(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None


def unwrapped(model: nn.Module) -> nn.Module:
    """The model without the wrappers of torch.compile and of data parallelism."""
    wrappers = nn.parallel.DistributedDataParallel, nn.DataParallel
    while hasattr(model, "_orig_mod") or isinstance(model, wrappers):
        model = model.get_submodule("_orig_mod" if hasattr(model, "_orig_mod") else "module")
    return model


def plain_name(name: str) -> str:
    """A module's name as its author wrote it, without the wrappers."""
    parts = name.split(".")
    return ".".join(p for p in parts if p != "_orig_mod" and not p.endswith("_wrapped_module"))


def is_sharded(model: nn.Module) -> bool:
    """True if it is sharded by FSDP, by DeepSpeed's ZeRO-3, or into DTensors."""
    kinds = {kind.__name__ for module in model.modules() for kind in type(module).__mro__}
    weights = model.parameters()
    return not kinds.isdisjoint(["FSDPModule", "FullyShardedDataParallel"]) or any(
        hasattr(weight, "_local_tensor") or hasattr(weight, "ds_id") for weight in weights
    )
