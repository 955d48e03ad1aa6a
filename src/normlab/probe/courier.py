"""Brings numbers from a device to the host, late and in bulk, so that the host never waits."""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

Numbers = dict[str, np.ndarray[Any, Any]]  # in float32, under their tensors' names and shapes


class _Parcel(NamedTuple):
    deliver: Callable[[Numbers], None]
    places: dict[str, tuple[torch.device, int, torch.Size]]  # each tensor's offset in its copy


class Courier:
    def __init__(self) -> None:
        self._parcels: list[_Parcel] = []
        self._tensors: dict[torch.device, list[Tensor]] = defaultdict(list)
        self._sizes: dict[torch.device, int] = defaultdict(int)
        self._under_way: deque[tuple[list[_Parcel], dict[torch.device, Tensor], list[Any]]]
        self._under_way = deque()

    def post(self, tensors: Mapping[str, Tensor], deliver: Callable[[Numbers], None]) -> None:
        """The tensors must need no gradient, and nothing may write to them any more."""
        places = {}
        for name, tensor in tensors.items():
            device = tensor.device
            places[name] = device, self._sizes[device], tensor.shape
            self._tensors[device].append(tensor)
            self._sizes[device] += tensor.numel()
        self._parcels.append(_Parcel(deliver, places))

    def send(self) -> None:
        """Starts one copy from each device."""
        copies, events = {}, []
        for device, tensors in self._tensors.items():
            joined = torch.cat([each.reshape(-1).float() for each in tensors])
            # Only CUDA is known to us to tell when such a copy has arrived.
            copies[device] = joined.to("cpu", non_blocking=device.type == "cuda")
            if device.type == "cuda":
                events.append(torch.cuda.current_stream(device).record_event())
        self._under_way.append((self._parcels, copies, events))
        self._parcels = []
        self._tensors.clear()
        self._sizes.clear()

    def collect(self, wait: bool = False) -> None:
        """Delivers what has arrived, in the order of its posting."""
        while self._under_way:
            parcels, copies, events = self._under_way[0]
            if not wait and not all(event.query() for event in events):
                return
            for event in events if wait else ():
                event.synchronize()
            self._under_way.popleft()
            arrays = {device: copy.numpy() for device, copy in copies.items()}
            for deliver, places in parcels:
                deliver(
                    {
                        name: arrays[device][start : start + shape.numel()].reshape(shape)
                        for name, (device, start, shape) in places.items()
                    }
                )


def fetched(tensors: Mapping[str, Tensor]) -> Numbers:
    """The numbers at once, for a caller that may wait."""
    courier, numbers = Courier(), Numbers()
    courier.post(tensors, numbers.update)
    courier.send()
    courier.collect(wait=True)
    return numbers
