"""Do the sites that carry the difference on some items carry it on others?"""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Unpack

import pandas as pd

from interp.arguments import checked, listed
from interp.backend.network import Network
from interp.backend.sites import Site, as_at
from interp.edits.alignment import Aligned
from interp.edits.coders import basis_facts, describe_features, encoded_texts
from interp.edits.interventions import as_intervention
from interp.edits.options import At, MetricChoice, Replacing
from interp.edits.patching import DIRECTIONS, Patching
from interp.edits.source import Source
from interp.engine.selection import sites_in_layers
from interp.errors import InputError, InterpWarning, require_choice, require_count, warn
from interp.jobs.old import Job, JobOptions, run_job
from interp.methods.holding_out import warn_of_twins
from interp.methods.inputs import PATCHING_IDLE, PairSource, pairs_of, prepare
from interp.methods.marking import mark_edit
from interp.methods.patching.estimators import ESTIMATORS
from interp.methods.patching.feature_grid import make_grid
from interp.methods.patching.grid import Grid
from interp.methods.patching.grid_stage import patching_chunks, run_grid
from interp.methods.patching.held_out import HeldOutPatch, warn_of_missing_controls
from interp.methods.patching.inactive import with_inactive
from interp.methods.patching.localize_result import LocalizeResult
from interp.model import Model
from interp.results.edit_words import effect_sign
from interp.results.files import Tables
from interp.stats.folds import stable_folds
from interp.stats.statistics import group_means

PLACE = ["site", "layer", "unit"]
SMALLEST_GAP = 1e-6


@checked(direction=PATCHING_IDLE["direction"])
def localize(
    model: Model,
    pairs: PairSource,
    sites: str | Iterable[str] = ("attn_out", "mlp_out", "resid_post"),
    *,
    at: At = "last",
    k: int | Iterable[int] = (1, 3),
    direction: str | Iterable[str] = "necessity",
    layers: int | Iterable[int] | None = None,
    replace_with: Replacing = "pair",
    metric: MetricChoice = None,
    controls: int = 4,
    folds: int = 2,
    rank_by: str = "effect",
    rank_on: str = "all",
    method: str = "exact",
    seed: int = 0,
    interval: str = "t",
    source: Source | None = None,
    keys: At | None = None,
    basis: Any = None,
    **job: Unpack[JobOptions],
) -> LocalizeResult:
    """Rank each kind of site on some groups, and patch the top `k` together on the others.

    Sites are ranked one at a time, clean into corrupt; `direction` is that of the held-out patch.

    Args:
        controls: how many random sets of k other sites each group is also patched with.
        rank_by: the mean "effect", or the mean of each pair's own "recovery", which tiny gaps dominate.
        rank_on: "all" pairs, or the "first" of those that share an `item` column, as responses do.
        method: how to rank, as in `sweep`. The held-out patch is always exact.
        interval: "t", or the percentile "bootstrap" of the particle study, which is too narrow for few groups.
    """
    runner, items = prepare(model, pairs)
    network, ks, directions = runner.network, listed("k", k), listed("direction", direction)
    patching = Patching("sufficiency", as_intervention(runner, replace_with, source, seed), metric, seed, keys)
    require_choice("method", method, ESTIMATORS)
    grid = make_grid(sites_in_layers(runner, sites, layers, basis), as_at(at), patching, ESTIMATORS[method]())
    _check(grid, network, ks, directions)
    require_choice("rank_by", rank_by, ("effect", "recovery"))
    require_choice("rank_on", rank_on, ("all", "first"))
    require_choice("interval", interval, ("t", "bootstrap"))
    require_count("controls", controls, least=0)
    require_count("folds", folds, least=2)
    require_count("seed", seed, least=0)
    if rank_on == "first" and not any("item" in item.pair.extra for item in items):
        warn('rank_on= does nothing here: the pairs have no column "item".')
    grid.check(runner, items)
    if "necessity" in directions:
        # Positions are those of the patched run, which is then the clean one.
        with warnings.catch_warnings(action="ignore", category=InterpWarning):
            replace(grid, patching=replace(patching, direction="necessity")).check(runner, items)
    fold_of = stable_folds((item.pair.group for item in items), folds, seed)
    warn_of_twins(items, fold_of)
    rankers = _first_of_each(items) if rank_on == "first" else items
    ranking_cells = sum(grid.size(network, item) for item in rankers)
    cells = ranking_cells + len(items) * len(grid.kinds) * len(ks) * len(directions) * (1 + controls)

    bases = {(place.name, place.layer): place.basis for place in grid.sites if place.basis}

    def work(job: Job) -> Tables:
        ready = grid.prepared(runner, items)
        if job.finished:
            ranking = job.finished["ranking"]
        else:
            swept = run_grid(job, ready, rankers, "rank")["table"]
            swept = swept if basis is None else with_inactive(swept)
            ranking = _rank(swept, fold_of, rank_by, effect_sign({"metric": metric}))
        _require_effects(ranking, min(ks), max(ks))
        held_out = HeldOutPatch(ranking, fold_of, ks, grid.at, ready.patching, directions, controls, bases)
        chunks = patching_chunks(items, lambda item: held_out.cells_per_item)
        tables = job.map("table", held_out, chunks, check=held_out.spot_check())
        top = ranking[ranking["rank"] <= max(ks)].itertuples() if bases else ()
        chosen = [Site(row.site, row.layer, row.unit, basis=bases[row.site, row.layer]) for row in top]
        tables |= describe_features(runner, encoded_texts(items), chosen)
        return tables | {"ranking": ranking if method == "exact" else ranking.assign(estimate=method)}

    arguments = grid.arguments | {"k": ks, "direction": directions, "controls": controls, "folds": folds}
    arguments |= {"rank_by": rank_by, "rank_on": rank_on, "interval": interval}
    shown = mark_edit(runner, items[0], replace(patching, direction=directions[0]), grid.sites, grid.at)
    result = run_job(
        LocalizeResult,
        "localize",
        runner,
        pairs_of(items),
        arguments,
        cells,
        work,
        job,
        ["ranking", "features"],
        shown=shown,
        **basis_facts(runner, encoded_texts(items), grid.sites),
    )
    warn_of_missing_controls(result.table, controls)
    return result


def _check(grid: Grid, network: Network, ks: list[int], directions: list[str]) -> None:
    if grid.at == "each":
        raise InputError('Sites are chosen for all items alike, so there is no at="each". Use "all", "last" or a span.')
    if grid.patching.by_scale:
        raise InputError("Sites are ranked under one edit. Give Add one scale.")
    for direction in directions:
        require_choice("direction", direction, DIRECTIONS)
    for k in ks:
        require_count("k", k)
    for kind in sorted(grid.kinds):
        count = sum(
            network.shape(place)[0] if place.basis else network.units(kind, place.layer) or 1
            for place in grid.sites
            if place.name == kind
        )
        if max(ks) > count:
            raise InputError(f"k = {max(ks)} is more than the {count} {kind} sites there are.")


def _require_effects(ranking: pd.DataFrame, k: int, most: int) -> None:
    for (_, site), scores in ranking.groupby(["fold", "site"])["score"]:
        if len(scores) < most:
            raise InputError(f"k = {most} is more than the {len(scores)} features of {site} that are active.")
        if len(scores) > k and not scores.any():
            raise InputError(
                f"On one fold no {site} site has any effect, so there is nothing to rank. Do the texts differ "
                "at or before the patched tokens, and can these layers reach the tokens that are scored?"
            )


def _first_of_each(items: Sequence[Aligned]) -> list[Aligned]:
    return list({item.pair.extra.get("item", item.pair.id): item for item in reversed(items)}.values())[::-1]


def _rank(swept: pd.DataFrame, fold_of: Mapping[str, int], rank_by: str, sign: int) -> pd.DataFrame:
    """For each fold, the sites by their mean score over the other folds' groups. Ties go to the lower layer."""
    gap = (sign * (swept["metric_clean"] - swept["metric_corrupt"])).clip(lower=SMALLEST_GAP)
    if rank_by == "recovery" and len(flat := swept["id"][gap == SMALLEST_GAP].unique()):
        warn(
            f"{len(flat)} pairs, such as {flat[0]}, have no gap in favour of the clean side. Their effects are divided "
            f'by {SMALLEST_GAP:g}, as published, and so decide the ranking. rank_by="effect" does not have this fault.'
        )
    scores = group_means(
        swept.assign(score=sign * swept["effect"] / (gap if rank_by == "recovery" else 1)), PLACE, ["score"]
    )
    kinds = list(swept["site"].unique())
    rankings = []
    for fold in sorted(set(fold_of.values())):
        train = scores[scores["group"].map(fold_of) != fold]
        mean = train.groupby(PLACE, dropna=False)["score"].mean().reset_index().set_index("site").loc[kinds]
        for site, own in mean.groupby("site", sort=False):
            ranked = own.sort_values("score", ascending=False, kind="stable").reset_index(drop=True)
            rankings.append(ranked.assign(fold=fold, site=site, rank=ranked.index + 1))
    return pd.concat(rankings, ignore_index=True)[["fold", *PLACE, "score", "rank"]]
