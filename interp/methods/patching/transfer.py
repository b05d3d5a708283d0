"""The jobs of `transfer`, which tries what was chosen on some items on other sets of pairs.

Its sources are results of `localize`, whose top sites it patches, or of `subspace`, whose directions it tries.
"""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, get_args

import pandas as pd

from interp.backend.sites import Site
from interp.edits.alignment import Aligned
from interp.edits.coders import basis_facts, encoded_texts
from interp.edits.interventions import NAMED_EDITS, as_intervention
from interp.edits.options import NamedMetric
from interp.edits.patching import Patching
from interp.engine.runner import Runner
from interp.engine.selection import as_sites
from interp.errors import InputError
from interp.jobs.job import Job, Stage, Stages, Task
from interp.loading import source_values
from interp.methods.inputs import items_to_patch, pairs_of
from interp.methods.marking import mark_edit
from interp.methods.patching.grid_job import patching_chunks
from interp.methods.patching.grouping import SITE_COLUMNS, site_name
from interp.methods.patching.localize import HeldOutPatch, warn_of_missing_controls
from interp.methods.patching.localize_result import LocalizeResult
from interp.methods.patching.options import Transfer
from interp.methods.subspaces.subspace import CELLS_PER_SITE, CLEAN_INTO_CORRUPT, Interchanges
from interp.model import runner_of
from interp.results.base import Result
from interp.results.files import Tables, in_memory
from interp.results.meta import digest, item_table
from interp.stats.statistics import fold_by_name
from interp.stimuli.items import stimulus_key

# The arguments of `localize` that all sources must agree on, and that the transfer takes over.
SHARED_ARGUMENTS = ("sites", "at", "k", "direction", "replace_with", "metric", "seed", "keys")


class TransferJob(Job):
    """A stage for each set of pairs, in which every source is tried."""

    other_tables = ("targets",)
    cells_per_item: int

    def __init__(self, options: Transfer) -> None:
        runner = runner_of(options.model)
        self.sources = options.found
        metric = next((source.arguments.get("metric") for source in self.sources.values()), None)
        self.sets = {name: items_to_patch(runner, pairs, metric) for name, pairs in options.pairs.items()}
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
        warn_of_missing_controls(result.table, self.controls)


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
    if options.metric is None and settings["metric"] not in (None, "cosine", *get_args(NamedMetric)):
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
