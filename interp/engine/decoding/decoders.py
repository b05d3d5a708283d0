"""Decoders give the next token's logits a step at a time, for many rows. Each row is one text in the making."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.backend.attention import StepAttention
from interp.backend.bridge_network import next_logits
from interp.backend.network import Network
from interp.backend.stack import Stack
from interp.backend.taps import Taps
from interp.engine.cells import Activations, Edit, Pass, edit_taps
from interp.errors import InputError
from interp.stimuli.items import Ids

LastLogits = Callable[[list[Ids], list[list[Edit]]], Float[Tensor, "text vocab"]]


@dataclass(frozen=True, eq=False)
class TextEdits:
    """The edits of one text: those `in_prompt`, and those whose last entry is made again `at_new_tokens`.

    Texts that have the very same objects in `at_new_tokens` are edited in one go. Given the prompt's `unedited` pass,
    replay runs the prompt again only from its first edit on, or from the token `run_from` if that comes earlier.
    """

    in_prompt: Sequence[Edit] = ()
    at_new_tokens: tuple[Edit, ...] = ()
    unedited: Pass | None = None
    run_from: int | None = None

    @property
    def calls_users_code(self) -> bool:
        return any(edit.operation.is_users_code for edit in (*self.in_prompt, *self.at_new_tokens))

    def first_to_run(self) -> int:
        """Give the first of the prompt's tokens that must be run. The last one always is, for its logits."""
        if self.unedited is None:
            return 0
        latest = len(self.unedited.tree) - 1 if self.run_from is None else self.run_from
        return min([latest, *(node for edit in self.in_prompt for node in edit.nodes.tolist())])

    def in_whole_text(self, new_tokens: range) -> list[Edit]:
        """Give the edits of the prompt followed by the tokens at these positions."""
        return [*self.in_prompt, *(edit.repeated(new_tokens) for edit in self.at_new_tokens)]


class Prompts(NamedTuple):
    """Row i continues `texts[text_of_row[i]]`. Each of the `texts` has its own `edits`.

    For an encoder-decoder, the texts are the decoder's, and `sources` has what the encoder reads for each.
    """

    texts: Sequence[Sequence[int]]
    edits: Sequence[TextEdits]
    text_of_row: Sequence[int]
    most_steps: int
    sources: Sequence[Sequence[int]] = ()

    def step_taps(self, text_of_row: Int[np.ndarray, " row"]) -> Taps:
        """Make the taps for a step in which each row is the newest token of a continuation of that text."""
        rows_by_edits = defaultdict(list)
        for row, text in enumerate(text_of_row):
            rows_by_edits[self.edits[text].at_new_tokens].append(row)
        return edit_taps(edit.repeated(rows) for edits, rows in rows_by_edits.items() for edit in edits)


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

    def __init__(self, stack: Stack, tails: Sequence[Activations], prompts: Prompts) -> None:
        """`tails` has each prompt's keys, values and final vectors, from its `first_to_run` token on."""
        self._stack, self._prompts = stack, prompts
        self._finals = torch.stack([tail["final"][0][-1] for tail in tails])
        pasts = [
            (_with_unedited_start(tail, edits), len(text))
            for tail, text, edits in zip(tails, prompts.texts, prompts.edits, strict=True)
        ]
        self._attention = StepAttention(pasts, prompts.text_of_row, prompts.most_steps)

    def first(self) -> Float[Tensor, "row vocab"]:
        return self._stack.unembedding.logits(self._finals)[self._attention.prompt_of_row.tolist()]

    def step(self, parents: Sequence[int], tokens: Sequence[int]) -> Float[Tensor, "row vocab"]:
        self._attention.continue_from(parents)
        taps = self._prompts.step_taps(self._attention.prompt_of_row)
        final = self._stack.forward(np.array(tokens), self._attention.positions, self._attention, taps, {})
        return self._stack.unembedding.logits(final)


def _with_unedited_start(tail: Activations, edits: TextEdits) -> Activations:
    """Give the keys and values of a whole prompt."""
    unedited, start = edits.unedited, edits.first_to_run()
    if unedited is None:
        return tail
    return {
        site: {layer: torch.cat([unedited[site, layer][:start], rows]) for layer, rows in tail[site].items()}
        for site in ("keys", "values")
    }


class WholeDecoder(Decoder):
    """Decodes by whole passes. `last_logits` runs whole texts, given those and each one's edits.

    With `use_cache`, the steps use transformers' key-value cache in its place, one cache for the rows of each length. A
    hook that indexes positions would then see only the newest token, so the first and the last step are compared.
    """

    def __init__(self, network: Network, last_logits: LastLogits, prompts: Prompts, use_cache: bool) -> None:
        self._network, self._last_logits, self._prompts, self._use_cache = network, last_logits, prompts, use_cache
        self._prompt_of_row = np.array(prompts.text_of_row)
        self._texts = [tuple(prompts.texts[number]) for number in prompts.text_of_row]
        self._steps = 0
        # The caches go by the length of their prompts, and each row has a row in its cache.
        self._caches: dict[int, Any] = {}
        self._cache_rows = np.zeros(len(self._texts), dtype=int)

    def first(self) -> Float[Tensor, "row vocab"]:
        return self._next_logits()

    def _run_without_cache(self, rows: Sequence[int]) -> Float[Tensor, "row vocab"]:
        """Rows that have the same text and the same edits are run once."""
        keys = [(self._texts[row], self._prompts.edits[self._prompt_of_row[row]]) for row in rows]
        number_of = {key: number for number, key in enumerate(dict.fromkeys(keys))}
        edits = [each.in_whole_text(range(len(text) - self._steps, len(text))) for text, each in number_of]
        return self._last_logits([text for text, _ in number_of], edits)[[number_of[key] for key in keys]]

    def _next_logits(self) -> Float[Tensor, "row vocab"]:
        if not self._use_cache:
            return self._run_without_cache(range(len(self._texts)))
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
            numbers, self._cache_rows[rows] = np.unique(self._prompt_of_row[rows], return_inverse=True)
            prompts = np.array([self._prompts.texts[number] for number in numbers])
            taps = edit_taps(
                edit.moved(edit.cells, edit.nodes + index * length)
                for index, number in enumerate(numbers)
                for edit in self._prompts.edits[number].in_prompt
            )
            logits, self._caches[length] = next_logits(self._network, prompts, taps)
            return logits[self._cache_rows[rows].tolist()]
        self._caches[length].reorder_cache(torch.as_tensor(self._cache_rows[rows]))
        self._cache_rows[rows] = np.arange(len(rows))
        newest, n_cached = np.array([self._texts[row][-1:] for row in rows]), length + self._steps - 1
        step_taps = self._prompts.step_taps(self._prompt_of_row[rows])
        return next_logits(self._network, newest, step_taps, self._caches[length], n_cached)[0]

    def step(self, parents: Sequence[int], tokens: Sequence[int]) -> Float[Tensor, "row vocab"]:
        self._texts = [(*self._texts[parent], token) for parent, token in zip(parents, tokens, strict=True)]
        self._cache_rows, self._prompt_of_row = self._cache_rows[list(parents)], self._prompt_of_row[list(parents)]
        self._steps += 1
        logits = self._next_logits()
        if self._steps == 1:
            self.finish()
        return logits

    def finish(self) -> None:
        if self._use_cache:
            ends = sorted({0, len(self._texts) - 1})
            if not logits_agree(self._network, self._latest[ends], self._run_without_cache(ends)):
                raise Uncacheable
