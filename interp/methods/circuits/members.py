"""What a circuit is made of.

A *member* is an edge, or at the level of nodes a whole head or MLP, which stands for all the edges that it sends. Where
there are places, a member is at one of them. The embedding is no node: a circuit of nodes always has its edges.
"""

from dataclasses import dataclass
from difflib import get_close_matches
from typing import Self

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from interp.errors import InputError
from interp.methods.circuits.graph import Graph

# In place of a member's number: the edge belongs to no member, or it is in every circuit.
OUTSIDE, ALWAYS = -2, -1


@dataclass(frozen=True, eq=False)
class Members:
    """`names` has a row for each member: its `sender`, for an edge its `receiver`, and with places its `at`."""

    names: pd.DataFrame
    member_of_edge: Int[np.ndarray, "place sender receiver"]

    @classmethod
    def all_in(cls, graph: Graph, level: str) -> Self:
        names = _all_names(graph, level)
        if graph.at:
            names = pd.concat([names.assign(at=place) for place in graph.places], ignore_index=True)
        return cls.from_names(graph, names)

    @classmethod
    def from_names(cls, graph: Graph, names: pd.DataFrame) -> Self:
        """Find the members in the graph. One whose `at` is empty is at every place."""
        senders = _indices(graph.senders, names["sender"], "sender")
        if "receiver" in names:
            receivers = _indices(graph.receivers, names["receiver"], "receiver")
            backwards = names[~graph.edges[senders, receivers]]
            if len(backwards):
                sender, receiver = backwards.iloc[0][["sender", "receiver"]]
                raise InputError(f"There is no edge {sender} → {receiver}: that receiver does not read that sender.")
        ats = names["at"].to_numpy(str) if "at" in names else np.full(len(names), "")
        member_of_edge = np.full((len(graph.places), *graph.edges.shape), OUTSIDE, dtype=np.int32)
        for matrix, place in zip(member_of_edge, graph.places, strict=True):
            here = np.flatnonzero((ats == place) | (ats == ""))
            ends = names.iloc[here].drop(columns="at", errors="ignore")
            if ends.duplicated().any():
                raise InputError(f"The circuit has {' → '.join(ends[ends.duplicated()].iloc[0])} twice.")
            if "receiver" in names:
                matrix[senders[here], receivers[here]] = here
            else:
                matrix[0] = ALWAYS
                matrix[senders[here]] = here[:, None]
                matrix[~graph.edges] = OUTSIDE
        return cls(names.reset_index(drop=True), member_of_edge)

    def __len__(self) -> int:
        return len(self.names)

    @property
    def level(self) -> str:
        return "edge" if "receiver" in self.names else "node"

    def mask(self, chosen: Int[np.ndarray, " chosen"]) -> Bool[np.ndarray, " member"]:
        kept = np.zeros(len(self), dtype=bool)
        kept[chosen] = True
        return kept

    def edges(
        self, kept: Bool[np.ndarray, " member"], outside: bool = False
    ) -> Bool[np.ndarray, "place sender receiver"]:
        """Mark the edges of the members that are kept, and with `outside` also those that belong to no member."""
        # OUTSIDE and ALWAYS index the last two entries.
        return np.append(kept, [outside, True])[self.member_of_edge]

    def edges_of(self, chosen: Int[np.ndarray, " chosen"]) -> Bool[np.ndarray, "place sender receiver"]:
        return self.edges(self.mask(chosen))

    def random_like(self, graph: Graph, random: np.random.Generator) -> Self:
        """Draw as many of the model's edges or nodes, at the same places."""
        available, parts = _all_names(graph, self.level), []
        ats = self.names.get("at", pd.Series("", self.names.index))
        for at, count in ats.value_counts().sort_index().items():
            drawn = available.sample(count, random_state=random)
            parts.append(drawn.assign(at=at))
            if at == "":
                # These are at every place, so no place can have them again.
                available = available.drop(drawn.index)
        return self.from_names(graph, pd.concat(parts)[self.names.columns])

    def sum_scores(self, scores: Float[np.ndarray, "place sender receiver"]) -> Float[np.ndarray, " member"]:
        has_member = self.member_of_edge >= 0
        return np.bincount(self.member_of_edge[has_member], scores[has_member], len(self))

    def reach_logits(self, graph: Graph, kept: Bool[np.ndarray, " member"]) -> Bool[np.ndarray, " member"]:
        """Mark the kept members that have a path of kept edges to the logits. The others change nothing."""
        edges = self.edges(kept)
        # Whether a receiver has such a path, at each place. The last receiver is the logits.
        reaches = np.zeros((len(graph.places), len(graph.receivers)), dtype=bool)
        reaches[:, -1] = True
        for receiver in reversed(range(len(graph.receivers) - 1)):
            by_place = (edges[:, graph.feeds[receiver]] & reaches[:, None]).any((1, 2))
            # A query and an MLP's input act only on their own token. A key or a value is read from other places too.
            is_local = graph.receivers[receiver].startswith(("q.", "mlp."))
            reaches[:, receiver] = by_place if is_local else by_place.any()
        return self.sum_scores(edges & reaches[:, None]) > 0


def _all_names(graph: Graph, level: str) -> pd.DataFrame:
    if level == "node":
        return pd.DataFrame({"sender": graph.senders[1:]})
    senders, receivers = np.nonzero(graph.edges)
    return pd.DataFrame({"sender": np.array(graph.senders)[senders], "receiver": np.array(graph.receivers)[receivers]})


def _indices(known: list[str], names: pd.Series, role: str) -> Int[np.ndarray, " name"]:
    indices = pd.Index(known).get_indexer(names)
    if (indices < 0).any():
        unknown = names[indices < 0].iloc[0]
        near = get_close_matches(unknown, known) or known[:3]
        raise InputError(
            f'This model has no {role} "{unknown}". Is the circuit another model\'s? It has {", ".join(near)}, ….'
        )
    return indices
