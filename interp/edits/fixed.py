"""Edits as values. These need no other run, so each can say by itself what it does at a site."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from interp.backend.network import Network
from interp.backend.sites import WITH_UNITS, Site
from interp.edits.options import Add, EditFunction, Remove, Replacing, vectors_of
from interp.edits.vectors import Vectors
from interp.engine.cells import Change
from interp.errors import InputError

Shape = tuple[int, ...]


class Action(NamedTuple):
    """What is done to one token's activation. `values` have every unit."""

    values: Tensor
    add: bool = False
    change: Change | None = None


class FixedEdit(ABC):
    """An edit that is the same for every token and item."""

    _name: str
    # Whether it takes something away, and so is made in the clean run.
    _ablates = False

    def __init__(self, vectors: Vectors) -> None:
        self._vectors = vectors
        self._actions: dict[tuple[Site, Shape, bool], Action] = {}

    @abstractmethod
    def _action(self, site: Site, shape: Shape, by_unit: bool) -> Action: ...

    def _vector(self, site: Site, fits: Callable[[Shape], bool], expected: str) -> Tensor:
        vector = self._vectors.of(site)
        if not fits(tuple(vector.shape)):
            raise InputError(f"{_named(site)} takes a vector of shape {expected}, not {list(vector.shape)}.")
        if not vector.isfinite().all():
            raise InputError(f"{_named(site)} takes finite numbers of shape {expected}, but a value is not finite.")
        return vector

    def _whole(self, site: Site, shape: Shape, by_unit: bool) -> Tensor:
        shapes = [shape[1:], shape] if by_unit else [shape]
        expected = " or ".join(str(list(own)) if own else "[] (one number)" for own in shapes)
        return self._vector(site, lambda own: own in shapes or (own == (1,) and () in shapes), expected).expand(shape)

    @property
    def _arguments(self) -> dict[str, object]:
        return {"replace_with": self._name, "vector": self._vectors.digest}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._vectors})"


class Added(FixedEdit):
    _name = "add"

    def __init__(self, edit: Add) -> None:
        super().__init__(vectors_of(edit))
        self.scale = edit.scale

    def _action(self, site: Site, shape: Shape, by_unit: bool) -> Action:
        if isinstance(self.scale, list):
            raise InputError("Several scales are for patch, steer, sweep and generate. Give Add one scale here.")
        return Action(self._whole(site, shape, by_unit) * self.scale, add=True)

    @property
    def _arguments(self) -> dict[str, object]:
        return super()._arguments | {"times": self.scale}

    def __repr__(self) -> str:
        return f"Add({self._vectors}, scale={self.scale})"


class Removed(FixedEdit):
    _name, _ablates = "remove", True

    def _action(self, site: Site, shape: Shape, by_unit: bool) -> Action:
        if by_unit and len(shape) == 1:
            raise InputError(
                f"One {'feature' if site.basis else site.name} is one number, with no direction to remove from "
                f'{_named(site)}. Use "zero".'
            )
        widths = {shape[-1]} if by_unit else {shape[-1], int(np.prod(shape))}
        expected = " or ".join(f"[{width}] or [rank, {width}]" for width in sorted(widths))
        vectors = self._vector(site, lambda own: len(own) in (1, 2) and own[-1] in widths, expected)
        if not len(basis := orthonormal(torch.atleast_2d(vectors))):
            raise InputError(f"The vector for {_named(site)} is zero, so it has no direction to remove.")
        return Action(torch.zeros(()).expand(shape), change=Change(partial(_without, basis)))


class Set(FixedEdit):
    _name = "set"

    def _action(self, site: Site, shape: Shape, by_unit: bool) -> Action:
        return Action(self._whole(site, shape, by_unit))


class Zero(FixedEdit):
    _name, _ablates = "zero", True

    def __init__(self) -> None:
        super().__init__(Vectors(0.0))

    def _action(self, site: Site, shape: Shape, by_unit: bool) -> Action:
        return Action(torch.zeros(()).expand(shape))

    @property
    def _arguments(self) -> dict[str, object]:
        return {"replace_with": self._name}


def as_fixed(replace_with: Replacing) -> FixedEdit | None:
    """Give the edit, or None where it needs another run, as a function does and any word but "zero"."""
    if isinstance(replace_with, str):
        return Zero() if replace_with == "zero" else None
    if isinstance(replace_with, Add):
        return Added(replace_with)
    if isinstance(replace_with, Remove):
        return Removed(vectors_of(replace_with))
    return None if callable(replace_with) else Set(Vectors(replace_with))


def action_at(edit: FixedEdit, site: Site, shape: Shape, swept: bool = False) -> Action:
    """Say what the edit does at a site of this whole `shape`. Where it is `swept`, each unit is edited by itself."""
    if site.name == "pattern":
        raise InputError(f'{_named(site)} has no fixed size, so it takes no vector. Use "zero", a function, or "head".')
    by_unit = site.unit is not None or (swept and (site.name in WITH_UNITS or site.basis is not None))
    if (key := (site, shape, by_unit)) not in edit._actions:
        edit._actions[key] = edit._action(site, shape, by_unit)
    return edit._actions[key]


def at_scale(edit: Added, scale: float) -> Added:
    scaled = copy(edit)
    scaled.scale, scaled._actions = scale, {}
    return scaled


def unscaled(edit: Added, site: Site) -> Tensor:
    return edit._vectors.of(site)


def _named(site: Site) -> Site:
    return replace(site, at=None)


def orthonormal(vectors: Float[Tensor, "vector width"]) -> Float[Tensor, "rank width"]:
    """A basis of their span. Each counts whatever its length, unless it is zero or repeats the others."""
    units = torch.nn.functional.normalize(vectors.double(), dim=1, eps=1e-300)
    _, sizes, directions = torch.linalg.svd(units, full_matrices=False)
    return directions[sizes > 1e-5 * sizes[0]].float()


def _without(basis: Float[Tensor, "rank width"], own: Tensor, values: Tensor) -> Tensor:
    rows, basis = own.reshape(-1, basis.shape[1]), basis.to(own.device)
    return (rows - rows @ basis.T @ basis).view(own.shape)


def called(function: EditFunction, site: Site, own: Tensor, source: Tensor) -> Tensor:
    """What a user's function makes of an activation, if that has the activation's shape."""
    new: Any = function(own.clone(), source.clone())
    if not isinstance(new, Tensor | np.ndarray) or new.shape != own.shape:
        found = list(new.shape) if hasattr(new, "shape") else f"{new!r:.60}"
        raise InputError(
            f"At {_named(site)} the function must return a tensor of shape {list(own.shape)}, not {found}."
        )
    return torch.as_tensor(new).to(own)


def hiding(keys: list[int], network: Network) -> Change:
    """Mask these keys before the softmax. Its values are 1 for a query that then sees no key at all."""
    return Change(partial(_hidden, keys, network.has_sinks, torch.finfo(network.dtype).tiny))


def _hidden(keys: list[int], has_sinks: bool, least: float, weights: Float[Tensor, "... key"], blind: Tensor) -> Tensor:
    kept = weights.clone()
    kept[..., [key for key in keys if key < kept.shape[-1]]] = 0
    total = kept.sum(-1, keepdim=True)
    if has_sinks:
        total = total + (1 - weights.sum(-1, keepdim=True)).clamp(min=0)
    # Where the other weights have all been rounded to nothing, their ratios are lost: that is refused as not finite.
    lost = total < least
    return torch.where(lost, torch.where(blind > 0, 0, torch.nan), kept / total.masked_fill(lost, 1))
