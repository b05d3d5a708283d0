"""Attention for decoding, where rows go on from shared prompts a token at a time."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from interp.backend.attention import Past
from interp.backend.blocks import Block
from interp.backend.sites import Taps


class StepAttention:
    """Each row sees its prompt's keys, which are held once, and its own earlier steps."""

    def __init__(self, prompts: Sequence[Past], owners: Sequence[int], most_steps: int) -> None:
        def stacked(part: int, layer: int) -> Float[Tensor, "prompt kv token d_head"]:
            tensors = [prompt[:2][part][layer] for prompt in prompts]
            padded = torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_side="left")
            return padded.transpose(1, 2).contiguous()

        self.shared = [(stacked(0, layer), stacked(1, layer)) for layer in prompts[0][0]]
        keys = self.shared[0][0]
        _, kv_heads, longest, d_head = keys.shape
        self.own = keys.new_empty(len(self.shared), 2, len(owners), kv_heads, most_steps, d_head)
        self.steps = 0
        self.lengths = torch.tensor([length for _, _, length in prompts], device=keys.device)
        self._padding = torch.arange(longest, device=keys.device) < longest - self.lengths[:, None]
        self._seat(list(owners))

    def _seat(self, owners: list[int]) -> None:
        """Give each row a place in a prompt × seat grid, so that one multiply serves a prompt's rows."""
        taken = [0] * len(self.lengths)
        seats = []
        for owner in owners:
            seats.append(taken[owner])
            taken[owner] += 1
        self._owners, self._most_seats = owners, max(taken)
        self.owners, self.seats = torch.tensor([owners, seats], device=self.lengths.device)

    def continue_from(self, parents: Sequence[int]) -> None:
        """Row i now continues what row `parents[i]` was. Rows that keep their place cost nothing."""
        moved = [row for row, parent in enumerate(parents) if row != parent]
        if moved and self.steps:
            sources = [parents[row] for row in moved]
            self.own[:, :, moved, :, : self.steps] = self.own[:, :, sources, :, : self.steps]
        self._seat([self._owners[parent] for parent in parents])
        self.steps += 1

    def _with_prompt(self, x: Float[Tensor, "row kv group a"], shared: Float[Tensor, "prompt kv a b"]) -> Tensor:
        _, kv_heads, group, width = x.shape
        grid = x.new_zeros(len(shared), kv_heads, self._most_seats, group, width)
        grid[self.owners, :, self.seats] = x
        return (grid.flatten(2, 3) @ shared).unflatten(2, (-1, group))[self.owners, :, self.seats]

    def __call__(self, block: Block, q: Tensor, k: Tensor, v: Tensor, taps: Taps) -> Tensor:
        keys, values = self.own[block.layer, :, : len(q), :, : self.steps]
        keys[:, :, -1], values[:, :, -1] = k, v
        shared_keys, shared_values = self.shared[block.layer]
        longest = shared_keys.shape[2]
        q = q.unflatten(1, (k.shape[1], -1))
        scores = block.scores(torch.cat([self._with_prompt(q, shared_keys.mT), q @ keys.mT], dim=-1))
        scores[..., :longest].masked_fill_(self._padding[self.owners, None, None], -torch.inf)
        if block.window is not None:
            scores[..., : -block.window] = -torch.inf
        pattern = scores.softmax(-1).to(q.dtype)
        z = self._with_prompt(pattern[..., :longest], shared_values) + pattern[..., longest:] @ values
        return z.flatten(1, 2)
