"""What do these sites carry together?"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, Unpack

import pandas as pd

from interp.arguments import checked
from interp.backend.sites import Site, as_at
from interp.edits.alignment import Aligned
from interp.edits.coders import described, facts_of, texts_of
from interp.edits.effects import joint_effects
from interp.edits.options import At, MetricChoice, Replacing
from interp.edits.patching import Patching, Target, at_each_dose, ats_of, wanted_for
from interp.edits.replacements import replacement_of
from interp.edits.source import Source
from interp.engine.cells import Cells
from interp.engine.runner import Runner
from interp.engine.selection import as_sites
from interp.errors import InputError, require_count
from interp.jobs.job import Job, JobOptions, run_job
from interp.methods.inputs import AT_IDLE, PATCHING_IDLE, PairSource, pairs_of, prepare, with_columns
from interp.methods.marking import mark_edit
from interp.methods.patching.grid_stage import patching_chunks
from interp.methods.patching.patch_result import PatchResult
from interp.model import Model
from interp.results.files import Tables
from interp.stimuli.pairs import SIDES

RUNS = ("clean", "corrupt", "patched")


@checked(**PATCHING_IDLE, at=AT_IDLE)
def patch(
    model: Model,
    pairs: PairSource,
    sites: Site | str | Iterable[Site | str],
    *,
    at: At = "all",
    direction: str = "sufficiency",
    replace_with: Replacing = "pair",
    metric: MetricChoice = None,
    next_tokens: int = 0,
    seed: int = 0,
    source: Source | None = None,
    basis: Any = None,
    **job: Unpack[JobOptions],
) -> PatchResult:
    """Patch all of `sites` at once. The options are those of `sweep`.

    `next_tokens` lists so many of the likeliest next tokens in each run, as the result's `next_tokens`.
    """
    require_count("next_tokens", next_tokens, least=0)
    runner, items = prepare(model, pairs)
    chosen, at = as_sites(runner, sites, basis), as_at(at)
    ats = ats_of(chosen, at)
    if "each" in ats:
        raise InputError('A joint patch is one cell, so it has no at="each". Use "all", or sweep.')
    patching = Patching(direction, replacement_of(runner, replace_with, source, seed), metric, seed)
    patching.check(runner, items, chosen, at)

    def work(job: Job) -> Tables:
        ready = patching.prepared(runner, items, chosen, at)
        task = partial(_patch, patching=ready, sites=chosen, at=at, next_tokens=next_tokens)
        return job.map("table", task, patching_chunks(items, lambda item: 1)) | described(
            runner, texts_of(items), chosen
        )

    arguments = {"sites": chosen, "at": at, "next_tokens": next_tokens} | patching.arguments
    shown = mark_edit(runner, items[0], patching, chosen, at)
    return run_job(
        PatchResult,
        "patch",
        runner,
        pairs_of(items),
        arguments,
        len(items) * (len(patching.doses) or 1),
        work,
        job,
        ["features", "next_tokens"] if next_tokens else ["features"],
        shown=shown,
        **facts_of(runner, texts_of(items), chosen),
    )


def _patch(
    runner: Runner, items: Sequence[Aligned], patching: Patching, sites: list[Site], at: At, next_tokens: int
) -> Tables:
    targets = patching.targets(runner, items, wanted_for(sites))

    def effects(targets: Sequence[Target]) -> pd.DataFrame:
        return joint_effects(runner, targets, sites, lambda target, chosen: target.patched(chosen, at))

    def likeliest(targets: Sequence[Target]) -> pd.DataFrame:
        rows = [
            (index, run, *entry)
            for index, target in enumerate(targets)
            for run, side, cell in zip(
                RUNS, [*SIDES, patching.into], [*target.baselines(), target.patched(sites, at)], strict=True
            )
            for entry in _likeliest(runner, cell, target.item.last(side), next_tokens)
        ]
        return pd.DataFrame(rows, columns=["index", "run", "rank", "token", "probability"])

    tables = {"table": at_each_dose(targets, effects)}
    if next_tokens:
        tables["next_tokens"] = at_each_dose(targets, likeliest)
    return {name: with_columns(table, [item.pair for item in items]) for name, table in tables.items()}


def _likeliest(runner: Runner, cell: Cells, node: int, count: int) -> list[tuple[int, str, float]]:
    """List the likeliest tokens after this node of the cell's run."""
    probabilities = runner.logits(cell.base, [node], cell.edits)[0].softmax(-1)
    values, tokens = (part.tolist() for part in probabilities.topk(min(count, len(probabilities))))
    return list(zip(range(1, count + 1), map(runner.tokenizer.label, tokens), values, strict=False))
