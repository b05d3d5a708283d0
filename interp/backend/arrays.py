"""A user's arrays, from memory or from a file, and the vectors of an edit: one for every site, or one for each."""

import hashlib
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from os import PathLike
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from interp.backend.sites import WITH_UNITS, Site
from interp.errors import InputError, first_line
from interp.stimuli.formats import existing_file

MOST_NUMBERS = 1 << 28


@torch.inference_mode(False)
def as_tensor(numbers: Any) -> Tensor:
    """Copy a user's array, list or number into a float32 tensor on the CPU."""
    if isinstance(numbers, np.ndarray | Tensor) and math.prod(numbers.shape) > MOST_NUMBERS:
        raise InputError(
            f"An array of shape {list(numbers.shape)} has more than the limit of {MOST_NUMBERS:,} numbers."
        )
    if isinstance(numbers, range) and numbers[MOST_NUMBERS:]:  # The `len` of a huge range overflows.
        raise InputError(f"{numbers} has more than the limit of {MOST_NUMBERS:,} numbers.")
    tensor = numbers.detach() if isinstance(numbers, Tensor) else None
    with suppress(ValueError, TypeError, RuntimeError):
        if tensor is None and np.asarray(numbers).dtype.kind in "fiu":
            tensor = torch.from_numpy(np.array(numbers, dtype=np.float64, order="C"))
    if tensor is None or tensor.is_complex() or tensor.dtype == torch.bool or not tensor.numel():
        raise InputError(f"Expected an array of real numbers, from numpy or torch, not {numbers!r:.60}.")
    return tensor.to("cpu", torch.float32, copy=True).contiguous()


def read_arrays(file: str | PathLike[str]) -> np.ndarray | Tensor | dict[str, Tensor]:
    """Read the file's array or, if it has several, a dict of them by the names of their sites."""
    path = existing_file(file)
    suffix = path.suffix.lower()
    if suffix not in (".npy", ".safetensors"):
        raise InputError(f"Cannot read {path.name} as a vector. Save it as .npy or .safetensors.")
    try:
        if suffix == ".npy":
            return np.lib.format.open_memmap(path, mode="r")
        arrays = load_file(path)
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(f"Cannot read {path.name}: {first_line(error)}") from None
    return next(iter(arrays.values())) if len(arrays) == 1 else arrays


class Vectors:
    """The vectors are copied, as float32 on the CPU, so that changing the user's array later changes no edit."""

    def __init__(self, vectors: object) -> None:
        if isinstance(vectors, str | PathLike):
            vectors = read_arrays(vectors)
        # Whether an array [head, d_head] is one direction, as those of `collect` are, and not one for each row.
        self.is_one_for_each_site: bool = getattr(vectors, "is_one_for_each_site", False)
        # A vector's key is a site's name, a layer, or None if it is for every site.
        self._by_key: dict[str | int | None, Tensor]
        if isinstance(vectors, Mapping):
            self._by_key = {_as_key(name): as_tensor(vector) for name, vector in vectors.items()}
        else:
            self._by_key = {None: as_tensor(vectors)}
        if not self._by_key:
            raise InputError("There are no vectors. Give an array, or a dict of one for each site.")

    def for_site(self, site: Site) -> Tensor:
        """Give the vector whose key names the site most exactly: "head.9.9@last", "head.9.9", "head.9", 9 or none."""
        anywhere = replace(site, at=None)
        for key in (str(site), str(anywhere), str(replace(anywhere, unit=None)), site.layer, None):
            if key in self._by_key:
                return self._by_key[key]
        raise InputError(f"There is no vector for {anywhere}, only for {', '.join(map(str, self._by_key))}.")

    def checked_for_site(self, site: Site, fits: Callable[[tuple[int, ...]], bool], expected: str) -> Tensor:
        """Give the site's vector if it is finite and its shape `fits`. `expected` says in words which shapes do."""
        anywhere = replace(site, at=None)
        if site.is_pattern:
            raise InputError(f'{anywhere} has no fixed size, so it takes no vector. Use "zero", a function, or "head".')
        vector = self.for_site(site)
        if not fits(tuple(vector.shape)):
            raise InputError(f"{anywhere} takes a vector of shape {expected}, not {list(vector.shape)}.")
        if not vector.isfinite().all():
            raise InputError(f"{anywhere} takes finite numbers of shape {expected}, but a value is not finite.")
        return vector

    @property
    def digest(self) -> str:
        digest = hashlib.sha256()
        for key, vector in self._by_key.items():
            digest.update(f"{key}{list(vector.shape)}".encode() + vector.numpy().tobytes())
        return digest.hexdigest()[:16]

    def __repr__(self) -> str:
        if None in self._by_key:
            return f"<{list(self._by_key[None].shape)}>"
        shapes = (f"{key}: {list(vector.shape)}" for key, vector in self._by_key.items())
        return f"<{', '.join(shapes)}>"


def _as_key(name: object) -> str | int:
    if isinstance(name, int | np.integer):
        return int(name)
    return ".".join(map(str, name)) if isinstance(name, tuple) else str(name)


def is_edited_by_unit(site: Site, swept: bool) -> bool:
    """Whether an edit of this site acts on one unit or feature at a time, so that a vector may have a unit's shape."""
    return site.unit is not None or (swept and (site.name in WITH_UNITS or site.basis is not None))
