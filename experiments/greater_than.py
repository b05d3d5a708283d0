"""The greater-than task (Hanna et al. 2023): after "from the year 1742 to the year 17", which endings are likely?"""

from pathlib import Path

import interp
from experiments.common import publish, single_model

STARTS = {
    "war": 1732,
    "voyage": 1743,
    "dynasty": 1727,
    "siege": 1761,
    "reign": 1718,
    "feud": 1754,
    "drought": 1772,
    "trial": 1736,
}


def pairs() -> interp.Pairs:
    """The corrupt text starts in 1701, after which nearly every ending is possible."""
    rows = [
        {
            "id": noun,
            "clean": f"The {noun} lasted from the year {year} to the year 17",
            "corrupt": f"The {noun} lasted from the year 1701 to the year 17",
            "answer": [f"{end:02}" for end in range(year % 100 + 1, 100)],
            "foil": [f"{end:02}" for end in range(year % 100 + 1)],
        }
        for noun, year in STARTS.items()
    ]
    return interp.read_pairs(rows, join="")


def run(model: interp.Model, out: Path) -> None:
    result = interp.sweep(model, pairs(), ["head", "mlp_out"], at="last", metric="prob_diff", out=out / "sweep")
    publish(out / "tables", "largest", result.summary().sort_values("effect", key=abs, ascending=False)[:10])
    print(f"Wrote {interp.report(out)}.")


if __name__ == "__main__":
    run(*single_model(__doc__, "greater-than"))
