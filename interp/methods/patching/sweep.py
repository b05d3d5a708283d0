"""Where inside the model is the difference carried?"""

from collections.abc import Generator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd

from interp.backend.sites import Site, as_at
from interp.edits.alignment import Aligned
from interp.edits.coders import basis_facts, describe_features, encoded_texts
from interp.edits.effects import measure_effects
from interp.edits.interventions import as_intervention
from interp.edits.patching import Patching, Target, activations_to_keep
from interp.engine.cells import Cells
from interp.engine.runner import Runner
from interp.engine.selection import sites_in_layers
from interp.errors import InputError
from interp.jobs.job import Job, Stage, Stages
from interp.methods.inputs import pairs_of, prepare
from interp.methods.marking import Shown, mark_edit
from interp.methods.patching.estimators import ESTIMATORS
from interp.methods.patching.feature_grid import make_grid
from interp.methods.patching.grid import Grid
from interp.methods.patching.grid_stage import grid_stage, patching_chunks
from interp.methods.patching.grouping import BY_POSITION, largest_first, rows_and_keys
from interp.methods.patching.inactive import means_with_inactive
from interp.methods.patching.options import Sweep
from interp.results.files import Tables
from interp.stats.statistics import means

CELL = ["id", "site", "layer", "position", "unit"]
# So many of the largest features are described.
DESCRIBED = 20


class SweepJob(Job):
    other_tables = ("features",)

    def __init__(self, options: Sweep) -> None:
        runner, self.items = prepare(options.model, options.pairs)
        super().__init__(runner, pairs_of(self.items))
        replacement = as_intervention(runner, options.replace_with, options.source, options.seed)
        patching = Patching(options.direction, replacement, options.metric, options.seed, options.keys)
        sites = sites_in_layers(runner, options.sites, options.layers, options.basis)
        self.grid = make_grid(
            sites, as_at(options.at), patching, ESTIMATORS[options.method](options.steps), options.window
        )
        if options.verify and self.grid.estimator.is_exact:
            raise InputError('verify checks estimates. Use it with method="attribution" or "integrated".')
        if options.verify and patching.by_scale:
            raise InputError("verify ranks the cells of one edit. Give Add one scale.")
        self.grid.check(runner, self.items)
        self.options = options

    def stages(self) -> Stages:
        grid = self.grid.prepared(self.runner, self.items)
        swept = yield grid_stage("table", grid, self.runner.network, self.items, self.count_cells())
        table = swept["table"]
        features = [] if self.options.basis is None else _largest(table, grid, DESCRIBED)
        if self.options.verify:
            table = yield from _verify(grid, self.items, table, self.options.verify)
        return {"table": table} | describe_features(self.runner, encoded_texts(self.items), features)

    def count_cells(self) -> int:
        cells = sum(self.grid.size(self.runner.network, item) for item in self.items)
        return cells * (len(self.grid.patching.by_scale) or 1)

    def arguments(self) -> dict[str, Any]:
        return self.grid.arguments

    def facts(self) -> dict[str, Any]:
        return basis_facts(self.runner, encoded_texts(self.items), self.grid.sites)

    def marked_item(self) -> Shown:
        return mark_edit(self.runner, self.items[0], self.grid.patching, self.grid.sites, self.grid.at)


def _largest(table: pd.DataFrame, grid: Grid, count: int) -> list[Site]:
    """The features of the largest cells."""
    top = largest_first(means_with_inactive(*rows_and_keys(table), ["effect"])).drop_duplicates(
        ["site", "layer", "unit"]
    )[:count]
    whole = {(place.name, place.layer): place for place in grid.sites}
    return [replace(whole[row.site, row.layer], unit=int(row.unit)) for row in top.itertuples()]


def _verify(
    grid: Grid, items: Sequence[Aligned], table: pd.DataFrame, count: int
) -> Generator[Stage, Tables, pd.DataFrame]:
    """Measure the `count` largest cells exactly, and give the table with the column `exact_effect`."""
    rows, keys = rows_and_keys(table)
    average = means if grid.sites[0].basis is None else means_with_inactive
    top = largest_first(average(rows, keys, ["effect"]))[:count]
    labels = [*CELL, "paired_by"] if grid.anchor_cells else CELL
    chosen = rows.merge(top[keys], on=keys)[labels].drop_duplicates()
    exact = yield Stage("verify", partial(_exact, grid=grid, chosen=chosen), patching_chunks(items, lambda item: count))
    return table.merge(exact["table"], on=labels, how="left")


def _exact(runner: Runner, items: Sequence[Aligned], grid: Grid, chosen: pd.DataFrame) -> Tables:
    named = set(zip(chosen["site"], chosen["layer"], strict=True))
    wanted = activations_to_keep(place for place in grid.sites if (place.name, place.layer) in named)
    targets = grid.patching.targets(runner, items, wanted)
    rows = [chosen[chosen["id"] == item.pair.id] for item in items]
    cells = [
        [_cell(grid, target, row) for row in item_rows.to_dict("records")]
        for target, item_rows in zip(targets, rows, strict=True)
    ]
    effects = measure_effects(runner, targets, cells)["effect"]
    return {"table": pd.concat(rows, ignore_index=True).assign(exact_effect=effects)}


def _cell(grid: Grid, target: Target, row: dict[str, Any]) -> Cells:
    """Make the cell that a row of the table stands for."""
    position, unit = (None if pd.isna(row[name]) else int(row[name]) for name in ("position", "unit"))
    if row.get("paired_by", BY_POSITION) != BY_POSITION:
        grid, position = grid.at_anchor(row["paired_by"]), None
    return grid.single_cell(target, row["site"], row["layer"], position, unit)
