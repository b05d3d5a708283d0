"""A user's vectors: one for any site, or one for each, from memory or from a file."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from typing import Any

import numpy as np
from torch import Tensor

from interp.backend.arrays import as_tensor, read_arrays
from interp.backend.sites import Site
from interp.errors import InputError


class Vectors:
    """Copies, in float32 on the CPU, so that a later change of the user's array changes no edit."""

    def __init__(self, given: Any) -> None:
        given = read_arrays(given) if isinstance(given, str | PathLike) else given
        named = {_key(name): own for name, own in given.items()} if isinstance(given, Mapping) else {None: given}
        if not named:
            raise InputError("There are no vectors. Give an array, or a dict of one for each site.")
        self._named: dict[str | int | None, Tensor] = {name: as_tensor(own) for name, own in named.items()}

    def of(self, site: Site) -> Tensor:
        anywhere = replace(site, at=None)
        names = (*map(str, (site, anywhere, replace(anywhere, unit=None))), site.layer, None)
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


def _key(name: Any) -> str | int:
    if isinstance(name, int | np.integer):
        return int(name)
    return ".".join(map(str, name)) if isinstance(name, tuple) else str(name)
