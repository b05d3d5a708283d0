"""The job of `sweep`, which measures or estimates a grid, and then verifies its largest cells."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd

from interp.edits.alignment import Aligned
from interp.edits.coders import basis_facts, encoded_texts
from interp.edits.patching import (
    Target,
    activations_to_keep,
    measure_effects,
)
from interp.edits.sentences import EACH_SENTENCE
from interp.engine.cells import Cells
from interp.engine.runner import Runner
from interp.errors import InputError
from interp.jobs.job import Stage, Stages
from interp.methods.inputs import runner_and_items
from interp.methods.patching import grouping
from interp.methods.patching.estimators import ESTIMATORS
from interp.methods.patching.grid import Grid
from interp.methods.patching.grid_job import GridJob, make_grid, patching_chunks
from interp.methods.patching.options import Sweep
from interp.methods.patching.sentence_cells import SentenceCells, warn_of_shifted_prefills
from interp.results.files import Tables
from interp.stats.statistics import means

DESCRIBED_FEATURES = 20


class SweepJob(GridJob):
    other_tables = ("features",)

    def __init__(self, options: Sweep) -> None:
        runner, items = runner_and_items(options.model, options.pairs, options.metric)
        estimator = replace(ESTIMATORS[options.method], steps=options.steps)
        grid = make_grid(runner, options, options.direction, estimator)
        # A span of the user's that has this name comes first, as one named "prompt" does.
        is_span = any(EACH_SENTENCE in item.pair.spans for item in items)
        of_at, of_keys = (tokens == EACH_SENTENCE and not is_span for tokens in (options.at, options.keys))
        sentences = SentenceCells(of_at, of_keys, both_ways=not runner.network.is_causal)
        grid = replace(grid, window=options.window, sentences=sentences)
        if options.verify and estimator.is_exact:
            raise InputError('verify checks estimates. Use it with method="attribution", "relevance" or "integrated".')
        if options.verify and grid.patching.by_scale:
            raise InputError("verify ranks the cells of one edit. Give Add one scale.")
        super().__init__(runner, items, grid)
        if sentences:
            warn_of_shifted_prefills(items, grid.patching.into)
        self.options = options
        self.facts = basis_facts(runner, encoded_texts(items), grid.sites)

    def stages(self) -> Stages:
        grid = self.grid.prepared(self.runner, self.items)
        table = (yield self.grid_stage("table", grid, self.items))["table"]
        of_features, verify = self.options.basis is not None, self.options.verify
        if not of_features and not verify:
            return {"table": table}
        # The cells with the largest mean effects are then measured exactly, or have their features described.
        rows, keys = grouping.rows_and_keys(table)
        average = grouping.means_with_inactive if of_features else means
        largest = grouping.largest_first(average(rows, keys, ["effect"]))
        if verify:
            labels = ["id", "site", "layer", "position", "unit", *grid.sentences.columns.values()]
            if grid.anchor_cells:
                labels.append("paired_by")
            to_verify = rows.merge(largest[keys][:verify], on=keys)[labels].drop_duplicates()
            task = partial(_exact_effects, grid=grid, rows=to_verify)
            exact = yield Stage("verify", task, patching_chunks(self.items, lambda item: verify))
            table = table.merge(exact["table"], on=labels, how="left")
        if not of_features:
            return {"table": table}
        top = largest.drop_duplicates(grouping.SITE_COLUMNS)[:DESCRIBED_FEATURES]
        return {"table": table} | self.features_table(top)


def _exact_effects(runner: Runner, items: Sequence[Aligned], grid: Grid, rows: pd.DataFrame) -> Tables:
    """Measure the cells that these items have among `rows`, which are labels from the sweep's table."""

    def cell_of(target: Target, row: dict[str, Any]) -> Cells:
        site = grid.sentences.of_row(grid.site(row["site"], row["layer"]), row)
        position, unit = (None if pd.isna(row[name]) else int(row[name]) for name in ("position", "unit"))
        if row.get("paired_by", grouping.BY_POSITION) == grouping.BY_POSITION:
            return grid.single_cell(target, site, position, unit)
        return grid.at_anchor(row["paired_by"]).single_cell(target, site, None, unit)

    sites = [grid.site(kind, layer) for kind, layer in set(zip(rows["site"], rows["layer"], strict=True))]
    targets = grid.patching.targets(runner, items, activations_to_keep(sites))
    rows_by_item = [rows[rows["id"] == item.id] for item in items]
    cells = [
        [cell_of(target, row) for row in item_rows.to_dict("records")]
        for target, item_rows in zip(targets, rows_by_item, strict=True)
    ]
    effects = measure_effects(runner, targets, cells)["effect"]
    return {"table": pd.concat(rows_by_item, ignore_index=True).assign(exact_effect=effects)}
