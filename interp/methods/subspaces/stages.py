"""Measuring fitted subspaces as a stage of a job, on the pairs that they were fitted beside or on others."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import pandas as pd

from interp.edits.alignment import Aligned, tokenise
from interp.edits.options import MetricChoice
from interp.engine.runner import Runner
from interp.engine.selection import as_sites
from interp.errors import InputError
from interp.jobs.old import Job, JobOptions, run_job
from interp.methods.holding_out import folds_in_source
from interp.methods.inputs import PairSource, as_pairs, pairs_of, records
from interp.methods.marking import mark_edit
from interp.methods.patching.grid_stage import patching_chunks
from interp.methods.subspaces.interchange import CLEAN_INTO_CORRUPT, Interchanges
from interp.methods.subspaces.subspace_result import SubspaceResult
from interp.results.arrays import in_memory
from interp.results.files import Tables
from interp.results.meta import digest, item_table


def transfer_subspaces(
    runner: Runner,
    found: Mapping[str, SubspaceResult],
    pairs: Mapping[str, PairSource],
    metric: MetricChoice,
    options: JobOptions,
) -> SubspaceResult:
    if (
        metric is not None
        or not pairs
        or any(result.partial or result.meta["probe"] != "subspace" for result in found.values())
    ):
        raise InputError("Give finished results of subspace, at least one set of pairs, and no metric.")
    sets = {name: tokenise(runner, as_pairs(source)) for name, source in pairs.items()}
    tasks: dict[str, list[Any]] = {name: [] for name in sets}
    for source, result in found.items():
        arguments, bases = result.meta["arguments"], in_memory(result.arrays)
        sites = as_sites(runner, arguments["sites"])
        if result.meta["weights"] != runner.identity()["weights"]:
            raise InputError(
                f'The subspaces of "{source}" are directions in {result.meta["model"]}, which is another model.'
            )
        interchanges = Interchanges(sites, arguments["rank"], arguments["seed"])
        for name, items in sets.items():
            interchanges.check(runner, items)
            settings: dict[str, Any] = {
                "interchanges": interchanges,
                "bases": bases,
                "fold_of": folds_in_source(result, items, {}),
            }
            tasks[name].append(partial(_tried, **settings, found_on=source, tried_on=name))
    cells = 4 * sum(len(result.meta["arguments"]["sites"]) for result in found.values())
    total = sum(map(len, sets.values()))

    def work(job: Job) -> Tables:
        tables = [
            job.map(
                f"table-{number}",
                task := partial(_each, tasks=tasks[name]),
                patching_chunks(items, lambda _: cells),
                (task, len(items) / total),
            )["table"]
            for number, (name, items) in enumerate(sets.items())
        ]
        targets = [item_table(pairs_of(items)).assign(tried_on=name) for name, items in sets.items()]
        return job.finished or {
            "table": pd.concat(tables, ignore_index=True),
            "targets": pd.concat(targets, ignore_index=True),
        }

    arguments = {
        "subspaces": {
            name: digest(repr([own.tobytes() for own in result.arrays.values()])) for name, result in found.items()
        },
        "pairs": {name: digest(repr(records(items))) for name, items in sets.items()},
        **{
            key: ", ".join(dict.fromkeys(str(own.meta["arguments"][key]) for own in found.values()))
            for key in ("method", "rank")
        },
    }
    listing = list({item.id: item.pair for items in reversed(sets.values()) for item in items}.values())
    shown = mark_edit(runner, next(iter(sets.values()))[0], CLEAN_INTO_CORRUPT, sites, "last")
    return run_job(
        SubspaceResult, "transfer", runner, listing, arguments, cells * total, work, options, ["targets"], shown=shown
    )


def _each(runner: Runner, items: Sequence[Aligned], tasks: Sequence[Any]) -> Tables:
    return {"table": pd.concat([task(runner, items)["table"] for task in tasks], ignore_index=True)}


def _tried(
    runner: Runner, items: Sequence[Aligned], interchanges: Interchanges, found_on: str, tried_on: str, **settings: Any
) -> Tables:
    table = interchanges.held_out_effects(runner, items, **settings)["table"]
    table.insert(1, "found_on", found_on)
    table.insert(2, "tried_on", tried_on)
    return {"table": table}
