"""What do these sites carry together?"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Unpack

from interp.backend.sites import Site
from interp.engine.alignment import Aligned, At
from interp.engine.metrics import MetricChoice
from interp.engine.model import Model
from interp.engine.patching import Patching
from interp.engine.runner import Runner
from interp.errors import InputError
from interp.jobs.job import Job, JobOptions, run_job
from interp.probes.effects import measure_effects, patching_chunks
from interp.probes.inputs import PairSource, as_at, as_sites, prepare, records, with_columns
from interp.results.files import Tables
from interp.results.patch import PatchResult


def patch(
    model: Model,
    pairs: PairSource,
    sites: Site | str | Iterable[Site | str],
    *,
    at: At = "all",
    direction: str = "sufficiency",
    replace_with: str = "pair",
    metric: MetricChoice = None,
    seed: int = 0,
    **job: Unpack[JobOptions],
) -> PatchResult:
    """Patch all of `sites` at once. The options are those of `sweep`."""
    runner, items = prepare(model, pairs)
    chosen, at = as_sites(runner.network, sites), as_at(at)
    kinds, ats = {site.name for site in chosen}, {at if site.at is None else site.at for site in chosen}
    if "each" in ats:
        raise InputError('A joint patch is one cell, so it has no at="each". Use "all", or sweep.')
    patching = Patching(direction, replace_with, metric, seed)
    patching.check(items, kinds, ats)

    def work(job: Job) -> Tables:
        task = partial(_patch, patching=patching.prepared(runner, items, kinds, ats), sites=chosen, at=at)
        return job.map("table", task, patching_chunks(items, lambda item: 1))

    return run_job(
        PatchResult,
        "patch",
        runner,
        records(items),
        {"sites": chosen, "at": at} | patching.arguments,
        len(items),
        work,
        job,
    )


def _patch(runner: Runner, items: Sequence[Aligned], patching: Patching, sites: list[Site], at: At) -> Tables:
    targets = patching.targets(runner, items, {site.name for site in sites})
    table = measure_effects(runner, targets, ([target.patched(sites, at)] for target in targets))
    return {"table": with_columns(table, [item.pair for item in items])}
