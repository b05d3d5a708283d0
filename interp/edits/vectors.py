"""The vectors that a user gives to an edit: one for every site or one for each, from memory or from a file."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from os import PathLike

import numpy as np
from torch import Tensor

from interp.backend.arrays import as_tensor, read_arrays
from interp.backend.sites import WITH_UNITS, Site
from interp.errors import InputError


class Vectors:
    """The vectors are copied, as float32 on the CPU, so that changing the user's array later changes no edit."""

    def __init__(self, vectors: object) -> None:
        if isinstance(vectors, str | PathLike):
            vectors = read_arrays(vectors)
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
        if site.name == "pattern":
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
