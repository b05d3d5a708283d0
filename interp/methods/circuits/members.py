"""What a circuit is made of: edges or nodes, each perhaps at a place."""

from dataclasses import dataclass
from difflib import get_close_matches

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from interp.errors import InputError
from interp.methods.circuits.graph import Graph

# In `owners`: an edge of no member, and one that every circuit has.
OUTSIDE, ALWAYS = -2, -1
Kept = Bool[np.ndarray, " member"]


@dataclass(frozen=True, eq=False)
class Members:
    """`names` has a `sender`, for edges a `receiver`, and with places an `at`. `owners` gives each edge's member.

    A node is all the edges that it sends. The embedding is no node: a circuit of nodes always has it.
    """

    names: pd.DataFrame
    owners: Int[np.ndarray, "place sender receiver"]

    @classmethod
    def every(cls, graph: Graph, level: str) -> "Members":
        senders, receivers = np.nonzero(graph.edges)
        columns = {"sender": np.array(graph.senders)[senders], "receiver": np.array(graph.receivers)[receivers]}
        names = pd.DataFrame(columns if level == "edge" else {"sender": graph.senders[1:]})
        if len(graph.places) > 1:
            names = pd.concat([names.assign(at=place) for place in graph.places], ignore_index=True)
        return cls.named(graph, names)

    @classmethod
    def named(cls, graph: Graph, names: pd.DataFrame) -> "Members":
        """One whose `at` is empty is at every place."""
        senders = _numbers(graph.senders, names["sender"], "sender")
        owners = np.full((len(graph.places), *graph.edges.shape), OUTSIDE, dtype=np.int32)
        if "receiver" in names:
            receivers = _numbers(graph.receivers, names["receiver"], "receiver")
            if len(backwards := names[~graph.edges[senders, receivers]]):
                sender, receiver = backwards.iloc[0][["sender", "receiver"]]
                raise InputError(f"There is no edge {sender} → {receiver}: that receiver does not read that sender.")
        ats = names["at"].to_numpy(str) if "at" in names else np.full(len(names), "")
        for own, place in zip(owners, graph.places, strict=True):
            here = np.flatnonzero((ats == place) | (ats == ""))
            if len(twice := names.iloc[here][lambda rows: rows.duplicated(rows.columns.drop("at", errors="ignore"))]):
                raise InputError(f"The circuit has {' → '.join(twice.iloc[0].drop('at', errors='ignore'))} twice.")
            if "receiver" in names:
                own[senders[here], receivers[here]] = here
            else:
                own[0], own[senders[here]] = ALWAYS, here[:, None]
                own[~graph.edges] = OUTSIDE
        return cls(names.reset_index(drop=True), owners)

    def __len__(self) -> int:
        return len(self.names)

    def only(self, chosen: Int[np.ndarray, " member"]) -> Kept:
        kept = np.zeros(len(self), dtype=bool)
        kept[chosen] = True
        return kept

    def edges(self, kept: Kept, outside: bool = False) -> Bool[np.ndarray, "place sender receiver"]:
        """Of the members that are kept, and with `outside` of all else in the model too."""
        return np.append(kept, [outside, True])[self.owners]

    def alone(self, chosen: Int[np.ndarray, " member"]) -> Bool[np.ndarray, "place sender receiver"]:
        """The edges of these members. A circuit of nodes also has the embedding's, even if it is empty."""
        return self.edges(self.only(chosen))

    def random(self, graph: Graph, random: np.random.Generator) -> "Members":
        """Draw as many of the model's edges or nodes, at the same places."""
        free = Members.every(Graph(graph.runner), "edge" if "receiver" in self.names else "node").names
        ats, parts = self.names.get("at", pd.Series("", self.names.index)), []
        for at, count in ats.value_counts().sort_index().items():
            parts.append(drawn := free.sample(count, random_state=random).assign(at=at))
            free = free if at else free.drop(drawn.index)
        return Members.named(graph, pd.concat(parts)[self.names.columns])

    def summed(self, scores: np.ndarray) -> np.ndarray:
        """Give each member the sum of its edges' scores."""
        return np.bincount(self.owners[self.owners >= 0], scores[self.owners >= 0], len(self))

    def leading_somewhere(self, graph: Graph, kept: Kept) -> Kept:
        """Mark the members from which kept edges lead on to the logits. The others change nothing."""
        edges = self.edges(kept)
        useful = np.zeros((len(graph.places), len(graph.receivers)), dtype=bool)
        useful[:, -1] = True
        for receiver in reversed(range(len(graph.receivers) - 1)):
            sends = (edges[:, graph.feeds[receiver]] & useful[:, None]).any((1, 2))
            # Only a query and an MLP's input stay at their own token.
            useful[:, receiver] = sends if graph.receivers[receiver].startswith(("q.", "mlp.")) else sends.any()
        return self.summed(edges & useful[:, None]) > 0


def _numbers(known: list[str] | tuple[str, ...], names: pd.Series, kind: str) -> np.ndarray:
    if ((found := pd.Index(known).get_indexer(names)) < 0).any():
        near = get_close_matches(wrong := names[found < 0].iloc[0], known) or known[:3]
        raise InputError(
            f'This model has no {kind} "{wrong}". Is the circuit another model\'s? It has {", ".join(near)}, ….'
        )
    return found
