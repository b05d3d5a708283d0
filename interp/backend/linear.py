"""Matrix multiplies with a bridge's weights, on oneDNN where that is faster."""

import platform
from collections.abc import Callable, Sequence
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

# Packing copies the weights, so only models up to this size are packed.
MOST_PACKED_BYTES = 2 << 30
# Logits are made a slice of the vocabulary at a time, so that they stay in the CPU's cache.
VOCABULARY_SLICE = 4096
# oneDNN's names for the activations that it can apply inside the multiply.
FUSED = {
    "NewGELUActivation": ("gelu", [], "tanh"),
    "GELUTanh": ("gelu", [], "tanh"),
    "GELUActivation": ("gelu", [], "none"),
    "SiLUActivation": ("swish", [], ""),
}
UNFUSED: tuple[str, list[float], str] = ("none", [], "")


def worth_packing(model: torch.nn.Module) -> bool:
    weights = list(model.parameters())
    return (
        platform.machine().lower() in ("x86_64", "amd64")
        and torch.backends.mkldnn.is_available()
        and all(weight.is_cpu and weight.dtype == torch.float32 for weight in weights)
        and sum(weight.nbytes for weight in weights) <= MOST_PACKED_BYTES
    )


class Linear:
    def __init__(
        self,
        weight: Float[Tensor, "out in"],
        bias: Float[Tensor, " out"] | None,
        pack: bool,
        activation: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.weight = weight.detach()
        self.bias = None if bias is None else bias.detach()
        self.activation = activation
        self._pack = pack
        self._packed: Tensor | None = None
        self._fused = FUSED.get(type(activation).__name__)

    @classmethod
    def of(cls, component: Any, pack: bool, activation: Callable[[Tensor], Tensor] | None = None) -> "Linear":
        module = component.original_component
        kind = type(module).__name__
        if kind not in ("Linear", "Conv1D"):
            raise NotImplementedError(f"its {kind} layers are not ordinary linear ones")
        return cls(module.weight.T if kind == "Conv1D" else module.weight, module.bias, pack, activation)

    def __call__(self, x: Float[Tensor, "*row in"]) -> Float[Tensor, "*row out"]:
        if self._pack and len(x) and not x.requires_grad:
            if self._packed is None:
                self._packed = torch.ops.mkldnn._reorder_linear_weight(self.weight.contiguous(), 256)
            out = torch.ops.mkldnn._linear_pointwise(x, self._packed, self.bias, *(self._fused or UNFUSED))
            if self._fused:
                return out
        else:
            out = functional.linear(x, self.weight, self.bias)
        return out if self.activation is None else self.activation(out)


class Unembedding:
    """Logits from the final norm's output, in float32, computing only as many as are needed."""

    def __init__(self, component: Any, cap: float | None, pack: bool) -> None:
        self.whole = Linear.of(component, pack=False)
        self.cap = cap
        weight, bias = self.whole.weight, self.whole.bias
        self._size = VOCABULARY_SLICE if weight.is_cpu else len(weight)
        self._slices: Sequence[Linear] = [
            Linear(weight[at : at + self._size], None if bias is None else bias[at : at + self._size], pack)
            for at in range(0, len(weight), self._size)
        ]

    def _capped(self, logits: Tensor) -> Tensor:
        return logits.float() if self.cap is None else torch.tanh(logits.float() / self.cap) * self.cap

    def logits(self, final: Float[Tensor, "*row d_model"]) -> Float[Tensor, "*row vocab"]:
        return self._capped(torch.cat([part(final) for part in self._slices], dim=-1))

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
            totals.append(logits.logsumexp(-1))
        return picked - torch.stack(totals).logsumexp(0)[rows]
