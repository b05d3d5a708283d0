"""Indirect-object identification (Wang et al. 2022) on GPT-2: from layers to heads to paths to a circuit."""

from pathlib import Path

import interp
from experiments.common import publish, single_model

NAME_MOVERS = ["q.9.9", "q.9.6", "q.10.0"]


def run(model: interp.Model, out: Path) -> None:
    pairs = interp.datasets.ioi()
    steps = {
        "1-stream": lambda out: interp.sweep(model, pairs, "resid_pre", at="each", out=out),
        "2-heads": lambda out: interp.sweep(model, pairs, "head", at="all", out=out),
        "3-heads-estimated": lambda out: interp.sweep(model, pairs, "head", at="all", method="integrated", out=out),
        "4-neurons": lambda out: interp.sweep(
            model, pairs, "neuron", at="all", method="attribution", verify=10, out=out
        ),
        "5-direct": lambda out: interp.logit_attribution(model, pairs, out=out),
        "6-to-name-movers": lambda out: interp.path_patch(model, pairs, NAME_MOVERS, at="last", out=out),
    }
    for name, step in steps.items():
        summary = step(out / name).summary()
        publish(out / "tables", name, summary.sort_values("effect", key=abs, ascending=False)[:10])
    circuit = interp.circuit(model, pairs, out=out / "7-circuit")
    publish(out / "tables", "7-circuit", circuit.summary(), circuit.graph())
    circuit.to_json(out / "circuit.json")
    print(f"Wrote {interp.report(out)}.")


if __name__ == "__main__":
    run(*single_model(__doc__, "ioi"))
