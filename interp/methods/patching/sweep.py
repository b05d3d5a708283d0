"""The job of `sweep`: patch one cell at a time, and measure the largest estimates exactly if asked to."""

from collections.abc import Generator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd

from interp.backend.sites import Site, as_at
from interp.edits.alignment import Aligned
from interp.edits.coders import basis_facts, describe_features, encoded_texts
from interp.edits.interventions import as_intervention
from interp.edits.options import Direction
from interp.edits.patching import Patching, Target, activations_to_keep, measure_effects
from interp.engine.cells import Cells
from interp.engine.runner import Runner
from interp.engine.selection import sites_in_layers
from interp.errors import InputError
from interp.jobs.job import Stage, Stages
from interp.methods.inputs import runner_and_items
from interp.methods.patching.estimators import ESTIMATORS, Estimator
from interp.methods.patching.feature_grid import FeatureGrid
from interp.methods.patching.grid import Grid
from interp.methods.patching.grid_job import GridJob, patching_chunks
from interp.methods.patching.grouping import BY_POSITION, largest_first, rows_and_keys
from interp.methods.patching.inactive import FEATURE, means_with_inactive
from interp.methods.patching.options import Localize, Sweep
from interp.results.files import Tables
from interp.stats.statistics import means

DESCRIBED_FEATURES = 20


def make_grid(
    runner: Runner, options: Sweep | Localize, direction: Direction, estimator: Estimator, window: int = 1
) -> Grid:
    """Make the grid of the sites' features if they have a basis, and otherwise that of their units."""
    intervention = as_intervention(runner, options.replace_with, options.source, options.seed)
    patching = Patching(direction, intervention, options.metric, options.seed, options.keys)
    sites = sites_in_layers(runner, options.sites, options.layers, options.basis)
    grid_class = FeatureGrid if sites[0].basis else Grid
    return grid_class(sites, as_at(options.at), patching, estimator, window)


class SweepJob(GridJob):
    other_tables = ("features",)

    def __init__(self, options: Sweep) -> None:
        runner, items = runner_and_items(options.model, options.pairs)
        estimator = ESTIMATORS[options.method](options.steps)
        grid = make_grid(runner, options, options.direction, estimator, options.window)
        if options.verify and estimator.is_exact:
            raise InputError('verify checks estimates. Use it with method="attribution" or "integrated".')
        if options.verify and grid.patching.by_scale:
            raise InputError("verify ranks the cells of one edit. Give Add one scale.")
        super().__init__(runner, items, grid)
        self.options = options

        self.facts = basis_facts(runner, encoded_texts(self.items), self.grid.sites)

    def stages(self) -> Stages:
        grid = self.grid.prepared(self.runner, self.items)
        table = (yield self.grid_stage("table", grid, self.items))["table"]
        features = [] if self.options.basis is None else self._largest_features(table)
        if self.options.verify:
            table = yield from self._verify(grid, table, self.options.verify)
        return {"table": table} | describe_features(self.runner, encoded_texts(self.items), features)

    def _largest_features(self, table: pd.DataFrame) -> list[Site]:
        cells = largest_first(means_with_inactive(*rows_and_keys(table), ["effect"]))
        top = cells.drop_duplicates(FEATURE)[:DESCRIBED_FEATURES]
        return [replace(self.grid.site(row.site, row.layer), unit=int(row.unit)) for row in top.itertuples()]

    def _verify(self, grid: Grid, table: pd.DataFrame, count: int) -> Generator[Stage, Tables, pd.DataFrame]:
        """Measure the `count` largest cells exactly, and give the table with the column `exact_effect`."""
        rows, keys = rows_and_keys(table)
        average = means if self.options.basis is None else means_with_inactive
        top = largest_first(average(rows, keys, ["effect"]))[:count]
        labels = ["id", "site", "layer", "position", "unit"]
        if grid.anchor_cells:
            labels.append("paired_by")
        task = partial(_exact_effects, grid=grid, rows=rows.merge(top[keys], on=keys)[labels].drop_duplicates())
        exact = yield Stage("verify", task, patching_chunks(self.items, lambda item: count))
        return table.merge(exact["table"], on=labels, how="left")


def _exact_effects(runner: Runner, items: Sequence[Aligned], grid: Grid, rows: pd.DataFrame) -> Tables:
    """Measure the cells that these items have among `rows`, which are labels from the sweep's table."""
    sites = [grid.site(kind, layer) for kind, layer in set(zip(rows["site"], rows["layer"], strict=True))]
    targets = grid.patching.targets(runner, items, activations_to_keep(sites))
    rows_by_item = [rows[rows["id"] == item.id] for item in items]
    cells = [
        [_cell_of_row(grid, target, row) for row in item_rows.to_dict("records")]
        for target, item_rows in zip(targets, rows_by_item, strict=True)
    ]
    effects = measure_effects(runner, targets, cells)["effect"]
    return {"table": pd.concat(rows_by_item, ignore_index=True).assign(exact_effect=effects)}


def _cell_of_row(grid: Grid, target: Target, row: dict[str, Any]) -> Cells:
    position, unit = (None if pd.isna(row[name]) else int(row[name]) for name in ("position", "unit"))
    if row.get("paired_by", BY_POSITION) != BY_POSITION:
        grid, position = grid.at_anchor(row["paired_by"]), None
    return grid.single_cell(target, grid.site(row["site"], row["layer"]), position, unit)
