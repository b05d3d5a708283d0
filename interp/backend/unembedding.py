"""Logits from the final norm's output, in float32, computing only as many as are needed."""

from collections.abc import Iterable

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.backend.linear import Linear

# On a CPU, logits are made a slice of the vocabulary at a time, so that they stay in its cache.
VOCABULARY_SLICE = 2048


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
        self,
        final: Float[Tensor, "row d_model"],
        rows: Int[Tensor, " pick"],
        tokens: Int[Tensor, " pick"],
        sets: Float[Tensor, "vocab set"] | None = None,
    ) -> Float[Tensor, " pick *value"]:
        """As `described` gives them."""
        home = final.device
        final, rows, tokens = (x.to(self.linear.weight.device) for x in (final, rows, tokens))
        # A backward pass would keep every centred slice, which is a copy of the weights.
        centre = None if final.requires_grad else self._centre
        parts = (part if centre is None else Linear(part.weight - centre, part.bias) for part in self._slices)
        return described((self._capped(part(final)) for part in parts), rows, tokens, sets).to(home)


def described(
    slices: Iterable[Float[Tensor, "row some"]],
    rows: Int[Tensor, " pick"],
    tokens: Int[Tensor, " pick"],
    sets: Float[Tensor, "vocab set"] | None,
) -> Float[Tensor, " pick *value"]:
    """Each token's log-probability at its row, from logits that come a slice of the vocabulary at a time.

    With `sets`, which mark some tokens each, the row's entropy and each set's probability follow on a second axis.
    """
    picked, start = torch.zeros(len(rows), device=rows.device), 0
    totals, within = [], []
    for logits in slices:
        local, size = tokens - start, logits.shape[1]
        # Later slices overwrite the tokens that lie beyond this one.
        picked = torch.where(local >= 0, logits[rows, local.clamp(0, size - 1)], picked)
        # The normaliser comes from this one fused kernel sooner than from `logsumexp`.
        logprobs = logits.log_softmax(-1)
        totals.append(logits[:, 0] - logprobs[:, 0])
        if sets is not None:
            marks = sets[start : start + size].to(logits.device)
            chances = logprobs.exp()
            entropy = -torch.linalg.vecdot(chances, logprobs.clamp_(min=-1e4))
            within.append(torch.cat([entropy[:, None], chances[:, : len(marks)] @ marks], dim=1))
        start += size
    total = torch.stack(totals).logsumexp(0)
    if sets is None:
        return picked - total[rows]
    shares, values = (torch.stack(totals) - total)[..., None], torch.stack(within)
    values[..., :1] -= shares
    return torch.cat([(picked - total[rows])[:, None], (shares.exp() * values).sum(0)[rows]], dim=1)
