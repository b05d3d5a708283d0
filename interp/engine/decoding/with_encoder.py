"""Decoding for an encoder-decoder. The encoder runs once for each input, and the decoder once for each new token."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from interp.backend.encoders.passes import EncoderPass, empty_cache
from interp.backend.sites import in_encoder
from interp.backend.unembedding import NoUnembedding, Unembedding
from interp.engine.cells import edit_taps
from interp.engine.decoding.decoders import Decoder, Prompts


@dataclass
class _Group:
    """The rows whose inputs have one length: the encoder's output for each, and transformers' keys and values."""

    encoded: Float[Tensor, "row token d_model"]
    cache: Any


class DecoderWithEncoder(Decoder):
    def __init__(self, forward: EncoderPass, unembedding: Unembedding | NoUnembedding, prompts: Prompts) -> None:
        self._forward, self._unembedding, self._prompts = forward, unembedding, prompts
        self._prompt_of_row = np.array(prompts.text_of_row)
        self._lengths = np.array(list(map(len, prompts.sources)))
        self._groups: dict[int, _Group] = {}
        # Each row's row in its group.
        self._group_rows = np.zeros_like(self._prompt_of_row)

    def _rows_by_length(self) -> dict[int, np.ndarray]:
        lengths = self._lengths[self._prompt_of_row]
        return {int(length): np.flatnonzero(lengths == length) for length in np.unique(lengths)}

    def _logits(self, outputs: Sequence[Tensor]) -> Float[Tensor, "row vocab"]:
        order = np.argsort(np.concatenate(list(self._rows_by_length().values())))
        return self._unembedding.logits(torch.cat(list(outputs))[order.tolist()])

    def first(self) -> Float[Tensor, "row vocab"]:
        prompts, outputs = self._prompts, []
        for length, rows in self._rows_by_length().items():
            numbers, self._group_rows[rows] = np.unique(self._prompt_of_row[rows], return_inverse=True)
            sources, starts = (np.array([texts[n] for n in numbers]) for texts in (prompts.sources, prompts.texts))
            width = starts.shape[1]
            taps = edit_taps(
                edit.moved(edit.cells, edit.nodes + index * (length if in_encoder(edit.site) else width))
                for index, number in enumerate(numbers)
                for edit in prompts.edits[number].in_prompt
            )
            group = _Group(self._forward.encode(sources, taps), empty_cache())
            self._groups[length] = group
            last_rows = np.arange(1, len(numbers) + 1) * width - 1
            last = self._forward.decode(starts, group.encoded, taps, last_rows, cache=group.cache)
            outputs.append(last[self._group_rows[rows].tolist()])
        return self._logits(outputs)

    def step(self, parents: Sequence[int], tokens: Sequence[int]) -> Float[Tensor, "row vocab"]:
        self._group_rows, self._prompt_of_row = self._group_rows[list(parents)], self._prompt_of_row[list(parents)]
        outputs = []
        for length, rows in self._rows_by_length().items():
            group, kept, numbers = self._groups[length], self._group_rows[rows], np.arange(len(rows))
            if not np.array_equal(kept, np.arange(len(group.encoded))):
                group.cache.reorder_cache(torch.as_tensor(kept))
                group.encoded = group.encoded[kept.tolist()]
            self._group_rows[rows] = numbers
            taps, newest = self._prompts.step_taps(self._prompt_of_row[rows]), np.take(tokens, rows)[:, None]
            outputs.append(self._forward.decode(newest, group.encoded, taps, numbers, cache=group.cache))
        return self._logits(outputs)
