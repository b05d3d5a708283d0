"""A result's float32 arrays, by name. They are saved as one safetensors file, and read from it only when asked for."""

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
    """A chunk's rows of each array, as a table that can be stored and joined with the other chunks'."""
    rows = [(name, json.dumps(own.shape), own.astype("<f4", copy=False).tobytes()) for name, own in arrays.items()]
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
        found: dict[str, tuple[int, ...]] = {}
        for name, block in self.blocks():
            found[name] = (found.get(name, (0,))[0] + len(block), *block.shape[1:])
        return found

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self.shapes:
            raise KeyError(name)
        return np.concatenate([block for own, block in self.blocks() if own == name])

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)


class Saved(Arrays):
    """Each array is mapped into memory, so that only the rows that are used are read. Writing to it changes no file."""

    def __init__(self, path: Path) -> None:
        try:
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
        (offset, _), shape = self._header[name]["data_offsets"], self._header[name]["shape"]
        return np.asarray(np.memmap(self._file, "<f4", "c", self._start + offset, math.prod(shape))).reshape(shape)

    def __iter__(self) -> Iterator[str]:
        return iter(self._header)

    def __len__(self) -> int:
        return len(self._header)


def in_memory(arrays: Arrays) -> dict[str, np.ndarray]:
    """Copies of them all, from one reading."""
    blocks: dict[str, list[np.ndarray]] = {}
    for name, block in arrays.blocks() if isinstance(arrays, Chunked) else arrays.items():
        blocks.setdefault(name, []).append(block)
    return {name: np.concatenate(own) for name, own in blocks.items()}


def write(path: Path, arrays: Arrays) -> None:
    """A block at a time, which the safetensors library cannot do."""
    shapes = arrays.shapes if isinstance(arrays, Chunked) else {name: own.shape for name, own in arrays.items()}
    header, places, end = {}, {}, 0
    for name, shape in shapes.items():
        places[name], end = end, end + 4 * math.prod(shape)
        header[name] = {"dtype": "F32", "shape": list(shape), "data_offsets": [places[name], end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, block in arrays.blocks() if isinstance(arrays, Chunked) else arrays.items():
            file.seek(8 + len(text) + places[name])
            places[name] += file.write(np.ascontiguousarray(block, "<f4").data)


class BySite(dict[str, np.ndarray]):
    """Its keys are sites as text. A `Site`, or a site's name and layer, finds them too."""

    def __missing__(self, site: object) -> np.ndarray:
        if not dict.__contains__(self, name := name_of(site)):
            raise KeyError(site)
        return self[name]

    def __contains__(self, site: object) -> bool:
        return dict.__contains__(self, name_of(site))


def name_of(site: object) -> str:
    return ".".join(map(str, site)) if isinstance(site, tuple) else str(site)
