"""A sweep of features, which visits only those that are active before the edit or after it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from interp.backend.bases import Coder
from interp.backend.network import Network
from interp.backend.sites import Site
from interp.edits.effects import estimate_effects, measure_effects
from interp.edits.patching import Target
from interp.edits.swap import Swap
from interp.engine.cells import Cells, Edit
from interp.engine.features import read, sides_of
from interp.engine.runner import Runner
from interp.errors import InputError
from interp.methods.patching.gradients import gradients
from interp.methods.patching.grid import Grid

# For cutting the work into chunks, before any is known: how many of an autoencoder's features a token has.
USUALLY_ACTIVE = 128
DECODED_AT_ONCE = 256


class _Features(NamedTuple):
    """The features of one item at one place.

    Row i of the features is at `nodes[i]`, and belongs to the cells of `rows[i]`.
    """

    place: Site
    nodes: list[int]
    rows: np.ndarray
    activations: Tensor
    inputs: Tensor | None
    old: Float[Tensor, "node feature"]
    new: Float[Tensor, "node feature"]
    visited: Bool[np.ndarray, "position feature"]


@dataclass(frozen=True)
class FeatureGrid(Grid):
    def __post_init__(self) -> None:
        super().__post_init__()
        if self.window > 1:
            raise InputError("A feature belongs to one layer, so a sweep of features has no window.")

    def widths(self, network: Network) -> list[int]:
        is_sparse = self.patching.replacement.takes_any_shape
        return [
            min(place.basis.size, USUALLY_ACTIVE) if is_sparse and isinstance(place.basis, Coder) else place.basis.size
            for place in self.places
        ]

    def cell(self, target: Target, name: str, layer: int, position: int | None, unit: int | None) -> Cells:
        place = next(place for place in self.places if (place.name, place.layer) == (name, layer))
        return target.cells(target.edits([replace(place, unit=unit)], self.at, position))

    @torch.no_grad()
    def _features(self, target: Target, place: Site) -> _Features:
        swap, swept = target.swap(place, self.at, swept=True), self.swept(target.item)
        positions = self.patching.positions(target.item, self.at)
        before = read(target.base.activations, place, positions)
        rows = np.array([positions.index(node) for node in swap.nodes], dtype=int)
        old = before[rows.tolist()]
        new = swap.applied(old, swept, place.basis.size) if swap.change else swap.values + (old if swap.add else 0)
        visited = (before != 0).cpu().numpy()
        visited[rows] |= (new != 0).cpu().numpy()
        visited = np.atleast_2d(visited.any(0)) if swept is None else visited
        # A token without an active feature keeps a row, whose effect is none.
        visited[:, 0] |= ~visited.any(1)
        activations, inputs = sides_of(target.base.activations, place, swap.nodes)
        return _Features(place, swap.nodes, rows * (swept is not None), activations.float(), inputs, old, new, visited)

    def effects(self, runner: Runner, targets: Sequence[Target]) -> pd.DataFrame:
        found = [[self._features(target, place) for place in self.places] for target in targets]
        if self.method == "exact":
            found = list(map(self._thinned, found))
            values = measure_effects(
                runner,
                targets,
                ([_cells(t, f) for f in at_places] for t, at_places in zip(targets, found, strict=True)),
            )
        else:
            values = estimate_effects(runner, targets, self._estimates(runner, targets, found)).assign(
                estimate=self.method
            )
        frames = [
            self._labelled(target, features)
            for target, at_places in zip(targets, found, strict=True)
            for features in at_places
        ]
        counts = [sum(int(features.visited.sum()) for features in at_places) for at_places in found]
        labels = pd.concat(frames, ignore_index=True).astype({"site": "str", "position": "Int64", "unit": "Int64"})
        labels = self.with_tokens(runner, [target.item for target in targets], labels, counts)
        return pd.concat([labels, values], axis=1).assign(**self._of_what_is_left_out(runner, targets, found))

    def _thinned(self, found: list[_Features]) -> list[_Features]:
        counts = [int(features.visited.sum()) for features in found]
        for features, kept in zip(found, np.split(self._kept(sum(counts)), np.cumsum(counts)[:-1]), strict=True):
            features.visited[features.visited.copy()] = kept
        return found

    def _labelled(self, target: Target, features: _Features) -> pd.DataFrame:
        rows, units = np.nonzero(features.visited)
        positions = np.array(self.positions(target.item), dtype=object)[rows]
        return pd.DataFrame(
            {"site": features.place.name, "layer": features.place.layer, "position": positions, "unit": units}
        )

    def _estimates(self, runner: Runner, targets: Sequence[Target], found: list[list[_Features]]) -> list[np.ndarray]:
        swaps = [
            [Swap(f.place.name, f.place.layer, f.nodes, f.activations + _shift(f, f.new)) for f in at_places]
            for at_places in found
        ]
        slopes = gradients(runner, targets, swaps, self.steps if self.method == "integrated" else None)
        return [np.concatenate(list(map(_estimated, *both))) for both in zip(found, slopes, strict=True)]

    def _of_what_is_left_out(
        self, runner: Runner, targets: Sequence[Target], found: list[list[_Features]]
    ) -> dict[str, Any]:
        """For each row, the exact effect of the same edit on what its autoencoder does not rebuild."""
        errors = [self.patching.left_out([place]) for place in self.places]
        if not all(errors):
            return {}
        cells = [
            [
                target.cells(target.edits(error, self.at, position))
                for error in errors
                for position in self.positions(target.item)
            ]
            for target in targets
        ]
        counts = np.concatenate([features.visited.sum(1) for at_places in found for features in at_places])
        return {"error_effect": np.repeat(measure_effects(runner, targets, cells)["effect"].to_numpy(), counts)}


def _shift(features: _Features, new: Tensor) -> Tensor:
    place, activations = features.place, features.activations
    return place.basis.shift(activations, features.inputs, features.old, new) if len(activations) else activations


@torch.no_grad()
def _cells(target: Target, features: _Features) -> Cells:
    """A cell for each feature that is visited. Only where that feature changes is anything added."""
    place, nodes, rows, activations, inputs, old, new, visited = features
    entries, units = np.nonzero((old != new).cpu().numpy() & visited[rows])
    shifts = [activations[:0]]
    for start in range(0, len(entries), DECODED_AT_ONCE):
        some, changed = (numbers[start : start + DECODED_AT_ONCE].tolist() for numbers in (entries, units))
        alone = old[some]
        alone[range(len(some)), changed] = new[some, changed]
        shifts.append(place.basis.shift(activations[some], None if inputs is None else inputs[some], old[some], alone))
    cells = (np.cumsum(visited).reshape(visited.shape) - 1)[rows[entries], units]
    where = np.array(nodes, dtype=int)[entries]
    edit = Edit(place.name, place.layer, torch.cat(shifts), cells, where, np.arange(len(entries)), add=True)
    return target.cells([edit], int(visited.sum()))


@torch.enable_grad()
def _estimated(features: _Features, slope: Float[Tensor, "node ..."]) -> np.ndarray:
    """Each visited feature's change, times the gradient that reaches it through the decoder."""
    totals = np.zeros(features.visited.shape)
    if features.nodes:
        moved = features.old.clone().requires_grad_()
        if not (shift := _shift(features, moved)).requires_grad:
            raise InputError('The basis\'s decode has no gradient, so it estimates nothing. Use method="exact".')
        (gradient,) = torch.autograd.grad(shift, moved, slope)
        np.add.at(totals, features.rows, ((features.new - features.old) * gradient).cpu().numpy())
    return totals[features.visited]


def grid_of(places: list[Site], *arguments: Any) -> Grid:
    return (FeatureGrid if places[0].basis else Grid)(places, *arguments)
