"""A result's float32 arrays, by name. They may be larger than memory.

While a job runs, each chunk gives a *block* of each array's rows (`Chunked`). The blocks are then written into one
safetensors file, from which only the rows that are used are read (`Saved`).
"""

import json
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
from safetensors import SafetensorError, safe_open

from interp.errors import InputError, first_line

Arrays = Mapping[str, np.ndarray]


def packed(arrays: Arrays) -> pd.DataFrame:
    """Give a chunk's block of each array as a table that can be stored and joined with the other chunks'."""
    rows = [
        (name, json.dumps(array.shape), array.astype("<f4", copy=False).tobytes()) for name, array in arrays.items()
    ]
    return pd.DataFrame(rows, columns=["name", "shape", "values"])


class Chunked(Arrays):
    """Arrays whose rows lie in `packed` tables, which `tables` gives one at a time."""

    def __init__(self, tables: Callable[[], Iterable[pd.DataFrame]]) -> None:
        self._tables = tables

    def blocks(self) -> Iterator[tuple[str, np.ndarray]]:
        for table in self._tables():
            for name, shape, values in table.itertuples(index=False):
                yield name, np.frombuffer(values, "<f4").reshape(json.loads(shape))

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {}
        for name, block in self.blocks():
            rows_before = shapes[name][0] if name in shapes else 0
            shapes[name] = (rows_before + len(block), *block.shape[1:])
        return shapes

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self.shapes:
            raise KeyError(name)
        return np.concatenate([block for block_name, block in self.blocks() if block_name == name])

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)


class Saved(Arrays):
    """Each array is mapped into memory, so that only the rows that are used are read. Writing to it changes no file."""

    def __init__(self, path: Path) -> None:
        try:
            # The file has 8 bytes for the length of a JSON header, then the header, and then the numbers.
            with safe_open(path, "numpy") as opened, path.open("rb") as file:
                self._start = 8 + int.from_bytes(file.read(8), "little")
                header = json.loads(file.read(self._start - 8))
                self._header = {name: header[name] for name in opened.offset_keys()}
            # Held open, so that the arrays outlive a move or the removal of their folder.
            self._file = path.open("rb")
            weakref.finalize(self, self._file.close)
        except (OSError, SafetensorError) as error:
            raise InputError(f"{path} is missing or damaged: {first_line(error)}") from None

    def __getitem__(self, name: str) -> np.ndarray:
        offset, shape = self._start + self._header[name]["data_offsets"][0], self._header[name]["shape"]
        return np.asarray(np.memmap(self._file, "<f4", mode="c", offset=offset, shape=math.prod(shape))).reshape(shape)

    def __iter__(self) -> Iterator[str]:
        return iter(self._header)

    def __len__(self) -> int:
        return len(self._header)


def _blocks(arrays: Arrays) -> Iterable[tuple[str, np.ndarray]]:
    return arrays.blocks() if isinstance(arrays, Chunked) else arrays.items()


def in_memory(arrays: Arrays) -> dict[str, np.ndarray]:
    """Copy all the arrays into memory, reading each block once."""
    blocks: dict[str, list[np.ndarray]] = {}
    for name, block in _blocks(arrays):
        blocks.setdefault(name, []).append(block)
    return {name: np.concatenate(parts) for name, parts in blocks.items()}


def write(path: Path, arrays: Arrays) -> None:
    """Write a safetensors file a block at a time, which the safetensors library cannot do."""
    shapes = arrays.shapes if isinstance(arrays, Chunked) else {name: array.shape for name, array in arrays.items()}
    header, offsets, end = {}, {}, 0
    for name, shape in shapes.items():
        offsets[name], end = end, end + 4 * math.prod(shape)
        header[name] = {"dtype": "F32", "shape": list(shape), "data_offsets": [offsets[name], end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, block in _blocks(arrays):
            file.seek(8 + len(text) + offsets[name])
            offsets[name] += file.write(np.ascontiguousarray(block, "<f4").data)


class BySite(dict[str, np.ndarray]):
    """Its keys are sites as text. A `Site`, or a site's name and layer, finds them too."""

    def __missing__(self, site: object) -> np.ndarray:
        if site not in self:
            raise KeyError(site)
        return self[name_of(site)]

    def __contains__(self, site: object) -> bool:
        return dict.__contains__(self, name_of(site))


def name_of(site: object) -> str:
    """Write a site as text. It may be given as a tuple, such as ("resid_post", 6)."""
    return ".".join(map(str, site)) if isinstance(site, tuple) else str(site)
