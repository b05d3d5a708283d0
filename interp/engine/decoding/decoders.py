"""Decoders give the next token's logits a step at a time, for many rows. Each row is one text in the making."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from interp.backend.attention import StepAttention
from interp.backend.bridge_network import next_logits
from interp.backend.network import Network
from interp.backend.stack import Stack
from interp.backend.taps import Taps
from interp.engine.cells import Edit, Pass, edit_taps
from interp.errors import InputError


class Prompts(NamedTuple):
    """Row i continues `texts[text_of_row[i]]`. The `edits` are made in it, and the `step_edits` at every new token."""

    texts: Sequence[Sequence[int]]
    text_of_row: Sequence[int]
    most_steps: int
    edits: Sequence[Edit]
    step_edits: Sequence[Edit]

    def step_taps(self, n_rows: int) -> Taps:
        return edit_taps(edit.repeated(range(n_rows)) for edit in self.step_edits)


class Decoder(ABC):
    @abstractmethod
    def first(self) -> Float[Tensor, "row vocab"]:
        """Give the logits after each row's prompt."""

    @abstractmethod
    def step(self, parents: Sequence[int], tokens: Sequence[int]) -> Float[Tensor, "row vocab"]:
        """Make row i the text of row `parents[i]` followed by `tokens[i]`, and give the logits after it."""

    def finish(self) -> None:
        """Raise Uncacheable if the decoding must be done again. The other two methods may raise it too."""
        return


class Uncacheable(Exception):
    """Steps with a key-value cache do not give what whole passes do."""


def logits_agree(network: Network, logits: Float[Tensor, "read vocab"], expected: Float[Tensor, "read vocab"]) -> bool:
    """Whether two ways to the same logits differ by no more than rounding."""
    spread = (expected - expected.mean(-1, keepdim=True)).abs().max()
    error = (logits.log_softmax(-1) - expected.log_softmax(-1)).abs().max()
    return bool(error <= spread * (0.1 if network.is_coarse else 1e-4))


class ReplayDecoder(Decoder):
    """Runs each prompt once and each new token once."""

    def __init__(self, stack: Stack, passes: Sequence[Pass], prompts: Prompts) -> None:
        self._stack, self._prompts = stack, prompts
        self._finals = torch.stack([run.final[-1] for run in passes])
        pasts = [(run.activations, len(run.tree)) for run in passes]
        self._attention = StepAttention(pasts, prompts.text_of_row, prompts.most_steps)

    def first(self) -> Float[Tensor, "row vocab"]:
        return self._stack.unembedding.logits(self._finals)[self._attention.prompt_of_row.tolist()]

    def step(self, parents: Sequence[int], tokens: Sequence[int]) -> Float[Tensor, "row vocab"]:
        self._attention.continue_from(parents)
        taps = self._prompts.step_taps(len(tokens))
        final = self._stack.forward(np.array(tokens), self._attention.positions, self._attention, taps, {})
        return self._stack.unembedding.logits(final)


class UncachedDecoder(Decoder):
    """Runs every row's whole text again at each step. `last_logits` gets the texts and how many tokens are new."""

    def __init__(self, last_logits: Callable[[Sequence[Sequence[int]], int], Tensor], prompts: Prompts) -> None:
        self.last_logits = last_logits
        self.texts = [tuple(prompts.texts[number]) for number in prompts.text_of_row]
        self.steps = 0

    def first(self) -> Float[Tensor, "row vocab"]:
        rows = {text: row for row, text in enumerate(dict.fromkeys(self.texts))}
        return self.last_logits(list(rows), self.steps)[[rows[text] for text in self.texts]]

    def extend(self, parents: Sequence[int], tokens: Sequence[int]) -> None:
        self.texts = [(*self.texts[parent], token) for parent, token in zip(parents, tokens, strict=True)]
        self.steps += 1

    def step(self, parents: Sequence[int], tokens: Sequence[int]) -> Float[Tensor, "row vocab"]:
        self.extend(parents, tokens)
        return self.first()


class CachedDecoder(Decoder):
    """Whole passes with transformers' key-value cache, one for the rows of each length.

    A hook that indexes positions would see only the newest token, so the first step and the last are compared
    with the `uncached` decoder's.
    """

    def __init__(self, network: Network, uncached: UncachedDecoder, prompts: Prompts) -> None:
        self._network, self._uncached, self._prompts = network, uncached, prompts
        # For each row: the length of its prompt, and its row in that length's cache.
        self._lengths = np.array([len(text) for text in uncached.texts])
        self._cache_rows = np.zeros_like(self._lengths)
        self._caches: dict[int, Any] = {}
        self._latest = torch.empty(0)

    def _by_length(self, run: Callable[[int, np.ndarray], Tensor]) -> Float[Tensor, "row vocab"]:
        rows = [np.flatnonzero(self._lengths == length) for length in np.unique(self._lengths)]
        try:
            logits = torch.cat([run(int(self._lengths[batch[0]]), batch) for batch in rows])
        except (InputError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            # A hook or a family may fail in any way. A true error comes again without the cache.
            raise Uncacheable from error
        self._latest = logits[np.argsort(np.concatenate(rows)).tolist()]
        return self._latest

    def first(self) -> Float[Tensor, "row vocab"]:
        def run(length: int, rows: np.ndarray) -> Tensor:
            texts = [self._uncached.texts[row] for row in rows]
            prompts, self._cache_rows[rows] = np.unique(texts, axis=0, return_inverse=True)
            firsts = range(0, prompts.size, length)
            taps = edit_taps(edit.moved(edit.cells, edit.nodes + row) for row in firsts for edit in self._prompts.edits)
            logits, self._caches[length] = next_logits(self._network, prompts, taps)
            return logits[self._cache_rows[rows].tolist()]

        return self._by_length(run)

    def step(self, parents: Sequence[int], tokens: Sequence[int]) -> Float[Tensor, "row vocab"]:
        def run(length: int, rows: np.ndarray) -> Tensor:
            self._caches[length].reorder_cache(torch.as_tensor(self._cache_rows[rows]))
            self._cache_rows[rows] = np.arange(len(rows))
            taps = self._prompts.step_taps(len(rows))
            n_cached = length + self._uncached.steps - 1
            return next_logits(self._network, np.array(tokens)[rows, None], taps, self._caches[length], n_cached)[0]

        self._uncached.extend(parents, tokens)
        self._lengths, self._cache_rows = self._lengths[list(parents)], self._cache_rows[list(parents)]
        logits = self._by_length(run)
        if self._uncached.steps == 1:
            self.finish()
        return logits

    def finish(self) -> None:
        texts = self._uncached.texts
        ends = sorted({0, len(texts) - 1})
        expected = self._uncached.last_logits([texts[row] for row in ends], self._uncached.steps)
        if not logits_agree(self._network, self._latest[ends], expected):
            raise Uncacheable
