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
from interp.stimuli.items import Ids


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


class WholeDecoder(Decoder):
    """Decodes by whole passes. `last_logits` runs whole texts, given those and how many of their tokens are new.

    With `use_cache`, the steps use transformers' key-value cache in its place, one cache for the rows of each length. A
    hook that indexes positions would then see only the newest token, so the first and the last step are compared.
    """

    def __init__(
        self, network: Network, last_logits: Callable[[list[Ids], int], Tensor], prompts: Prompts, use_cache: bool
    ) -> None:
        self._network, self._last_logits, self._prompts, self._use_cache = network, last_logits, prompts, use_cache
        self._texts = [tuple(prompts.texts[number]) for number in prompts.text_of_row]
        self._steps = 0
        # The caches go by the length of their prompts, and each row has a row in its cache.
        self._caches: dict[int, Any] = {}
        self._cache_rows = np.zeros(len(self._texts), dtype=int)

    def first(self) -> Float[Tensor, "row vocab"]:
        return self._next_logits()

    def _next_logits(self) -> Float[Tensor, "row vocab"]:
        if not self._use_cache:
            row_of = {text: row for row, text in enumerate(dict.fromkeys(self._texts))}
            return self._last_logits(list(row_of), self._steps)[[row_of[text] for text in self._texts]]
        lengths = np.array([len(text) - self._steps for text in self._texts])
        rows_by_length = {int(length): np.flatnonzero(lengths == length) for length in np.unique(lengths)}
        try:
            logits = torch.cat([self._run_with_cache(length, rows) for length, rows in rows_by_length.items()])
        except (InputError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            # A hook or a family may fail in any way. A true error comes again without the cache.
            raise Uncacheable from error
        self._latest = logits[np.argsort(np.concatenate(list(rows_by_length.values()))).tolist()]
        return self._latest

    def _run_with_cache(self, length: int, rows: np.ndarray) -> Float[Tensor, "row vocab"]:
        if self._steps == 0:
            prompts, self._cache_rows[rows] = np.unique([self._texts[row] for row in rows], axis=0, return_inverse=True)
            firsts = range(0, prompts.size, length)
            taps = edit_taps(edit.moved(edit.cells, edit.nodes + row) for row in firsts for edit in self._prompts.edits)
            logits, self._caches[length] = next_logits(self._network, prompts, taps)
            return logits[self._cache_rows[rows].tolist()]
        self._caches[length].reorder_cache(torch.as_tensor(self._cache_rows[rows]))
        self._cache_rows[rows] = np.arange(len(rows))
        newest, n_cached = np.array([self._texts[row][-1:] for row in rows]), length + self._steps - 1
        return next_logits(self._network, newest, self._prompts.step_taps(len(rows)), self._caches[length], n_cached)[0]

    def step(self, parents: Sequence[int], tokens: Sequence[int]) -> Float[Tensor, "row vocab"]:
        self._texts = [(*self._texts[parent], token) for parent, token in zip(parents, tokens, strict=True)]
        self._cache_rows = self._cache_rows[list(parents)]
        self._steps += 1
        logits = self._next_logits()
        if self._steps == 1:
            self.finish()
        return logits

    def finish(self) -> None:
        if self._use_cache:
            ends = sorted({0, len(self._texts) - 1})
            expected = self._last_logits([self._texts[row] for row in ends], self._steps)
            if not logits_agree(self._network, self._latest[ends], expected):
                raise Uncacheable
