"""The runs that check a circuit: whole, without some subsets, and with each member put in or taken out besides."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool

from interp.methods.circuits.graph import Graph
from interp.methods.circuits.members import Members
from interp.methods.circuits.rewiring import Wired, measured
from interp.seeds import stream

# For each pair, about so many runs go into minimality, unless the circuit is large.
USUAL_RUNS, FEWEST_SUBSETS, MOST_SUBSETS = 256, 2, 32
_CIRCUIT, _MODEL = -1, -2


def usual_subsets(members: int) -> int:
    return int(np.clip(USUAL_RUNS // members, FEWEST_SUBSETS, MOST_SUBSETS))


class _Circuit(NamedTuple):
    """`tried` are the members whose effects are measured."""

    members: Members
    tried: Sequence[int]


@dataclass(frozen=True, eq=False)
class Knockouts:
    """The first circuit is the given one, and the others are random. The first subset is empty."""

    circuits: Sequence[_Circuit]
    subsets: Bool[np.ndarray, "subset member"]

    @classmethod
    def drawn(cls, graph: Graph, members: Members, subsets: int, controls: int, seed: int) -> "Knockouts":
        circuits = [_Circuit(members, range(len(members)))]
        for number in range(controls):
            other = members.random(graph, stream(seed, "random circuit", number))
            # Only the smallest effect is wanted here, and no member has less than one that leads nowhere.
            dead = np.flatnonzero(~other.leading_somewhere(graph, np.ones(len(other), dtype=bool)))
            circuits.append(_Circuit(other, dead[:1].tolist() or range(len(other))))
        return cls(circuits, _subsets(len(members), subsets, stream(seed, "subsets")))

    def first_only(self) -> "Knockouts":
        """A few of the same rows, for a trial."""
        return replace(self, circuits=[self.circuits[0]._replace(tried=self.circuits[0].tried[:2])])

    @cached_property
    def _plan(self) -> pd.DataFrame:
        """A row a run. Its `part` is the circuit, the model, or the number of the member that is switched."""
        rows = [
            (number, subset, part)
            for number, circuit in enumerate(self.circuits)
            for subset in range(len(self.subsets))
            for part in (_CIRCUIT, _MODEL, *circuit.tried)
        ]
        return pd.DataFrame(rows, columns=["control", "subset", "part"])

    @property
    def runs(self) -> int:
        return 1 + len(self.subsets) * sum(2 + len(circuit.tried) for circuit in self.circuits)

    def rows(self, graph: Graph, pair: Wired) -> pd.DataFrame:
        """Each check's `effect`, in the metric's own unit, beside the pair's `gap`."""
        plan, runs = self._plan, self._plan.to_numpy()

        def edges(run: int) -> np.ndarray:
            if run == len(runs):
                return self.circuits[0].members.alone(np.arange(0))
            number, subset, part = runs[run]
            kept = ~self.subsets[subset] ^ (np.arange(self.subsets.shape[1]) == part)
            return self.circuits[number].members.edges(kept, outside=part == _MODEL)

        values, divergences = measured(graph, pair, range(self.runs), edges).T
        own = np.maximum.accumulate(np.where(plan["part"] == _CIRCUIT, plan.index, 0))
        differences = values[:-1] - values[own]
        was_kept = ~self.subsets[plan["subset"], plan["part"].clip(lower=0)] | (plan["part"] == _MODEL)
        is_whole = (plan["part"] == _CIRCUIT) & (plan["subset"] == 0)
        table = plan.assign(
            check=plan["part"].map({_CIRCUIT: "faithful", _MODEL: "complete"}).fillna("minimal"),
            member=plan["part"].where(plan["part"] >= 0).astype("Int64"),
            effect=np.where(is_whole, values[:-1] - values[-1], np.where(was_kept, -differences, differences)),
            gap=values[1] - values[-1],
            kl=np.where(is_whole, divergences[:-1], np.nan),
            empty_kl=np.where(is_whole, divergences[-1], np.nan),
        )
        columns = ["check", "control", "subset", "member", "effect", "gap", "kl", "empty_kl"]
        return table[is_whole | (plan["part"] != _CIRCUIT)][columns]

    def subsets_table(self) -> pd.DataFrame:
        return pd.DataFrame(np.argwhere(self.subsets), columns=["subset", "member"])


def _subsets(members: int, count: int, random: np.random.Generator) -> Bool[np.ndarray, "subset member"]:
    """Each member alone, if those are at most half. Then distinct ones of up to half of the members, more often few."""
    found = dict.fromkeys([(), *((own,) for own in range(members * (2 * members <= count)))])
    for _ in range(20 * count):
        if len(found) <= count:
            size = int(np.exp(random.uniform(0, np.log((members + 1) // 2 + 1))))
            found[tuple(sorted(random.choice(members, size, replace=False)))] = None
    return np.array([np.isin(range(members), own) for own in found])
