"""Causal tracing (Meng et al. 2022) on the model-written facts that ship with interp."""

from pathlib import Path

import interp
from experiments.common import publish, single_model


def run(model: interp.Model, out: Path, draws: int = 3) -> None:
    facts = interp.datasets.facts()
    # One MLP or attention layer alone does little, so those are restored five layers at a time.
    for site, window in (("resid_post", 1), ("mlp_out", 5), ("attn_out", 5)):
        result = interp.trace(model, facts, site, window=window, draws=draws, out=out / site)
        cells = result.summary().query("span != 'prefix'")
        publish(out / "tables", site, cells.loc[cells.groupby(["span", "part"], sort=False)["effect"].idxmax()])
    print(f"Wrote {interp.report(out)}.")


if __name__ == "__main__":
    run(*single_model(__doc__, "tracing"))
