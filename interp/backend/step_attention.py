"""Attention for decoding, where rows go on from shared prompts a token at a time."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.backend.attention import Mask, Past, Rule


class StepAttention:
    """Each row sees its prompt's keys, which are held once, and its own earlier steps."""

    def __init__(self, prompts: Sequence[Past], owners: Sequence[int], most_steps: int) -> None:
        def stacked(site: str, layer: int) -> Float[Tensor, "prompt kv token d_head"]:
            tensors = [prompt[site][layer] for prompt, _ in prompts]
            padded = torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_side="left")
            return padded.transpose(1, 2).contiguous()

        self.shared = {layer: (stacked("keys", layer), stacked("values", layer)) for layer in prompts[0][0]["keys"]}
        self.own = {
            layer: [x.new_empty(len(owners), x.shape[1], most_steps, x.shape[3]) for x in both]
            for layer, both in self.shared.items()
        }
        self.steps = 0
        self.lengths = np.array([length for _, length in prompts])
        self._seat(np.array(owners))

    def _seat(self, owners: Int[np.ndarray, " row"]) -> None:
        """Give each row a place in a prompt × seat grid, so that one multiply serves a prompt's rows."""
        order = np.argsort(owners, kind="stable")
        self.owners, self.seats = owners, np.empty_like(owners)
        self.seats[order] = np.arange(len(owners)) - np.searchsorted(owners[order], owners[order])
        self._places: dict[torch.device, Tensor] = {}
        self._hidden: dict[tuple[Mask, torch.device], Tensor] = {}

    @property
    def positions(self) -> Int[np.ndarray, " row"]:
        return self.lengths[self.owners] + self.steps - 1

    def continue_from(self, parents: Sequence[int]) -> None:
        """Row i now continues what row `parents[i]` was. Rows that keep their place cost nothing."""
        moved = [row for row, parent in enumerate(parents) if row != parent]
        if moved and self.steps:
            sources = [parents[row] for row in moved]
            for x in (x for both in self.own.values() for x in both):
                x[moved, :, : self.steps] = x[sources, :, : self.steps]
        self._seat(self.owners[list(parents)])
        self.steps += 1

    def _with_prompt(self, x: Float[Tensor, "row kv group a"], shared: Float[Tensor, "prompt kv a b"]) -> Tensor:
        if x.device not in self._places:
            self._places[x.device] = torch.as_tensor(np.stack([self.owners, self.seats]), device=x.device)
        owners, seats = self._places[x.device]
        _, kv_heads, group, width = x.shape
        grid = x.new_zeros(len(shared), kv_heads, self.seats.max() + 1, group, width)
        grid[owners, :, seats] = x
        return (grid.flatten(2, 3) @ shared).unflatten(2, (-1, group))[owners, :, seats]

    def _hidden_keys(self, mask: Mask, count: int, device: torch.device) -> Bool[Tensor, "row 1 key"]:
        """The prompts' padding, and what the model's own mask hides."""
        if (mask, device) not in self._hidden:
            queries = torch.as_tensor(self.positions)[:, None]
            keys = queries + torch.arange(1 - count, 1)
            self._hidden[mask, device] = ((keys < 0) | ~mask.allows(queries, keys.clamp(min=0)))[:, None].to(device)
        return self._hidden[mask, device]

    def __call__(self, rule: Rule, q: Tensor, k: Tensor, v: Tensor) -> Float[Tensor, "row head d_head"]:
        keys, values = (x[: len(q), :, : self.steps] for x in self.own[rule.layer])
        keys[:, :, -1], values[:, :, -1] = k, v
        shared_keys, shared_values = self.shared[rule.layer]
        longest = shared_keys.shape[2]
        q = q.unflatten(1, (k.shape[1], -1))
        scores = rule.scores(torch.cat([self._with_prompt(q, shared_keys.mT), q @ keys.mT], dim=-1)).flatten(1, 2)
        scores.masked_fill_(self._hidden_keys(rule.mask, scores.shape[-1], q.device), -torch.inf)
        pattern = rule.pattern(scores).to(q.dtype)
        if rule.tap:
            # The tap sees keys by their position, so each row's padding is turned to its end, and back.
            padding = torch.as_tensor(longest - self.lengths[self.owners], device=q.device)[:, None, None]
            turned = ((torch.arange(pattern.shape[-1], device=q.device) + padding) % pattern.shape[-1]).expand_as(
                pattern
            )
            pattern = pattern.scatter(2, turned, rule.tap(pattern.gather(2, turned)))
        pattern = pattern.unflatten(1, q.shape[1:3])
        z = self._with_prompt(pattern[..., :longest], shared_values) + pattern[..., longest:] @ values
        return z.flatten(1, 2)

    def mix(self, layer: int, mixer: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        raise NotImplementedError("A recurrent mixer decodes through transformers' own cache of its state.")
