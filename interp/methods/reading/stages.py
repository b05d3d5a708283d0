"""Reading activations as a stage of a job."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from interp.edits.alignment import Aligned
from interp.engine.runner import Runner
from interp.jobs.chunks import chunked
from interp.methods.inputs import pairs_of, with_columns
from interp.methods.reading.activations import Reading
from interp.results import arrays
from interp.results.files import ARRAYS, Tables

CHUNK_TOKENS, CHUNK_NUMBERS = 3072, 1 << 23


def reading_chunks(runner: Runner, reading: Reading, items: Sequence[Aligned]) -> list[list[Aligned]]:
    width = sum(math.prod(reading.shape(runner, site)) for site in reading.sites)
    return chunked(
        items,
        (lambda item: len(item.texts[reading.side].ids), CHUNK_TOKENS),
        (lambda item: reading.rows(item) * width, CHUNK_NUMBERS),
    )


def collected(runner: Runner, items: Sequence[Aligned], reading: Reading) -> Tables:
    """The rows' labels, their vectors, and each item's mean norm and mean value, by which a folder is checked."""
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
