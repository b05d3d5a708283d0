"""Where inside the model is the difference carried?"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

import pandas as pd

from interp.arguments import checked, only_with
from interp.backend.sites import Site, as_at
from interp.edits.alignment import Aligned
from interp.edits.coders import described, facts_of, texts_of
from interp.edits.effects import measure_effects
from interp.edits.options import At, MetricChoice, Replacing
from interp.edits.patching import Patching, Target, wanted_for
from interp.edits.replacements import replacement_of
from interp.edits.source import Source
from interp.engine.cells import Cells
from interp.engine.runner import Runner
from interp.engine.selection import sites_in_layers
from interp.errors import InputError, require_choice, require_count
from interp.jobs.job import Job, JobOptions, run_job
from interp.methods.inputs import PATCHING_IDLE, PairSource, pairs_of, prepare
from interp.methods.marking import mark_edit
from interp.methods.patching.anchors import BY_POSITION, in_cells
from interp.methods.patching.estimators import ESTIMATORS
from interp.methods.patching.feature_grid import make_grid
from interp.methods.patching.grid import Grid
from interp.methods.patching.grid_stage import patching_chunks, run_grid
from interp.methods.patching.inactive import means_with_inactive
from interp.methods.patching.sweep_panels import by_size
from interp.methods.patching.sweep_result import SweepResult
from interp.model import Model
from interp.results.files import Tables
from interp.stats.statistics import means

CELL = ["id", "site", "layer", "position", "unit"]
# So many of the largest features are described.
DESCRIBED = 20


@checked(**PATCHING_IDLE, steps=only_with("method", "integrated"))
def sweep(
    model: Model,
    pairs: PairSource,
    sites: str | Iterable[str] = "resid_pre",
    *,
    at: At = "each",
    layers: int | Iterable[int] | None = None,
    direction: str = "sufficiency",
    replace_with: Replacing = "pair",
    metric: MetricChoice = None,
    method: str = "exact",
    steps: int = 5,
    verify: int = 0,
    window: int = 1,
    seed: int = 0,
    source: Source | None = None,
    keys: At | None = None,
    basis: Any = None,
    **job: Unpack[JobOptions],
) -> SweepResult:
    """Patch one cell at a time: every layer and unit of each kind of site.

    Args:
        at: "each" token by itself, "all" at once, the "prompt", the "answer", "last", "SPAN", "SPAN:first", "SPAN:last"
            or a position, which counts from the end if it is negative.
        direction: "sufficiency" puts clean activations into the corrupt run; "necessity" is the reverse.
        replace_with: "pair"; an ablation of the clean run: "zero", "mean", "resample" or `Remove`; `Add`; an array
            to set; or a function of the activation and the source's.
        metric: "logp" (the default), "prob", "prob_diff", "kl", or a function of the logits read and the pair.
        method: "exact", or an estimate from gradients: "attribution", or "integrated" over `steps`.
        verify: how many of the largest estimated cells to measure exactly as well.
        window: how many neighbouring layers each cell patches together.
        source: where the values come from, if not from the same place in the other run.
        keys: for "pattern", the tokens whose weights are edited, named as in `at`.
        basis: sweep its features in place of the site's units: an array `[rank, width]`, anything with `encode` and
            `decode`, such as an autoencoder of SAELens, or a dict of them by layer.
    """
    runner, items = prepare(model, pairs)
    network = runner.network
    patching = Patching(direction, replacement_of(runner, replace_with, source, seed), metric, seed, keys)
    require_choice("method", method, ESTIMATORS)
    grid = make_grid(
        sites_in_layers(runner, sites, layers, basis), as_at(at), patching, ESTIMATORS[method](steps), window
    )
    require_count("verify", verify, least=0)
    if verify and grid.estimator.is_exact:
        raise InputError('verify checks estimates. Use it with method="attribution" or "integrated".')
    if verify and patching.doses:
        raise InputError("verify ranks the cells of one edit. Give Add one scale.")
    grid.check(runner, items)

    def work(job: Job) -> Tables:
        ready = grid.prepared(runner, items)
        table = run_grid(job, ready, items)["table"]
        if job.finished:
            return job.finished
        top = _largest(table, grid, DESCRIBED) if basis is not None else []
        return {"table": _verified(job, ready, items, table, verify) if verify else table} | described(
            runner, texts_of(items), top
        )

    arguments = grid.arguments | {"verify": verify}
    cells = sum(grid.size(network, item) for item in items) * (len(patching.doses) or 1)
    facts = facts_of(runner, texts_of(items), grid.sites)
    shown = mark_edit(runner, items[0], patching, grid.sites, grid.at)
    return run_job(
        SweepResult, "sweep", runner, pairs_of(items), arguments, cells, work, job, ["features"], shown=shown, **facts
    )


def _largest(table: pd.DataFrame, grid: Grid, count: int) -> list[Site]:
    """The features of the largest cells."""
    top = by_size(means_with_inactive(*in_cells(table), ["effect"])).drop_duplicates(["site", "layer", "unit"])[:count]
    whole = {(place.name, place.layer): place for place in grid.sites}
    return [replace(whole[row.site, row.layer], unit=int(row.unit)) for row in top.itertuples()]


def _verified(job: Job, grid: Grid, items: Sequence[Aligned], table: pd.DataFrame, count: int) -> pd.DataFrame:
    rows, keys = in_cells(table)
    average = means if grid.sites[0].basis is None else means_with_inactive
    top = by_size(average(rows, keys, ["effect"]))[:count]
    labels = [*CELL, "paired_by"] if grid.anchor_cells else CELL
    chosen = rows.merge(top[keys], on=keys)[labels].drop_duplicates()
    exact = job.map("verify", partial(_exact, grid=grid, chosen=chosen), patching_chunks(items, lambda item: count))
    return table.merge(exact["table"], on=labels, how="left")


def _exact(runner: Runner, items: Sequence[Aligned], grid: Grid, chosen: pd.DataFrame) -> Tables:
    named = set(zip(chosen["site"], chosen["layer"], strict=True))
    wanted = wanted_for(place for place in grid.sites if (place.name, place.layer) in named)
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
