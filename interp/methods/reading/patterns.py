"""Attention patterns of one text, as rows."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from interp.edits.alignment import Aligned
from interp.edits.metrics import tree_and_chains
from interp.engine.runner import Runner


def pattern_rows(
    runner: Runner, item: Aligned, side: str, heads: Mapping[int, Sequence[int]], most: int | None = None
) -> pd.DataFrame:
    """A row for each head, query and key; with `most`, of only so many last tokens. The `heads` go by layer."""
    labels = np.array(runner.tokenizer.labels(item.texts[side].encoded), dtype=object)
    run = runner.passes([tree_and_chains(item, side)[0]], [("pattern", layer) for layer in heads])[0]
    count, frames = min(len(labels), most or len(labels)), []
    for layer, units in heads.items():
        query, key = np.tile(np.tril_indices(count), len(units)) + len(labels) - count
        unit = np.repeat(units, len(query) // len(units))
        weight = run["pattern", layer].float().cpu().numpy()[query, unit, key].astype(float)
        columns = {"layer": layer, "unit": unit, "query": query, "key": key}
        frames.append(
            pd.DataFrame(columns | {"query_token": labels[query], "key_token": labels[key], "weight": weight})
        )
    return pd.concat(frames, ignore_index=True)
