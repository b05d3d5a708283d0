"""The jobs of `localize` and `transfer`, which choose sites on some items and patch them on others.

`localize` ranks the sites on some folds, and patches the top k together on the remaining one. `transfer` runs that
second stage on other sets of pairs. Its sources are results of `localize`, or of `subspace`, whose directions it tries.
"""

import warnings
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product
from typing import Any, Self, get_args

import numpy as np
import pandas as pd

from interp.arguments import listed
from interp.backend.bases import Basis
from interp.backend.network import Network
from interp.backend.sites import Site
from interp.edits.alignment import Aligned, tokenise
from interp.edits.coders import basis_facts, encoded_texts
from interp.edits.interventions import NAMED_EDITS, as_intervention
from interp.edits.options import At, NamedMetric
from interp.edits.patching import Patching, Target, measure_effects, read_nodes
from interp.engine.plan import stays_at_its_token
from interp.engine.runner import Runner
from interp.engine.selection import as_sites
from interp.errors import InputError, InterpWarning, warn
from interp.jobs.job import Job, Stage, Stages, Task
from interp.loading import source_values
from interp.methods.inputs import as_pairs, pairs_of, runner_and_items, warn_of_twins, with_columns
from interp.methods.marking import mark_edit
from interp.methods.patching.estimators import ESTIMATORS
from interp.methods.patching.grid import Grid
from interp.methods.patching.grouping import SITE_COLUMNS, site_name, with_inactive
from interp.methods.patching.localize_result import LocalizeResult
from interp.methods.patching.options import Localize, Transfer
from interp.methods.patching.patch_result import SMALLEST_GAP
from interp.methods.patching.sweep import GridJob, make_grid, patching_chunks
from interp.methods.subspaces.subspace import CELLS_PER_SITE, CLEAN_INTO_CORRUPT, Interchanges
from interp.model import runner_of
from interp.results.base import Result
from interp.results.edit_words import effect_sign
from interp.results.files import Tables, in_memory
from interp.results.meta import digest, item_table
from interp.seeds import stream
from interp.stats.statistics import fold_by_name, group_means, stable_folds
from interp.stimuli.items import stimulus_key

# The arguments of `localize` that all sources must agree on, and that the transfer takes over.
SHARED_ARGUMENTS = ("sites", "at", "k", "direction", "replace_with", "metric", "seed", "keys")


@dataclass(frozen=True)
class HeldOutPatch:
    """Patches the top k sites, and random sets of k others. It gives a row for each item, kind, k and direction."""

    # For each fold, the sites from best to worst by the items outside that fold: `LocalizeResult.ranking`.
    ranking: pd.DataFrame
    fold_of: Mapping[str, int]
    # Each kind and layer that is ranked, with its basis if the units are features.
    sites: Sequence[Site]
    at: At
    patching: Patching
    ks: Sequence[int]
    directions: Sequence[str]
    # How many random sets each group gets.
    controls: int

    @cached_property
    def _bases(self) -> dict[tuple[str, int], Basis]:
        return {(site.name, site.layer): site.basis for site in self.sites if site.basis}

    @cached_property
    def _ranked(self) -> dict[tuple[int, str], list[tuple[int, int | None]]]:
        """By fold and kind, each site's layer and unit, in the order of the ranking."""
        ranked: dict[tuple[int, str], list[tuple[int, int | None]]] = {}
        for fold, kind, layer, unit in self.ranking[["fold", "site", "layer", "unit"]].itertuples(index=False):
            ranked.setdefault((fold, kind), []).append((int(layer), None if pd.isna(unit) else int(unit)))
        return ranked

    def spot_check(self) -> Self:
        """Give a copy that measures only a few of the same rows."""
        return replace(self, ks=self.ks[:1], directions=self.directions[:1])

    def __call__(self, runner: Runner, items: Sequence[Aligned]) -> Tables:
        kinds = list(self.ranking["site"].unique())
        wanted = {*kinds, *(basis.reads for basis in self._bases.values() if basis.reads)}
        tables = [
            self._effects(runner, kinds, replace(self.patching, direction=direction).targets(runner, items, wanted))
            for direction in self.directions
        ]
        return {"table": with_columns(pd.concat(tables, ignore_index=True), pairs_of(items))}

    def _effects(self, runner: Runner, kinds: list[str], targets: Sequence[Target]) -> pd.DataFrame:
        patching = targets[0].patching
        rows, cells, set_counts, error_cells = [], [], [], []
        for index, target in enumerate(targets):
            fold, item_cells, item_error_cells = self.fold_of[target.item.pair.group], [], []
            for kind, k in product(kinds, self.ks):
                top, *random_sets = self._site_sets(target, kind, k)
                item_cells += [target.patched(sites, self.at) for sites in (top, *random_sets)]
                set_counts.append(1 + len(random_sets))
                if errors := patching.left_out(top):
                    item_error_cells.append(target.patched(errors, self.at))
                layers, names = [site.layer for site in top], [str(site) for site in top]
                rows.append((index, kind, len(top), patching.direction, fold, layers, names))
            cells.append(item_cells)
            error_cells.append(item_error_cells)
        measured = measure_effects(runner, targets, cells)
        # Each row of the table has a run of rows in `measured`: that of its top sites, and then the random sets'.
        top_rows = np.cumsum([0, *set_counts[:-1]])
        table = pd.DataFrame(rows, columns=["index", "site", "k", "direction", "fold", "layers", "sites"])
        table = table.join(measured.drop(columns="index").take(top_rows).reset_index(drop=True))
        if sum(map(len, error_cells)) == len(table):
            table["error_effect"] = measure_effects(runner, targets, error_cells)["effect"]
        runs = np.split(measured["effect"].to_numpy(), top_rows[1:])
        return table.assign(random_effect=[effects[1:].mean() if len(effects) > 1 else np.nan for effects in runs])

    def _site_sets(self, target: Target, kind: str, k: int) -> list[list[Site]]:
        """Give the top k sites, and then the group's random sets of k others that can reach the metric."""
        item, patching = target.item, target.patching
        ranked = self._ranked[self.fold_of[item.pair.group], kind]
        edits_a_read_token = not set(patching.positions(item, self.at)).isdisjoint(read_nodes(item, patching.into))
        others = sorted(
            (layer, unit)
            for layer, unit in ranked[k:]
            if edits_a_read_token or not stays_at_its_token(kind, layer, target.network.n_layers)
        )
        sets = [ranked[:k]]
        if len(others) >= k:
            random = stream(patching.seed, "controls", item.pair.group, kind, k)
            for _ in range(self.controls):
                sets.append([others[index] for index in random.choice(len(others), k, replace=False)])
        return [
            [Site(kind, layer, unit, basis=self._bases.get((kind, layer))) for layer, unit in chosen] for chosen in sets
        ]


def _warn_of_missing_controls(table: pd.DataFrame, controls: int) -> None:
    missing = table[table["random_effect"].isna()]
    if controls and not missing.empty:
        site, k = missing.iloc[0][["site", "k"]]
        warn(f"Fewer than {k} other {site} sites can reach the metric, so random_effect is null for k = {k}.")


class LocalizeJob(GridJob):
    """Its grid is the sweep that ranks the sites."""

    other_tables = ("ranking", "features")

    def __init__(self, options: Localize) -> None:
        runner, items = runner_and_items(options.model, options.pairs)
        self.options = options
        self.ks, self.directions = listed("k", options.k), listed("direction", options.direction)
        grid = make_grid(runner, options, "sufficiency", ESTIMATORS[options.method])
        _require_rankable(grid, runner.network, max(self.ks))
        if options.rank_on == "first" and not any("item" in item.pair.extra for item in items):
            warn('rank_on= does nothing here: the pairs have no column "item".')
        super().__init__(runner, items, grid)
        if "necessity" in self.directions:
            # Positions are those of the patched run, which is then the clean one. Any warning has been given already.
            with warnings.catch_warnings(action="ignore", category=InterpWarning):
                replace(grid, patching=replace(grid.patching, direction="necessity")).check(runner, items)
        self.fold_of = stable_folds((item.pair.group for item in items), options.folds, options.seed)
        warn_of_twins(items, self.fold_of)
        self.ranked_on = items
        if options.rank_on == "first":
            # The pairs are ordered by each `item` value's last pair, which the chunks of saved folders depend on.
            firsts = {item.pair.extra.get("item", item.id): item for item in reversed(items)}
            self.ranked_on = list(reversed(firsts.values()))
        self.cells_per_item = len(grid.kinds) * len(self.ks) * len(self.directions) * (1 + options.controls)
        self.cells = self.count_grid_cells(self.ranked_on) + len(items) * self.cells_per_item
        self.arguments |= {"k": self.ks, "direction": self.directions}
        self.facts = basis_facts(runner, encoded_texts(items), grid.sites)
        patching = replace(grid.patching, direction=self.directions[0])
        self.marked_item = mark_edit(runner, items[0], patching, grid.sites, grid.at)

    def stages(self) -> Stages:
        grid = self.grid.prepared(self.runner, self.items)
        effects = (yield self.grid_stage("rank", grid, self.ranked_on))["table"]
        if self.options.basis is not None:
            effects = with_inactive(effects)
        ranking = rank_sites(effects, self.fold_of, self.options.rank_by, effect_sign({"metric": self.options.metric}))
        _require_effects(ranking, self.ks)
        tables = yield self._held_out_stage(ranking, grid.patching)
        if self.options.basis is not None:
            tables |= self.features_table(ranking[ranking["rank"] <= max(self.ks)])
        if not grid.estimator.is_exact:
            ranking = ranking.assign(estimate=grid.estimator.name)
        return tables | {"ranking": ranking}

    def _held_out_stage(self, ranking: pd.DataFrame, patching: Patching) -> Stage:
        sites, at, controls = self.grid.sites, self.grid.at, self.options.controls
        task = HeldOutPatch(ranking, self.fold_of, sites, at, patching, self.ks, self.directions, controls)
        chunks = patching_chunks(self.items, lambda item: self.cells_per_item)
        return Stage("table", task, chunks, check=task.spot_check())

    def stages_to_recheck(self, finished: Result) -> list[Stage]:
        return [self._held_out_stage(finished.tables["ranking"], self.grid.prepared(self.runner, self.items).patching)]

    def warn_about(self, result: Result) -> None:
        _warn_of_missing_controls(result.table, self.options.controls)


def _require_rankable(grid: Grid, network: Network, k: int) -> None:
    if grid.at == "each":
        raise InputError('Sites are chosen for all items alike, so there is no at="each". Use "all", "last" or a span.')
    if grid.patching.by_scale:
        raise InputError("Sites are ranked under one edit. Give Add one scale.")
    for kind in sorted(grid.kinds):
        sites = [site for site in grid.sites if site.name == kind]
        count = sum(site.basis.size if site.basis else network.units(kind, site.layer) or 1 for site in sites)
        if k > count:
            raise InputError(f"k = {k} is more than the {count} {kind} sites there are.")


def _require_effects(ranking: pd.DataFrame, ks: list[int]) -> None:
    for (_, kind), scores in ranking.groupby(["fold", "site"])["score"]:
        if len(scores) < max(ks):
            raise InputError(f"k = {max(ks)} is more than the {len(scores)} features of {kind} that are active.")
        if len(scores) > min(ks) and not scores.any():
            raise InputError(
                f"On one fold no {kind} site has any effect, so there is nothing to rank. Do the texts differ "
                "at or before the patched tokens, and can these layers reach the tokens that are scored?"
            )


def rank_sites(effects: pd.DataFrame, fold_of: Mapping[str, int], rank_by: str, sign: int) -> pd.DataFrame:
    """For each fold, rank each kind's sites by their mean score in the other folds. Ties go to the lower layer.

    `sign` is -1 for a metric that falls as the run comes closer to the clean one.
    """
    scores = sign * effects["effect"]
    if rank_by == "recovery":
        gaps = (sign * (effects["metric_clean"] - effects["metric_corrupt"])).clip(lower=SMALLEST_GAP)
        scores = scores / gaps
        if len(no_gap := effects["id"][gaps == SMALLEST_GAP].unique()):
            warn(
                f"{len(no_gap)} pairs, such as {no_gap[0]}, have no gap in favour of the clean side. Their effects are "
                f'divided by {SMALLEST_GAP:g}, as published, and so decide the ranking. rank_by="effect" does not have '
                "this fault."
            )
    by_group = group_means(effects.assign(score=scores), SITE_COLUMNS, ["score"])
    kinds, rankings = effects["site"].unique(), []
    for fold in sorted(set(fold_of.values())):
        other_folds = by_group[by_group["group"].map(fold_of) != fold]
        sites = other_folds.groupby(SITE_COLUMNS, dropna=False)["score"].mean().reset_index()
        for kind in kinds:
            of_kind = sites[sites["site"] == kind]
            ranked = of_kind.sort_values("score", ascending=False, kind="stable", ignore_index=True)
            rankings.append(ranked.assign(fold=fold, rank=ranked.index + 1))
    return pd.concat(rankings, ignore_index=True)[["fold", *SITE_COLUMNS, "score", "rank"]]


class TransferJob(Job):
    """A stage for each set of pairs, in which every source is tried."""

    other_tables = ("targets",)
    cells_per_item: int

    def __init__(self, options: Transfer) -> None:
        runner = runner_of(options.model)
        self.sources = options.found
        self.sets = {name: tokenise(runner, as_pairs(pairs)) for name, pairs in options.pairs.items()}
        self.items = [item for items in self.sets.values() for item in items]
        # Sets may share ids. The result lists one pair for each id, and the table "targets" has them all.
        pairs_by_id = {item.id: item.pair for items in reversed(self.sets.values()) for item in items}
        super().__init__(runner, list(pairs_by_id.values()))
        records = {name: [item.pair.record() for item in items] for name, items in self.sets.items()}
        self.arguments = {"pairs": {name: digest(repr(set_records)) for name, set_records in records.items()}}

    @abstractmethod
    def _tasks(self, set_name: str) -> tuple[Mapping[str, Task], Mapping[str, Task]]:
        """By source, give the tasks that try it on a set, and then the tasks that check their saved rows."""

    def _stage_by_set(self) -> Iterator[Stage]:
        for number, (name, items) in enumerate(self.sets.items()):
            task, check = (partial(_try_sources, tasks=tasks, set_name=name) for tasks in self._tasks(name))
            chunks = patching_chunks(items, lambda item: self.cells_per_item)
            yield Stage(f"table-{number}", task, chunks, check=check, trial_share=len(items) / len(self.items))

    def stages(self) -> Stages:
        tables = []
        for stage in self._stage_by_set():
            tables.append((yield stage)["table"])
        targets = [item_table(pairs_of(items)).assign(tried_on=name) for name, items in self.sets.items()]
        return {"table": pd.concat(tables, ignore_index=True), "targets": pd.concat(targets, ignore_index=True)}

    def stages_to_recheck(self, finished: Result) -> Iterator[Stage]:
        return self._stage_by_set()


def _try_sources(runner: Runner, items: Sequence[Aligned], tasks: Mapping[str, Task], set_name: str) -> Tables:
    tables = []
    for source_name, task in tasks.items():
        table = task(runner, items)["table"]
        table.insert(1, "found_on", source_name)
        table.insert(2, "tried_on", set_name)
        tables.append(table)
    return {"table": pd.concat(tables, ignore_index=True)}


class SiteTransferJob(TransferJob):
    def __init__(self, options: Transfer) -> None:
        self.settings = settings = _shared_settings(options)
        super().__init__(options)
        self.controls = settings["controls"] if options.controls is None else options.controls
        replace_with = settings["replace_with"] if options.replace_with is None else options.replace_with
        intervention = as_intervention(replace_with, source_values(self.runner, options.source), settings["seed"])
        metric = options.metric or settings["metric"]
        self.patching = Patching(settings["direction"][0], intervention, metric, settings["seed"], settings.get("keys"))
        self.sites = self._ranked_sites(options.basis)
        self.facts = basis_facts(self.runner, encoded_texts(self.items), self.sites)
        if any(source.provenance.bases != (self.facts["bases"] or {}) for source in self.sources.values()):
            raise InputError(
                "This is not the basis that the sites were found in, so their numbers mean other features."
            )
        self.folds = {}
        for set_name, items in self.sets.items():
            self.patching.check(self.runner, items, self.sites, settings["at"], swept=True)
            self.folds[set_name] = {name: _folds_in_source(source, items) for name, source in self.sources.items()}
        setting_count = len(settings["sites"]) * len(settings["k"]) * len(settings["direction"])
        self.cells_per_item = len(self.sources) * setting_count * (1 + self.controls)
        self.cells = self.cells_per_item * len(self.items)

        rankings = {name: source.tables["ranking"][SITE_COLUMNS] for name, source in self.sources.items()}
        self.arguments |= {
            **{name: settings.get(name) for name in SHARED_ARGUMENTS},
            "controls": self.controls,
            "metric": metric,
            **intervention.arguments,
            "interval": settings.get("interval", "t"),
            "found": {name: digest(ranking.to_csv()) for name, ranking in rankings.items()},
        }
        self.marked_item = mark_edit(self.runner, self.items[0], self.patching, self.sites, settings["at"])

    def _ranked_sites(self, basis: object) -> list[Site]:
        """Give each kind and layer that some source ranks. A model that lacks any of the ranked units is refused."""
        rankings = pd.concat([source.tables["ranking"] for source in self.sources.values()])
        last = rankings.sort_values(["layer", "unit"]).groupby("site").tail(1)
        as_sites(self.runner, [site_name(row) for _, row in last.iterrows()], basis)
        locations = sorted(set(zip(rankings["site"], rankings["layer"], strict=True)))
        return as_sites(self.runner, [Site(kind, layer) for kind, layer in locations], basis)

    def _tasks(self, set_name: str) -> tuple[Mapping[str, Task], Mapping[str, Task]]:
        at, ks, directions = (self.settings[name] for name in ("at", "k", "direction"))
        patching = self.patching.prepared(self.runner, self.sets[set_name], self.sites, at)
        tasks = {}
        for name, fold_of in self.folds[set_name].items():
            ranking = self.sources[name].tables["ranking"]
            tasks[name] = HeldOutPatch(ranking, fold_of, self.sites, at, patching, ks, directions, self.controls)
        return tasks, {name: task.spot_check() for name, task in tasks.items()}

    def warn_about(self, result: Result) -> None:
        _warn_of_missing_controls(result.table, self.controls)


def _shared_settings(options: Transfer) -> dict[str, Any]:
    """Give the arguments that the sites were found with. What a result cannot hold must be among the options."""
    if not options.found or not options.pairs:
        raise InputError('Name the sources and the targets, as in transfer(model, {"a": found}, {"b": pairs}).')
    for name, source in options.found.items():
        if source.partial:
            raise InputError(f'The source "{name}" is not a finished result of localize.')
    settings, *others = (source.arguments for source in options.found.values())
    for name in SHARED_ARGUMENTS:
        if any(other.get(name) != settings.get(name) for other in others):
            raise InputError(f"The sources were localised with different {name}, so they cannot be compared.")
    if options.metric is None and settings["metric"] not in (None, *get_args(NamedMetric)):
        raise InputError("The sites were found with a function as the metric. Pass it again as metric=.")
    if options.replace_with is None and settings["replace_with"] not in NAMED_EDITS:
        raise InputError("The sites were found with an edit of your own. Pass it again as replace_with=.")
    if options.source is None and settings.get("source"):
        raise InputError("The sites were found with a source. Pass it again as source=.")
    if options.basis is None and any(source.provenance.bases for source in options.found.values()):
        raise InputError("The sites were found among the features of a basis. Pass it again as basis=.")
    return settings


def _folds_in_source(source: Result, items: Sequence[Aligned]) -> dict[str, int]:
    """For each group that the source has seen, by its name or its texts, give the fold it was held out in."""
    fold_of = dict(zip(source.table["group"], source.table["fold"], strict=True))
    if isinstance(source, LocalizeResult):
        # The sites of any fold will do for a new group. A subspace has a basis from all its items for those.
        for group in {item.pair.group for item in items} - fold_of.keys():
            fold_of[group] = fold_by_name(group, source.arguments["folds"], source.arguments["seed"])
    fold_by_id = dict(zip(source.table["id"], source.table["fold"], strict=True))
    folds_by_texts: dict[str, set[int]] = {}
    for record in source.records():
        folds_by_texts.setdefault(stimulus_key(record), set()).add(fold_by_id[record["id"]])
    # Texts that the source has seen decide, whatever their group is called here.
    allowed: dict[str, set[int]] = {}
    for item in items:
        if folds := folds_by_texts.get(stimulus_key(item.pair.record())):
            group = item.pair.group
            allowed[group] = allowed.get(group, folds) & folds
            if not allowed[group]:
                raise InputError(
                    f'{item.where}: the group "{group}" has texts from several of the source\'s folds, so '
                    "no choice of sites was made without it. Group the pairs as they were there."
                )
    return fold_of | {group: min(folds) for group, folds in allowed.items() if fold_of.get(group) not in folds}


class SubspaceTransferJob(TransferJob):
    def __init__(self, options: Transfer) -> None:
        has_sites = any(isinstance(source, LocalizeResult) for source in options.found.values())
        for_sites = (options.controls, options.replace_with, options.source, options.basis)
        if has_sites or any(option is not None for option in for_sites):
            raise InputError("Subspaces are tried by themselves, with no controls=, replace_with=, source= or basis=.")
        is_unfit = any(source.partial or source.provenance.probe != "subspace" for source in options.found.values())
        if is_unfit or options.metric is not None or not options.pairs:
            raise InputError("Give finished results of subspace, at least one set of pairs, and no metric.")
        super().__init__(options)
        self.tasks: dict[str, dict[str, Task]] = {set_name: {} for set_name in self.sets}
        for name, source in self.sources.items():
            self.sites = as_sites(self.runner, source.arguments["sites"])
            if source.provenance.weights != self.runner.identity()["weights"]:
                raise InputError(
                    f'The subspaces of "{name}" are directions in {source.provenance.model}, which is another model.'
                )
            interchanges = Interchanges(self.sites, source.arguments["rank"], source.arguments["seed"])
            task = partial(interchanges.held_out_effects, bases=in_memory(source.arrays))
            for set_name, items in self.sets.items():
                CLEAN_INTO_CORRUPT.check(self.runner, items, self.sites, "last")
                self.tasks[set_name][name] = partial(task, fold_of=_folds_in_source(source, items))
        self.cells_per_item = CELLS_PER_SITE * sum(len(source.arguments["sites"]) for source in self.sources.values())
        self.cells = self.cells_per_item * len(self.items)

        bases = {name: [basis.tobytes() for basis in source.arrays.values()] for name, source in self.sources.items()}
        self.arguments["subspaces"] = {name: digest(repr(source_bases)) for name, source_bases in bases.items()}
        for option in ("method", "rank"):
            values = [str(source.arguments[option]) for source in self.sources.values()]
            self.arguments[option] = ", ".join(dict.fromkeys(values))
        self.marked_item = mark_edit(self.runner, self.items[0], CLEAN_INTO_CORRUPT, self.sites, "last")

    def _tasks(self, set_name: str) -> tuple[Mapping[str, Task], Mapping[str, Task]]:
        return self.tasks[set_name], self.tasks[set_name]
