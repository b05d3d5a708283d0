"""Logits from the final norm's output, in float32, computing only as many as are needed."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.backend.linear import Linear

# On a CPU, logits are made a slice of the vocabulary at a time, so that they stay in its cache.
VOCABULARY_SLICE = 2048


def log_normaliser(logits: Float[Tensor, "row vocab"]) -> Float[Tensor, " row"]:
    """`logsumexp`, from the one fused kernel of `log_softmax`."""
    return logits[:, 0] - logits.log_softmax(-1)[:, 0]


class Unembedding:
    def __init__(self, linear: Linear, scale: float = 1.0, cap: float | None = None) -> None:
        self.linear = linear
        self.scale, self.cap = scale, cap
        vocabulary = len(linear.weight)
        self._size = VOCABULARY_SLICE if linear.weight.is_cpu else vocabulary
        self._slices = [linear.outputs(slice(start, start + self._size)) for start in range(0, vocabulary, self._size)]
        # GPT-2's logits share an offset near -100, which costs their sums two of float32's digits. The softmax
        # ignores an offset, so log-probabilities come from weights less their mean row.
        centring = cap is None and linear.weight.is_cpu and linear.weight.dtype == torch.float32
        self._centre = linear.weight.mean(0) if centring else None

    def _capped(self, logits: Tensor) -> Tensor:
        logits = logits.float() if self.scale == 1 else logits.float() * self.scale
        return logits if self.cap is None else torch.tanh(logits / self.cap) * self.cap

    def logits(self, final: Float[Tensor, "*row d_model"]) -> Float[Tensor, "*row vocab"]:
        return self._capped(self.linear(final))

    def pick_logits(
        self, final: Float[Tensor, "row d_model"], rows: Int[Tensor, " pick"], tokens: Int[Tensor, " pick"]
    ) -> Float[Tensor, " pick"]:
        tokens = tokens.to(self.linear.weight.device)
        logits = torch.linalg.vecdot(final[rows].float().to(tokens.device), self.linear.weight[tokens].float())
        return self._capped(logits if self.linear.bias is None else logits + self.linear.bias[tokens]).to(final.device)

    def pick_logprobs(
        self, final: Float[Tensor, "row d_model"], rows: Int[Tensor, " pick"], tokens: Int[Tensor, " pick"]
    ) -> Float[Tensor, " pick"]:
        home = final.device
        final, rows, tokens = (x.to(self.linear.weight.device) for x in (final, rows, tokens))
        picked = torch.zeros(len(rows), device=final.device)
        totals = []
        # A backward pass would keep every centred slice, which is a copy of the weights.
        centre = None if final.requires_grad else self._centre
        for index, part in enumerate(self._slices):
            centred = part if centre is None else Linear(part.weight - centre, part.bias)
            logits = self._capped(centred(final))
            local = tokens - index * self._size
            # Later slices overwrite the tokens that lie beyond this one.
            picked = torch.where(local >= 0, logits[rows, local.clamp(0, logits.shape[1] - 1)], picked)
            totals.append(log_normaliser(logits))
        return (picked - torch.stack(totals).logsumexp(0)[rows]).to(home)
