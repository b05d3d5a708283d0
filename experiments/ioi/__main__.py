"""Indirect-object identification (Wang et al. 2022) on GPT-2: from layers to heads to paths to checked circuits."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import interp
from experiments.common import publish, single_model, stacked

# By role, the 26 heads of Wang et al.
PUBLISHED = {
    "name movers": "9.6 9.9 10.0",
    "backup name movers": "9.0 9.7 10.1 10.2 10.6 10.10 11.2 11.9",
    "negative name movers": "10.7 11.10",
    "S-inhibition": "7.3 7.9 8.6 8.10",
    "induction": "5.5 5.8 5.9 6.9",
    "duplicate token": "0.1 0.10 3.0",
    "previous token": "2.2 4.11",
}


@dataclass(frozen=True)
class Setting:
    heads: Sequence[str] = tuple(head for role in PUBLISHED.values() for head in role.split())
    train: int = 256
    test: int = 64
    # Of the test pairs, so many are used for the checks, which take a run for each member and subset.
    checked: int = 16
    edges: int = 200
    updates: int = 200


def heads_and_paths(model: interp.Model, setting: Setting, out: Path) -> None:
    pairs, name_movers = interp.datasets.ioi()[: setting.test], [f"q.{head}" for head in setting.heads[:3]]
    steps = {
        "1-stream": lambda out: interp.sweep(model, pairs, "resid_pre", at="each", out=out),
        "2-heads": lambda out: interp.sweep(model, pairs, "head", at="all", out=out),
        "3-heads-estimated": lambda out: interp.sweep(model, pairs, "head", at="all", method="integrated", out=out),
        "4-neurons": lambda out: interp.sweep(
            model, pairs, "neuron", at="all", method="attribution", verify=10, out=out
        ),
        "5-direct": lambda out: interp.logit_attribution(model, pairs, out=out),
        "6-to-name-movers": lambda out: interp.path_patch(model, pairs, name_movers, at="last", out=out),
    }
    for name, step in steps.items():
        summary = step(out / name).summary()
        publish(out / "tables", name, summary.sort_values("effect", key=abs, ascending=False)[:10])


def circuits(model: interp.Model, setting: Setting, out: Path) -> None:
    train, test = (
        interp.datasets.generated_ioi(setting.train),
        interp.datasets.generated_ioi(setting.test, split="test"),
    )
    kinds = {
        "attributed": {"edges": setting.edges},
        "learned": {"edges": setting.edges, "method": "learned", "updates": setting.updates},
        "placed": {"edges": setting.edges, "at": ["edit", "last"]},
        "nodes": {"nodes": len(setting.heads), "level": "node"},
    }
    found = {
        name: interp.circuit(model, train, held_out=test, **options, out=out / f"7-{name}")
        for name, options in kinds.items()
    }
    for name, result in found.items():
        publish(out / "tables", f"7-{name}", result.summary(), result.graph(setting.edges))
    publish(out / "tables", "7-areas", stacked("circuit", {name: result.areas() for name, result in found.items()}))
    publish(out / "tables", "7-overlap", found["learned"].overlap(found["attributed"], setting.edges))
    exported = found["learned"].to_mib(out / "learned.json", setting.edges)
    # As in the paper, every MLP is kept.
    published = [*(f"head.{head}" for head in setting.heads), *(f"mlp.{layer}" for layer in range(model.n_layers))]
    checks = {
        name: interp.check_circuit(model, test[: setting.checked], members, out=out / f"8-check-{name}")
        for name, members in (("learned", exported), ("published", published))
    }
    publish(out / "tables", "8-checks", interp.combine(checks, "circuit").summary())
    publish(out / "tables", "8-overlap", checks["learned"].overlap(published))


def run(model: interp.Model, out: Path, setting: Setting | None = None) -> None:
    heads_and_paths(model, setting or Setting(), out)
    circuits(model, setting or Setting(), out)
    print(f"Wrote {interp.report(out)}.")


if __name__ == "__main__":
    run(*single_model(__doc__, "ioi"))
