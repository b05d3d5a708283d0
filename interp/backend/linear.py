"""Matrix multiplies with a bridge's weights, on oneDNN where that is faster."""

import platform
from itertools import repeat
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

# Packing copies the weights, so only models up to this size are packed.
MOST_PACKED_BYTES = 2 << 30
# Logits are made a slice of the vocabulary at a time, so that they stay in the CPU's cache.
VOCABULARY_SLICE = 4096


def worth_packing(model: torch.nn.Module) -> bool:
    weights = list(model.parameters())
    return (
        platform.machine().lower() in ("x86_64", "amd64")
        and torch.backends.mkldnn.is_available()
        and all(weight.is_cpu and weight.dtype == torch.float32 for weight in weights)
        and sum(weight.nbytes for weight in weights) <= MOST_PACKED_BYTES
    )


def log_normaliser(logits: Float[Tensor, "row vocab"]) -> Float[Tensor, " row"]:
    """`logsumexp`, from the one fused kernel of `log_softmax`."""
    return logits[:, 0] - logits.log_softmax(-1)[:, 0]


class Linear:
    """With a `centre`, that row is subtracted from every row of the weight."""

    def __init__(
        self,
        weight: Float[Tensor, "out in"],
        bias: Float[Tensor, " out"] | None,
        pack: bool,
        centre: Float[Tensor, "1 in"] | None = None,
    ) -> None:
        self.weight = weight.detach()
        self.bias = None if bias is None else bias.detach()
        self._centre = centre
        self._pack = pack
        self._packed: Tensor | None = None

    @classmethod
    def of(cls, component: Any, pack: bool) -> "Linear":
        module = component.original_component
        kind = type(module).__name__
        if kind not in ("Linear", "Conv1D"):
            raise NotImplementedError(f"its {kind} layers are not ordinary linear ones")
        return cls(module.weight.T if kind == "Conv1D" else module.weight, module.bias, pack)

    def __call__(self, x: Float[Tensor, "*row in"]) -> Float[Tensor, "*row out"]:
        if not self._pack or x.requires_grad or not len(x):
            out = functional.linear(x, self.weight, self.bias)
            return out if self._centre is None else out - x @ self._centre.T
        if self._packed is None:
            weight = self.weight if self._centre is None else self.weight - self._centre
            self._packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 256)
        return torch.ops.mkldnn._linear_pointwise(x, self._packed, self.bias, "none", [], "")


class Unembedding:
    """Logits from the final norm's output, in float32, computing only as many as are needed."""

    def __init__(self, component: Any, cap: float | None, pack: bool) -> None:
        self.whole = Linear.of(component, pack=False)
        self.cap = cap
        weight, bias = self.whole.weight, self.whole.bias
        self._size = VOCABULARY_SLICE if weight.is_cpu else len(weight)
        # GPT-2's logits share an offset near -100, which costs a sum two of float32's digits. The softmax
        # ignores the offset, so a packed copy of the weights leaves it out.
        self._centre = weight.mean(0, keepdim=True) if pack and cap is None else None
        biases = repeat(None) if bias is None else bias.split(self._size)
        self._slices = [
            Linear(w, b, pack, self._centre) for w, b in zip(weight.split(self._size), biases, strict=False)
        ]

    def _capped(self, logits: Tensor) -> Tensor:
        return logits.float() if self.cap is None else torch.tanh(logits.float() / self.cap) * self.cap

    def logits(self, final: Float[Tensor, "*row d_model"]) -> Float[Tensor, "*row vocab"]:
        logits = torch.cat([part(final) for part in self._slices], dim=-1)
        return self._capped(logits if self._centre is None else logits.add_(final @ self._centre.T))

    def pick_logits(
        self, final: Float[Tensor, "row d_model"], rows: Int[Tensor, " pick"], tokens: Int[Tensor, " pick"]
    ) -> Float[Tensor, " pick"]:
        logits = torch.linalg.vecdot(final[rows].float(), self.whole.weight[tokens].float())
        return self._capped(logits if self.whole.bias is None else logits + self.whole.bias[tokens])

    def pick_logprobs(
        self, final: Float[Tensor, "row d_model"], rows: Int[Tensor, " pick"], tokens: Int[Tensor, " pick"]
    ) -> Float[Tensor, " pick"]:
        picked = torch.zeros(len(rows), device=final.device)
        totals = []
        for index, part in enumerate(self._slices):
            logits = self._capped(part(final))
            local = tokens - index * self._size
            # Later slices overwrite the tokens that lie beyond this one.
            picked = torch.where(local >= 0, logits[rows, local.clamp(0, logits.shape[1] - 1)], picked)
            totals.append(log_normaliser(logits))
        return picked - torch.stack(totals).logsumexp(0)[rows]
