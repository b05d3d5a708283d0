"""Do sites found on one set of pairs work on another?"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Unpack

import pandas as pd

from interp.arguments import checked
from interp.backend.sites import Site
from interp.edits.alignment import Aligned, tokenise
from interp.edits.coders import basis_facts, encoded_texts
from interp.edits.interventions import NAMED_EDITS, Intervention, as_intervention
from interp.edits.metrics import METRICS
from interp.edits.options import MetricChoice, Replacing
from interp.edits.patching import Patching
from interp.edits.source import Source
from interp.engine.runner import Runner
from interp.engine.selection import as_sites
from interp.errors import InputError, require_count
from interp.jobs.old import Job, JobOptions, run_job
from interp.methods.holding_out import folds_in_source
from interp.methods.inputs import PairSource, as_pairs, pairs_of, records
from interp.methods.marking import mark_edit
from interp.methods.patching.grid_stage import patching_chunks
from interp.methods.patching.held_out import HeldOutPatch, warn_of_missing_controls
from interp.methods.patching.localize_result import LocalizeResult, TransferResult
from interp.methods.subspaces.stages import transfer_subspaces
from interp.methods.subspaces.subspace_result import SubspaceResult
from interp.model import Model, runner_of
from interp.results.files import Tables
from interp.results.meta import digest, item_table
from interp.stats.folds import fold_by_name

SHARED = ("sites", "at", "k", "direction", "replace_with", "metric", "seed")


@checked()
def transfer(
    model: Model,
    found: Mapping[str, LocalizeResult | SubspaceResult],
    pairs: Mapping[str, PairSource],
    *,
    controls: int | None = None,
    metric: MetricChoice = None,
    replace_with: Replacing | None = None,
    source: Source | None = None,
    basis: Any = None,
    **job: Unpack[JobOptions],
) -> TransferResult | SubspaceResult:
    """Try the sites of each `localize` result, or the bases of each `subspace` result, on each named set of pairs.

    Only those carry over, with their settings; activations come from the pair being patched. A group that a source
    has seen gets what was chosen without it. `metric`, `replace_with`, `source` and `basis` are needed only if
    `localize` was given a function, an edit of your own, a source or a basis, which no result holds.
    """
    runner = runner_of(model)
    if subspaces := {name: own for name, own in found.items() if isinstance(own, SubspaceResult)}:
        if len(subspaces) < len(found) or any(own is not None for own in (controls, replace_with, source, basis)):
            raise InputError("Subspaces are tried by themselves, with no controls=, replace_with=, source= or basis=.")
        return transfer_subspaces(runner, subspaces, pairs, metric, job)
    return _of_sites(runner, found, pairs, controls, metric, replace_with, source, basis, job)


def _of_sites(
    runner: Runner,
    found: Mapping[str, Any],
    pairs: Mapping[str, PairSource],
    controls: int | None,
    metric: MetricChoice,
    replace_with: Replacing | None,
    source: Source | None,
    basis: Any,
    job: JobOptions,
) -> TransferResult:
    settings = _shared_settings(found, pairs)
    if metric is None and settings["metric"] not in (None, *METRICS):
        raise InputError("The sites were found with a function as the metric. Pass it again as metric=.")
    controls = settings["controls"] if controls is None else controls
    require_count("controls", controls, least=0)
    at, seed = settings["at"], settings["seed"]
    replacement = _replacement(runner, settings, replace_with, source)
    patching = Patching(settings["direction"][0], replacement, metric or settings["metric"], seed, settings.get("keys"))
    sets = {name: tokenise(runner, as_pairs(source)) for name, source in pairs.items()}
    if basis is None and any(result.meta.get("bases") for result in found.values()):
        raise InputError("The sites were found among the features of a basis. Pass it again as basis=.")
    for result in found.values():
        last = result.ranking.sort_values(["layer", "unit"]).groupby("site").tail(1)
        names = [f"{r.site}.{r.layer}" + ("" if pd.isna(r.unit) else f".{r.unit}") for r in last.itertuples()]
        as_sites(runner, names, basis)
    ranked = {
        place
        for result in found.values()
        for place in zip(result.ranking["site"], result.ranking["layer"], strict=True)
    }
    sites = as_sites(runner, [Site(*place) for place in sorted(ranked)], basis)
    bases = {(site.name, site.layer): site.basis for site in sites if site.basis}
    facts = basis_facts(runner, encoded_texts([item for items in sets.values() for item in items]), sites)
    if any(result.meta.get("bases") != facts["bases"] for result in found.values()):
        raise InputError("This is not the basis that the sites were found in, so their numbers mean other features.")
    for items in sets.values():
        patching.check(runner, items, sites, at, swept=True)
    total = sum(map(len, sets.values()))
    folds = {(source, name): _folds(found[source], sets[name]) for source in found for name in sets}

    def work(job: Job) -> Tables:
        tables = []
        for number, (name, items) in enumerate(sets.items()):
            ready = patching.prepared(runner, items, sites, at)
            sources = {
                source: HeldOutPatch(
                    result.ranking,
                    folds[source, name],
                    settings["k"],
                    at,
                    ready,
                    settings["direction"],
                    controls,
                    bases,
                )
                for source, result in found.items()
            }
            task = partial(_try, sources=sources, name=name)
            chunks = patching_chunks(items, lambda item: per_item)
            check = partial(task, sources={source: own.spot_check() for source, own in sources.items()})
            tables.append(job.map(f"table-{number}", task, chunks, (task, len(items) / total), check)["table"])
        targets = pd.concat(
            [item_table(pairs_of(items)).assign(tried_on=name) for name, items in sets.items()], ignore_index=True
        )
        return job.finished or {"table": pd.concat(tables, ignore_index=True), "targets": targets}

    per_item = len(found) * len(settings["sites"]) * len(settings["k"]) * len(settings["direction"]) * (1 + controls)
    arguments = {name: settings[name] for name in SHARED} | {"controls": controls, "metric": patching.metric}
    arguments |= {"keys": patching.keys} | replacement.arguments
    arguments["interval"] = settings.get("interval", "t")
    arguments["found"] = {
        name: digest(result.ranking[["site", "layer", "unit"]].to_csv()) for name, result in found.items()
    }
    arguments["pairs"] = {name: digest(repr(records(items))) for name, items in sets.items()}
    # Sets may share ids, and the table "targets" tells their pairs apart.
    listing = list({item.id: item.pair for items in reversed(sets.values()) for item in items}.values())
    shown = mark_edit(runner, next(iter(sets.values()))[0], patching, sites, at)
    tried = run_job(
        TransferResult,
        "transfer",
        runner,
        listing,
        arguments,
        per_item * total,
        work,
        job,
        ["targets"],
        shown=shown,
        **facts,
    )
    warn_of_missing_controls(tried.table, controls)
    return tried


def _replacement(
    runner: Runner, settings: Mapping[str, Any], replace_with: Replacing | None, source: Source | None
) -> Intervention:
    if replace_with is None and settings["replace_with"] not in NAMED_EDITS:
        raise InputError("The sites were found with an edit of your own. Pass it again as replace_with=.")
    if source is None and settings.get("source"):
        raise InputError("The sites were found with a source. Pass it again as source=.")
    return as_intervention(
        runner, settings["replace_with"] if replace_with is None else replace_with, source, settings["seed"]
    )


def _shared_settings(found: Mapping[str, LocalizeResult], pairs: Mapping[str, PairSource]) -> dict[str, Any]:
    if not (isinstance(found, Mapping) and isinstance(pairs, Mapping) and found and pairs):
        raise InputError('Name the sources and the targets, as in transfer(model, {"a": found}, {"b": pairs}).')
    for name, result in found.items():
        if not isinstance(result, LocalizeResult) or result.partial:
            raise InputError(f'The source "{name}" is not a finished result of localize.')
    first, *rest = (result.meta["arguments"] for result in found.values())
    if differing := [name for name in (*SHARED, "keys") if any(other.get(name) != first.get(name) for other in rest)]:
        raise InputError(f"The sources were localised with different {differing[0]}, so they cannot be compared.")
    return first


def _folds(source: LocalizeResult, items: Sequence[Aligned]) -> dict[str, int]:
    arguments = source.meta["arguments"]
    new = {item.pair.group: fold_by_name(item.pair.group, arguments["folds"], arguments["seed"]) for item in items}
    return folds_in_source(source, items, new)


def _try(runner: Runner, items: Sequence[Aligned], sources: Mapping[str, HeldOutPatch], name: str) -> Tables:
    tables = []
    for source, held_out in sources.items():
        table = held_out(runner, items)["table"]
        table.insert(1, "found_on", source)
        table.insert(2, "tried_on", name)
        tables.append(table)
    return {"table": pd.concat(tables, ignore_index=True)}
