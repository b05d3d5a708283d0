"""How close each estimate of a sweep comes to exact patching, on GPT-2's indirect objects, and what it costs.

Run it as `python -m benchmarks.estimates`. A cell is one layer and token, and its value is the mean over the pairs.
"""

import argparse
import time
from collections.abc import Sequence

import numpy as np
import pandas as pd

import interp

SITES = ("resid_pre", "attn_out", "mlp_out")
METHODS = ("attribution", "relevance", "integrated")


def agreement(model: interp.Model, pairs: interp.Pairs, methods: Sequence[str] = METHODS) -> pd.DataFrame:
    """Give Pearson's r and the relative error (L2) by site and method, with all layers and without the first."""
    effects, seconds = {}, {}
    for method in ("exact", *methods):
        start = time.process_time()
        result = interp.sweep(model, pairs, SITES, at="each", method=method)
        seconds[method] = time.process_time() - start
        effects[method] = result.table.groupby(["site", "layer", "position"])["effect"].mean()
    rows = []
    for site in SITES:
        for method in methods:
            row = {"site": site, "method": method, "cpu_seconds": seconds[method], "exact_seconds": seconds["exact"]}
            for suffix, first_layer in (("", 0), ("_after_layer_0", 1)):
                exact, estimated = (effects[name][site].loc[first_layer:].to_numpy() for name in ("exact", method))
                row[f"r{suffix}"] = np.corrcoef(estimated, exact)[0, 1]
                row[f"error{suffix}"] = np.linalg.norm(estimated - exact) / np.linalg.norm(exact)
            rows.append(row)
    return pd.DataFrame(rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=8)
    table = agreement(interp.load("openai-community/gpt2"), interp.datasets.ioi()[: parser.parse_args().pairs])
    print(table.round(3).to_string(index=False))
