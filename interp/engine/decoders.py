"""Next-token logits a step at a time, on either path.

`first` gives them after each row's prompt. In `step`, row i goes on from what row `parents[i]` was.
"""

from collections.abc import Sequence
from typing import Protocol

import torch
from jaxtyping import Float
from torch import Tensor

from interp.backend.network import Network
from interp.backend.stack import Stack
from interp.backend.step_attention import StepAttention
from interp.engine.cells import Edit, Pass, path_taps


class Decoder(Protocol):
    def first(self) -> Float[Tensor, "row vocab"]: ...

    def step(self, parents: Sequence[int], tokens: Sequence[int]) -> Float[Tensor, "row vocab"]: ...


class CachedDecoder:
    """Runs each prompt once and each new token once."""

    def __init__(
        self, stack: Stack, prompts: list[Pass], owners: Sequence[int], most_steps: int, step_edits: Sequence[Edit]
    ) -> None:
        self._stack = stack
        self._step_edits = step_edits
        self._finals = torch.stack([prompt.final[-1] for prompt in prompts])
        pasts = [(p.activations["keys"], p.activations["values"], len(p.tree)) for p in prompts]
        self._attention = StepAttention(pasts, owners, most_steps)

    def first(self) -> Float[Tensor, "row vocab"]:
        return self._stack.unembed.logits(self._finals)[self._attention.owners]

    def step(self, parents: Sequence[int], tokens: Sequence[int]) -> Float[Tensor, "row vocab"]:
        attention = self._attention
        attention.continue_from(parents)
        positions = attention.lengths[attention.owners] + attention.steps - 1
        x = self._stack.embed(torch.tensor(tokens, device=positions.device), positions)
        rows = range(len(tokens))
        taps = path_taps([edit.repeated(rows) for edit in self._step_edits], rows)
        return self._stack.unembed.logits(self._stack.forward(x, positions, attention, taps))


class PlainDecoder:
    """Runs every row's whole text again at each step."""

    def __init__(
        self, network: Network, prompts: Sequence[Sequence[int]], edits: Sequence[Edit], step_edits: Sequence[Edit]
    ) -> None:
        self._network = network
        self._texts = [tuple(prompt) for prompt in prompts]
        self._edits, self._step_edits = edits, step_edits
        self._steps = 0

    def first(self) -> Float[Tensor, "row vocab"]:
        found = {}
        for text in dict.fromkeys(self._texts):
            generated = range(len(text) - self._steps, len(text))
            edits = [*self._edits, *(edit.repeated(generated) for edit in self._step_edits)]
            found[text] = self._network.logits(text, path_taps(edits, range(len(text))))[-1].clone()
        return torch.stack([found[text] for text in self._texts])

    def step(self, parents: Sequence[int], tokens: Sequence[int]) -> Float[Tensor, "row vocab"]:
        self._texts = [(*self._texts[parent], token) for parent, token in zip(parents, tokens, strict=True)]
        self._steps += 1
        return self.first()
