"""Makes inputs for a model that came without any. The first that it accepts are used."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from normlab.inspection.example_inputs.maker import Maker
from normlab.inspection.example_inputs.signatures import for_any
from normlab.inspection.example_inputs.transformers import for_transformers


def example_inputs(model: nn.Module) -> Iterator[Any]:
    first = next(model.parameters(), torch.zeros(()))
    dtype = first.dtype if first.is_floating_point() else torch.float32
    maker = Maker(torch.device("cpu") if first.is_meta else first.device, dtype)
    is_transformers = hasattr(model, "config") and hasattr(model, "main_input_name")
    return for_transformers(model, maker) if is_transformers else for_any(model, maker)
