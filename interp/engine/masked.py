"""What a masked model can be asked: pseudo-log-likelihoods, and activations."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from interp.backend.encoder import Encoder, Passes
from interp.backend.lanes import lanes_on, side_by_side
from interp.backend.sites import Site
from interp.backend.tokenizer import Tokenizer
from interp.backend.unembedding import described
from interp.engine.batching import batches, keep_freed_memory, rows_that_fit
from interp.engine.cells import Activations, Scored, Wanted
from interp.engine.route import Route, locations_in
from interp.engine.routing import Routing
from interp.engine.trees import Tree

Done = TypeVar("Done")


class Masked:
    """The part of a route that reads and edits nothing. Texts of one length share a batch, so nothing is padded."""

    name = "masked"

    def __init__(self, encoder: Encoder, tokenizer: Tokenizer, fast: bool) -> None:
        self.encoder, self.tokenizer, self.fast = encoder, tokenizer, fast
        self.passes, self.rows = Passes(encoder, fast), rows_that_fit(encoder)
        keep_freed_memory()

    def _closed(self, ids: Sequence[int]) -> np.ndarray:
        return np.array([*ids, *self.encoder.closing_of(ids)])

    def _each(self, lengths: Sequence[int], run: Callable[[list[int]], Sequence[Done]]) -> list[Done]:
        """`run` gets the numbers of some texts of one length, and answers for each."""
        alike = defaultdict(list)
        for index, length in enumerate(lengths):
            alike[length].append(index)
        # A user's hook may be written for one text at a time.
        rows = 1 if self.encoder.is_hooked else self.rows
        parts = [part for length, own in alike.items() for part in batches(own, [length] * len(own), rows)]
        lanes = lanes_on(self.encoder.device) if self.fast else 1
        done = zip(parts, side_by_side(run, parts, lanes), strict=True)
        found = {index: own for part, answers in done for index, own in zip(part, answers, strict=True)}
        return [found[index] for index in range(len(lengths))]

    def logprobs(self, texts: Sequence[Scored], sets: Float[Tensor, "vocab set"] | None = None) -> list[Tensor]:
        """Each token is scored with it masked, and under the masking "word" with the rest of its word."""
        closed = [self._closed(text.ids) for text in texts]
        asked = []
        for number, text in enumerate(texts):
            by_word = self.encoder.masking == "word"
            words = (text.words or self.tokenizer.word_numbers(text.ids)) if by_word else range(len(text.ids))
            for position in range(text.start, text.stop):
                end = next((end for end in range(position, len(words)) if words[end] != words[position]), len(words))
                asked.append((number, position, end))

        def run(some: list[int]) -> Sequence[Tensor]:
            numbers, positions, ends = np.array([asked[index] for index in some]).T
            tokens = np.stack([closed[number] for number in numbers])
            places = np.arange(tokens.shape[1])
            masked = np.where((positions[:, None] <= places) & (places < ends[:, None]), self.encoder.mask, tokens)
            logits = self.passes.logits(masked, positions.tolist())
            rows, own = torch.as_tensor(
                np.stack([range(len(some)), tokens[range(len(some)), positions]]), device=logits.device
            )
            return described([logits], rows, own, sets).unbind()

        with self.passes.tapping([("logits", 0)]):
            found = self._each([len(closed[number]) for number, _, _ in asked], run)
        values = torch.stack(found) if found else torch.zeros(0, *([] if sets is None else [2 + sets.shape[1]]))
        return list(values.split([text.stop - text.start for text in texts]))

    def excerpts(self, trees: Sequence[Tree], nodes: Sequence[Sequence[int]], wanted: Wanted) -> list[Activations]:
        places = sorted(locations_in(self.encoder, wanted) - {("final", 0)})
        for place in places:
            self.encoder.require(Site(*place))
        closed = [self._closed(tree.tokens) for tree in trees]

        def run(some: list[int]) -> list[Activations]:
            found = self.passes.activations(np.stack([closed[index] for index in some]), places)
            kept: list[Activations] = [{site: {} for site, _ in found} for _ in some]
            for (site, layer), x in found.items():
                for own, index, text in zip(kept, some, x, strict=True):
                    own[site][layer] = text[list(nodes[index])]
            return kept

        with self.passes.tapping(places):
            return self._each(list(map(len, closed)), run)


class MaskedRouting(Routing):
    """There is one route, and nothing to try it against."""

    def new_call(self, rebuilt: bool, changed: bool) -> None:
        network: Any = self.network
        if changed:
            own_state = network.is_hooked or network.is_quantised or network.is_offloaded
            self._masked = Masked(network, self.tokenizer, fast=self.engine != "plain" and not own_state)

    @property
    def route(self) -> Route:
        return cast(Route, self._masked)

    def note_length(self, tokens: int) -> None:
        """No length changes the route."""

    def require(self, site: Site) -> None:
        self.network.require(site)
