"""Token arrays in a safetensors file, written as a stream and read as a shared memory map."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from normlab.core.store.files import replacing

Tokens = NDArray[np.integer[Any]]

# The safetensors library needs whole arrays in memory. Its header may be padded with spaces, so
# room is left for it, and it is filled in once the lengths are known.
_HEADER_BYTES = 504
_DATA_START = 8 + _HEADER_BYTES
_DTYPES: dict[str, np.dtype[Any]] = {"U16": np.dtype("<u2"), "U32": np.dtype("<u4")}


def write_tokens(path: Path, splits: Mapping[str, Iterable[Tokens]], vocab: int) -> None:
    code = "U16" if vocab <= 2**16 else "U32"
    header = {}
    with replacing(path) as partial, partial.open("wb") as file:
        file.seek(_DATA_START)
        for name, chunks in splits.items():
            start = file.tell() - _DATA_START
            for chunk in chunks:
                file.write(chunk.astype(_DTYPES[code]).tobytes())
            end = file.tell() - _DATA_START
            length = (end - start) // _DTYPES[code].itemsize
            header[name] = {"dtype": code, "shape": [length], "data_offsets": [start, end]}
        file.seek(0)
        file.write(_HEADER_BYTES.to_bytes(8, "little"))
        file.write(json.dumps(header).encode().ljust(_HEADER_BYTES))


def map_tokens(path: Path) -> dict[str, Tokens]:
    content = np.memmap(path, dtype=np.uint8, mode="r")
    header = json.loads(content[8:_DATA_START].tobytes())
    body = np.asarray(content[_DATA_START:])
    return {
        name: body[slice(*entry["data_offsets"])].view(_DTYPES[entry["dtype"]])
        for name, entry in header.items()
    }
