"""What are the activations?"""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Unpack

import numpy as np
import pandas as pd

from interp.arguments import checked
from interp.backend.sites import as_at
from interp.engine.model import Model, runner_of
from interp.engine.runner import Runner
from interp.engine.selection import Sites, sites_or_kinds
from interp.errors import require_choice
from interp.interventions.alignment import Aligned, At
from interp.interventions.inputs import PairSource, as_items, pairs_of, with_columns
from interp.interventions.reading import Reading
from interp.jobs.chunks import chunked
from interp.jobs.job import Job, JobOptions, run_job
from interp.results import arrays
from interp.results.collect import CollectResult
from interp.results.files import ARRAYS, Tables

CHUNK_TOKENS, CHUNK_NUMBERS = 3072, 1 << 23


@checked()
def collect(
    model: Model,
    items: PairSource,
    sites: Sites = "resid_post",
    *,
    at: At = "last",
    layers: int | Iterable[int] | None = None,
    pool: str | None = None,
    side: str = "clean",
    **job: Unpack[JobOptions],
) -> CollectResult:
    """The activations at some tokens of each item. With `out=` they go to disk, and need not fit in memory.

    Args:
        items: texts, lists of token ids, pairs or prompts, or a file of them.
        sites: kinds of site, in each of `layers`, or single ones, such as "head.9.9".
        at: the tokens, as in `sweep`. The "last" of a bare text is its last token.
        pool: "mean" gives one row an item, in place of one a token.
    """
    runner = runner_of(model)
    if pool is not None:
        require_choice("pool", pool, ("mean",))
    reading = Reading(sites_or_kinds(runner, sites, layers), as_at(at), side, pool is not None)
    read = reading.items(runner, as_items(items))
    width = sum(math.prod(reading.shape(runner, site)) for site in reading.sites)
    chunks = chunked(
        read,
        (lambda item: len(item.texts[side].ids), CHUNK_TOKENS),
        (lambda item: reading.rows(item) * width, CHUNK_NUMBERS),
    )

    def work(job: Job) -> Tables:
        return job.map("table", partial(_collect, reading=reading), chunks)

    arguments = {"sites": reading.sites, "at": reading.at, "pool": pool, "side": side}
    cells = sum(map(reading.rows, read)) + len(read) * len(reading.sites)
    return run_job(CollectResult, "collect", runner, pairs_of(read), arguments, cells, work, job, ["norms", ARRAYS])


def _collect(runner: Runner, items: Sequence[Aligned], reading: Reading) -> Tables:
    found = {site: own.cpu().numpy() for site, own in reading.vectors(runner, items).items()}
    table = reading.labels(runner, items)
    owners, counts = table["index"].to_numpy(), np.bincount(table["index"])
    norms = [
        pd.DataFrame(
            {
                "index": range(len(items)),
                "site": site.name,
                "layer": site.layer,
                "unit": pd.array([site.unit] * len(items), dtype="Int64"),
                "norm": np.bincount(owners, np.linalg.norm(rows := own.reshape(len(own), -1), axis=1)) / counts,
                "mean": np.bincount(owners, rows.mean(1)) / counts,
            }
        )
        for site, own in found.items()
    ]
    by_item = pd.concat(norms, ignore_index=True).sort_values("index", kind="stable", ignore_index=True)
    return {
        "table": with_columns(table, pairs_of(items)),
        "norms": with_columns(by_item, pairs_of(items), extra=False),
        ARRAYS: arrays.packed({str(site): own for site, own in found.items()}),
    }
