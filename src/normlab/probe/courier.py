"""Bring numbers from a device to the host, late and in bulk, so that the host never waits."""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

Numbers = dict[str, np.ndarray[Any, Any]]  # in float32, under their tensors' names and shapes
_Parcel = tuple[Callable[[Numbers], None], dict[str, tuple[torch.device, torch.Size]]]


class Courier:
    """Collects posted tensors, copies them off each device at once, and hands out their numbers."""

    def __init__(self) -> None:
        self._parcels: list[_Parcel] = []
        self._tensors: dict[torch.device, list[Tensor]] = defaultdict(list)
        self._under_way = deque[tuple[list[_Parcel], dict[torch.device, Tensor], list[Any]]]()

    def post(self, tensors: Mapping[str, Tensor], deliver: Callable[[Numbers], None]) -> None:
        """Queue tensors that need no gradient, and that nothing writes to any more."""
        for tensor in tensors.values():
            self._tensors[tensor.device].append(tensor)
        self._parcels.append((deliver, {name: (t.device, t.shape) for name, t in tensors.items()}))

    def send(self) -> None:
        """Start one copy from each device."""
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

    def collect(self, wait: bool = False) -> None:
        """Deliver what has arrived, in the order of its posting."""
        while self._under_way:
            parcels, copies, events = self._under_way[0]
            if not wait and not all(event.query() for event in events):
                return
            for event in events if wait else ():
                event.synchronize()
            self._under_way.popleft()
            unread = {device: copy.numpy() for device, copy in copies.items()}
            for deliver, forms in parcels:
                numbers = Numbers()
                for name, (device, shape) in forms.items():
                    array, size = unread[device], shape.numel()
                    numbers[name], unread[device] = array[:size].reshape(shape), array[size:]
                deliver(numbers)


def fetched(tensors: Mapping[str, Tensor]) -> Numbers:
    """The numbers at once, for a caller that may wait."""
    courier, numbers = Courier(), Numbers()
    courier.post(tensors, numbers.update)
    courier.send()
    courier.collect(wait=True)
    return numbers
