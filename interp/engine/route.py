"""What replay and whole passes both do."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import numpy as np
from jaxtyping import Float, Int
from torch import Tensor

from interp.backend.network import Network
from interp.backend.taps import Taps
from interp.engine.cells import Activations, Edit, Pass, Scored, Tail, Wanted
from interp.engine.decoding.decoders import Decoder
from interp.engine.plan import CellNumbers, Plan
from interp.engine.trees import Tree


class Route(Protocol):
    name: str
    # How many tokens a batch may hold.
    rows: int

    @property
    def lanes(self) -> int: ...

    def passes(self, trees: Sequence[Tree], wanted: Wanted, edits: Sequence[Edit] = ()) -> list[Pass]:
        """With `edits`, there is one tree."""

    def excerpts(self, trees: Sequence[Tree], nodes: Sequence[Sequence[int]], wanted: Wanted) -> list[Activations]:
        """Some activations at a few nodes of each tree. Nothing is cached."""

    def logprobs(self, texts: Sequence[Scored], sets: Float[Tensor, "vocab set"] | None = None) -> list[Tensor]:
        """For each text, its scored tokens as `unembedding.described` gives them. Nothing is cached."""

    def pick_logprobs(
        self, passes: Sequence[Pass], picks: Sequence[Sequence[tuple[int, int]]]
    ) -> list[Float[Tensor, " pick"]]:
        """Give, for each pass, the log-probability of each (node, next token)."""

    def measure(self, plan: Plan) -> Iterator[tuple[CellNumbers, Float[Tensor, " cell"]]]:
        """Every cell's metric, a batch at a time and in any order."""

    def measure_tails(
        self, tails: Sequence[Tail], taps: Callable[[Int[np.ndarray, " row"]], Taps], with_logits: bool
    ) -> tuple[Float[Tensor, " tail"], Sequence[Float[Tensor, "read vocab"]]]:
        """Each one's metric, and perhaps its logits, under taps that are made for each pass that this takes.

        They are told which rows it has, counted through the tails end to end. A node before its tail is -1.
        """

    def decoder(
        self,
        prompts: Sequence[Sequence[int]],
        owners: Sequence[int],
        most_steps: int,
        edits: Sequence[Edit] = (),
        step_edits: Sequence[Edit] = (),
    ) -> Decoder: ...


def locations_in(network: Network, wanted: Wanted) -> set[tuple[str, int]]:
    return {
        place
        for own in wanted
        for place in ([(own, layer) for layer in network.layers_with(own)] if isinstance(own, str) else [own])
    }
