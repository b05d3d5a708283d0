"""What each sender of a rewired pass has written, which every later receiver mixes in its own way."""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor


class Ledger:
    """Senders are entered in order. There is one buffer, and one for its gradient.

    Joining the entries anew for each receiver would do the same, but a backward pass would keep every such copy.
    """

    def __init__(self, entries: Float[Tensor, "row sender d_model"]) -> None:
        self.entries, self.count = entries, 0
        self.gradient = torch.zeros_like(entries) if torch.is_grad_enabled() else entries[:0]
        # Each mix depends on this, so an entry gets its gradient only after all the mixes that read it.
        self._latest = entries.new_zeros(())

    def enter(self, written: Float[Tensor, "row sender d_model"]) -> None:
        senders = slice(self.count, self.count + written.shape[1])
        self._latest = _Entering.apply(self._latest, written, self.entries[:, senders].data, self.gradient[:, senders])
        self.count = senders.stop

    def mixed(self, weights: Float[Tensor, "row receiver sender"]) -> Float[Tensor, "row receiver d_model"]:
        """Of the first senders, as many as the weights are for."""
        seen = slice(weights.shape[2])
        return _Mixing.apply(self._latest, weights, self.entries[:, seen], self.gradient[:, seen])


class _Entering(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, latest: Tensor, written: Tensor, entries: Tensor, gradient: Tensor) -> Tensor:
        entries.copy_(written)
        context.gradient = gradient
        return latest.clone()

    @staticmethod
    def backward(context: Any, of_latest: Tensor) -> tuple[Tensor, Tensor, None, None]:
        return of_latest, context.gradient.clone(), None, None


class _Mixing(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, latest: Tensor, weights: Tensor, entries: Tensor, gradient: Tensor) -> Tensor:
        context.held = weights.detach(), entries, gradient
        return weights @ entries

    @staticmethod
    def backward(context: Any, of_mix: Tensor) -> tuple[Tensor, Tensor, None, None]:
        weights, entries, gradient = context.held
        if context.needs_input_grad[0]:
            gradient.baddbmm_(weights.mT, of_mix)
        return of_mix.new_zeros(()), of_mix @ entries.mT, None, None
