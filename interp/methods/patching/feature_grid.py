"""The grid of a sweep over the features of a basis, such as an autoencoder's.

Few of an autoencoder's features are active at any token. So a feature has a cell only where it is active before the
edit or after it. `grouping.py` counts the others as zeros when means are taken.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.backend.bases import Coder
from interp.backend.network import Network
from interp.backend.sites import Site
from interp.edits.patching import Target, estimate_effects, measure_effects
from interp.engine.cells import ADD, Cells, Edit, read_site, rows_and_inputs
from interp.engine.runner import Runner
from interp.errors import InputError
from interp.methods.patching.gradients import metric_gradients
from interp.methods.patching.grid import Grid

# Chunks are cut before any activation is known, on the guess that a token has this many active features.
USUALLY_ACTIVE = 128
DECODED_AT_ONCE = 256


class _FeatureEdit(NamedTuple):
    """What the edit does to the features of one site in one item. A node is a token that is edited."""

    target: Target
    site: Site
    nodes: list[int]
    # For each node, its row in `has_cell`. That has one row only, unless the sweep is of each token.
    rows: Int[np.ndarray, " node"]
    has_cell: Bool[np.ndarray, "position feature"]
    activations: Float[Tensor, "node ..."]
    # What a transcoder reads. Other bases read the activations themselves.
    inputs: Float[Tensor, "node d_model"] | None
    old: Float[Tensor, "node feature"]
    new: Float[Tensor, "node feature"]

    @property
    def cell_count(self) -> int:
        return int(self.has_cell.sum())

    def shift(self, features: Float[Tensor, "node feature"]) -> Float[Tensor, "node ..."]:
        """How the activations move if the features go from `old` to these."""
        if not self.nodes:
            return self.activations
        return self.site.basis.shift(self.activations, self.inputs, self.old, features)

    def of_all_features(self) -> Edit:
        return Edit.in_one_cell(self.site.name, self.site.layer, self.nodes, self.activations + self.shift(self.new))

    @torch.no_grad()
    def cells(self) -> Cells:
        """Make the cells, each of which adds the shift of one feature at the nodes where that feature changes."""
        node_index, units = np.nonzero((self.old != self.new).cpu().numpy() & self.has_cell[self.rows])
        shifts = [self.activations[:0]]
        for start in range(0, len(units), DECODED_AT_ONCE):
            batch = slice(start, start + DECODED_AT_ONCE)
            nodes, changed = node_index[batch].tolist(), units[batch].tolist()
            one_changed = self.old[nodes]
            one_changed[range(len(nodes)), changed] = self.new[nodes, changed]
            inputs = None if self.inputs is None else self.inputs[nodes]
            shifts.append(self.site.basis.shift(self.activations[nodes], inputs, self.old[nodes], one_changed))
        cell_numbers = np.cumsum(self.has_cell).reshape(self.has_cell.shape) - 1
        cells, edited = cell_numbers[self.rows[node_index], units], np.array(self.nodes, dtype=int)[node_index]
        values = torch.cat(shifts)
        edit = Edit(self.site.name, self.site.layer, values, cells, edited, np.arange(len(values)), operation=ADD)
        return self.target.cells([edit], self.cell_count)

    @torch.enable_grad()
    def metric_changes(self, site_gradient: Float[Tensor, "node ..."]) -> Float[np.ndarray, " cell"]:
        """Estimate how far each cell moves the metric: its feature's change times the gradient at that feature."""
        totals = np.zeros(self.has_cell.shape)
        if self.nodes:
            features = self.old.clone().requires_grad_()
            shift = self.shift(features)
            if not shift.requires_grad:
                raise InputError('The basis\'s decode has no gradient, so it estimates nothing. Use method="exact".')
            (gradient,) = torch.autograd.grad(shift, features, site_gradient)
            np.add.at(totals, self.rows, ((self.new - self.old) * gradient).cpu().numpy())
        return totals[self.has_cell]


@dataclass(frozen=True)
class FeatureGrid(Grid):
    def __post_init__(self) -> None:
        super().__post_init__()
        if self.window > 1:
            raise InputError("A feature belongs to one layer, so a sweep of features has no window.")

    def widths(self, network: Network) -> list[int]:
        # An edit such as an `Add` may make every feature active.
        stays_sparse = self.patching.intervention.takes_any_shape
        return [
            min(site.basis.size, USUALLY_ACTIVE) if stays_sparse and isinstance(site.basis, Coder) else site.basis.size
            for site in self.sites
        ]

    def single_cell(self, target: Target, site: Site, position: int | None, unit: int | None) -> Cells:
        return target.cells(target.edits([replace(site, unit=unit)], self.at, position))

    def effects(self, runner: Runner, targets: Sequence[Target]) -> pd.DataFrame:
        edits = [[self._feature_edit(target, site) for site in self.placed_sites(target.item)] for target in targets]
        if self.estimator.is_exact:
            for item_edits in edits:
                masks = self.subset.masks([edit.cell_count for edit in item_edits])
                for edit, kept in zip(item_edits, masks, strict=True):
                    edit.has_cell[edit.has_cell.copy()] = kept
            cells = [[edit.cells() for edit in item_edits] for item_edits in edits]
            effects = measure_effects(runner, targets, cells)
        else:
            site_edits = [[edit.of_all_features() for edit in item_edits] for item_edits in edits]
            gradients, changes = metric_gradients(runner, self.estimator, targets, site_edits), []
            for item_edits, item_gradients in zip(edits, gradients, strict=True):
                changes.append(np.concatenate(list(map(_FeatureEdit.metric_changes, item_edits, item_gradients))))
            effects = estimate_effects(runner, targets, changes).assign(estimate=self.estimator.name)
        table = pd.concat([self._feature_labels(runner, edits), effects], axis=1)
        if all(self.patching.left_out([site]) for site in self.sites):
            # The same edit is made to the part of each activation that its autoencoder does not rebuild.
            cells = []
            for target in targets:
                places = [
                    (self.patching.left_out([site]), position)
                    for site in self.placed_sites(target.item)
                    for position in self.positions(target.item, site)
                ]
                cells.append([target.cells(target.edits(error, self.at, position)) for error, position in places])
            error_effects = measure_effects(runner, targets, cells)["effect"].to_numpy()
            cells_by_position = np.concatenate([edit.has_cell.sum(1) for edit in chain(*edits)])
            table["error_effect"] = np.repeat(error_effects, cells_by_position)
        return table

    @torch.no_grad()
    def _feature_edit(self, target: Target, site: Site) -> _FeatureEdit:
        edit = target.whole_edit(site, self.at, swept=True)
        nodes, swept = edit.nodes.tolist(), self.places(target.item, site)
        positions = self.patching.positions(target.item.at_site(site.name), self.at if site.at is None else site.at)
        features = read_site(target.base.activations, site, positions)
        rows = np.array([positions.index(node) for node in nodes], dtype=int)
        old = features[rows.tolist()]
        new = edit.applied_to(old, swept, site.basis.size)
        has_cell = (features != 0).cpu().numpy()
        has_cell[rows] |= (new != 0).cpu().numpy()
        if swept is None:
            has_cell, rows = np.atleast_2d(has_cell.any(0)), np.zeros_like(rows)
        else:
            # Several nodes may stand for one token.
            by_place = np.zeros((len(self.positions(target.item, site)), has_cell.shape[1]), dtype=bool)
            for place, active in zip(swept[positions], has_cell, strict=True):
                by_place[place] |= active
            has_cell, rows = by_place, swept[nodes]
        # A token without an active feature still needs a row in the table, so it gets the cell of feature 0.
        has_cell[:, 0] |= ~has_cell.any(1)
        activations, inputs = rows_and_inputs(target.base.activations, site, nodes)
        return _FeatureEdit(target, site, nodes, rows, has_cell, activations.float(), inputs, old, new)

    def _feature_labels(self, runner: Runner, edits: list[list[_FeatureEdit]]) -> pd.DataFrame:
        tables = []
        for edit in chain(*edits):
            rows, units = np.nonzero(edit.has_cell)
            positions = np.array(self.positions(edit.target.item, edit.site), dtype=object)[rows]
            columns = {"site": edit.site.name, "layer": edit.site.layer, "position": positions, "unit": units}
            tables.append(pd.DataFrame(columns))
        labels = pd.concat(tables, ignore_index=True).astype({"site": "str", "position": "Int64", "unit": "Int64"})
        row_counts = [[edit.cell_count for edit in item_edits] for item_edits in edits]
        return self._with_tokens(runner, [item_edits[0].target.item for item_edits in edits], labels, row_counts)
