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
