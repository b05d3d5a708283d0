"""Attention for rows that belong to many texts and share keys and values."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

from interp.backend.blocks import Block
from interp.backend.sites import Taps, apply_taps

# One earlier pass: its keys and values by layer, and how many of its tokens are used.
Past = tuple[Mapping[int, Tensor], Mapping[int, Tensor], int]


class TreeAttention:
    """Each row sees itself and its ancestors in a pool: the tokens of `pasts`, and then the rows.

    `parents` gives each pool entry's parent, or -1. Rows are cut into tiles, and a tile gathers each
    key that any of its rows sees once, so cells that share a prefix share one copy of it. Any leading
    part of the rows may be passed.
    """

    def __init__(self, parents: Int[np.ndarray, " pool"], pasts: Sequence[Past], device: torch.device) -> None:
        self.pasts = pasts
        self.device = device
        lineage = [np.arange(sum(length for _, _, length in pasts), len(parents))]
        step = np.append(parents, -1)
        while ((older := step[lineage[-1]]) >= 0).any():
            lineage.append(older)
        ancestors = np.stack(lineage, axis=1)
        self.tile = int(np.clip(len(lineage) // 3, 16 if device.type == "cpu" else 128, 256))
        # Rows that fill the last tile repeat the last row, so that no row is wholly masked.
        ancestors = np.pad(ancestors, ((0, -len(ancestors) % self.tile), (0, 0)), mode="edge")
        tiles = ancestors.reshape(-1, self.tile, len(lineage))
        seen = [np.unique(tile[tile >= 0]) for tile in tiles]
        self.widths = np.maximum.accumulate([len(keys) for keys in seen])
        width = self.widths[-1]
        self.keys = torch.as_tensor(np.stack([np.pad(keys, (0, width - len(keys))) for keys in seen]), device=device)
        # columns[row, n]: where the row's nth ancestor stands among its tile's keys.
        self.columns = np.concatenate(
            [np.where(tile >= 0, np.searchsorted(keys, tile), width) for keys, tile in zip(seen, tiles, strict=True)]
        )
        self._masks: dict[int | None, Tensor] = {}

    def _mask(self, window: int | None, group: int, dtype: torch.dtype) -> Float[Tensor, "tile 1 row key"]:
        if window not in self._masks:
            mask = torch.full((len(self.columns), self.widths[-1] + 1), -torch.inf, dtype=dtype)
            mask.scatter_(1, torch.as_tensor(self.columns[:, :window]), 0.0)
            mask = mask[:, :-1].to(self.device).repeat_interleave(group, dim=0)
            self._masks[window] = mask.unflatten(0, (-1, 1, self.tile * group))
        return self._masks[window]

    def __call__(self, block: Block, q: Tensor, k: Tensor, v: Tensor, taps: Taps) -> Tensor:
        rows = len(q)
        tiles = -(-rows // self.tile)
        width = self.widths[tiles - 1]
        if self.pasts:
            k = torch.cat([*(keys[block.layer][:length] for keys, _, length in self.pasts), k])
            v = torch.cat([*(values[block.layer][:length] for _, values, length in self.pasts), v])
        # Keys of rows that have not joined yet are masked for all that have.
        gather = self.keys[:tiles, :width].clamp(max=len(k) - 1).flatten()
        if rows % self.tile:
            q = functional.pad(q, (0, 0, 0, 0, 0, -rows % self.tile))
        # The query heads that share a key head count as more rows of it, so no key is repeated.
        sizes = {"t": tiles, "kv": k.shape[1], "row": self.tile}
        q = rearrange(q, "(t row) (kv g) d -> t kv (row g) d", **sizes)
        k, v = (x.index_select(0, gather).unflatten(0, (tiles, -1)).transpose(1, 2) for x in (k, v))
        mask = self._mask(block.window, q.shape[2] // self.tile, q.dtype)[:tiles, :, :, :width]
        if block.cap is None and ("pattern", block.layer) not in taps:
            z = functional.scaled_dot_product_attention(q, k, v, mask, scale=block.scale)
        else:
            pattern = (block.scores(q @ k.mT) + mask).softmax(-1).to(q.dtype)
            pattern = rearrange(pattern, "t kv (row g) key -> (t row) (kv g) key", **sizes)
            pattern = apply_taps(taps, "pattern", block.layer, pattern)
            z = rearrange(pattern, "(t row) (kv g) key -> t kv (row g) key", **sizes) @ v
        return rearrange(z, "t kv (row g) d -> (t row) (kv g) d", **sizes)[:rows]


class StepAttention:
    """For decoding: each row sees its prompt's keys, which are held once, and its own earlier steps."""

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
