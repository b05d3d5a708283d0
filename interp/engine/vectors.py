"""A user's vectors: one for any site, or one for each, from memory or from a file."""

import hashlib
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from os import PathLike
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from interp.backend.sites import Site
from interp.errors import InputError, first_line
from interp.stimuli.formats import existing_file

MOST_NUMBERS = 1 << 28


class Vectors:
    """Copies, in float32 on the CPU, so that a later change of the user's array changes no edit."""

    def __init__(self, given: Any) -> None:
        given = read_vectors(given) if isinstance(given, str | PathLike) else given
        named = {_key(name): own for name, own in given.items()} if isinstance(given, Mapping) else {None: given}
        if not named:
            raise InputError("There are no vectors. Give an array, or a dict of one for each site.")
        self._named: dict[Site | int | None, Tensor] = {name: as_tensor(own) for name, own in named.items()}

    def of(self, site: Site) -> Tensor:
        anywhere = replace(site, at=None)
        names = (site, anywhere, replace(anywhere, unit=None), site.layer, None)
        if not (found := [self._named[name] for name in names if name in self._named]):
            raise InputError(f"There is no vector for {anywhere}, only for {', '.join(map(str, self._named))}.")
        return found[0]

    @property
    def digest(self) -> str:
        digest = hashlib.sha256()
        for name, vector in self._named.items():
            digest.update(f"{name}{list(vector.shape)}".encode() + vector.numpy().tobytes())
        return digest.hexdigest()[:16]

    def __repr__(self) -> str:
        shapes = (("" if name is None else f"{name}: ") + str(list(own.shape)) for name, own in self._named.items())
        return f"<{', '.join(shapes)}>"


@torch.inference_mode(False)
def as_tensor(given: Any) -> Tensor:
    if isinstance(given, np.ndarray | Tensor) and math.prod(given.shape) > MOST_NUMBERS:
        raise InputError(f"An array of shape {list(given.shape)} has more than the limit of {MOST_NUMBERS:,} numbers.")
    tensor = given.detach() if isinstance(given, Tensor) else None
    with suppress(ValueError, TypeError, RuntimeError):
        if tensor is None and (array := np.asarray(given)).dtype.kind in "fiu":
            tensor = torch.from_numpy(np.array(array, dtype=np.float64, order="C"))
    if tensor is None or tensor.is_complex() or tensor.dtype == torch.bool or not tensor.numel():
        raise InputError(f"Expected an array of real numbers, from numpy or torch, not {given!r:.60}.")
    return tensor.to("cpu", torch.float32, copy=True).contiguous()


def _key(name: Any) -> Site | int:
    if isinstance(name, int | np.integer):
        return int(name)
    return Site(*name) if isinstance(name, tuple) and len(name) in (2, 3) else Site.parse(name)


def read_vectors(file: str | PathLike[str]) -> Any:
    """An array, or where a file has several, a dict that names each by its site."""
    path = existing_file(file)
    if (suffix := path.suffix.lower()) not in (".npy", ".safetensors"):
        raise InputError(f"Cannot read {path.name} as a vector. Save it as .npy or .safetensors.")
    try:
        if suffix == ".npy":
            return np.lib.format.open_memmap(path, mode="r")
        arrays = load_file(path)
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(f"Cannot read {path.name}: {first_line(error)}") from None
    return next(iter(arrays.values())) if len(arrays) == 1 else arrays
