"""Matrix multiplies with a bridge's own weights, of which no copy is kept."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional


def prefers_onednn(cpu: Mapping[str, Any]) -> bool:
    """torch's own multiply is MKL's, which is the faster on Intel but leaves AVX-512 unused on AMD.

    Only AMD's processors have SSE4a.
    """
    return bool(cpu.get("avx512_f") and cpu.get("sse4a"))


ONEDNN = torch.backends.mkldnn.is_available() and prefers_onednn(torch.cpu.get_capabilities())


@dataclass(frozen=True, eq=False)
class Linear:
    """The weights are detached, so that no gradient is computed for them."""

    weight: Float[Tensor, "out in"]
    bias: Float[Tensor, " out"] | None

    @classmethod
    def of(cls, component: Any) -> Self:
        module = component.original_component
        kind = type(module).__name__
        if kind not in ("Linear", "Conv1D"):
            raise NotImplementedError(f"its {kind} layers are not ordinary linear ones")
        weight = module.weight.detach()
        return cls(weight.T if kind == "Conv1D" else weight, None if module.bias is None else module.bias.detach())

    def __call__(self, x: Float[Tensor, "*row in"]) -> Float[Tensor, "*row out"]:
        if ONEDNN and x.is_cpu and x.dtype == torch.float32 and not x.requires_grad and len(x):
            return _on_onednn(x.flatten(0, -2), self.weight, self.bias).unflatten(0, x.shape[:-1])
        return functional.linear(x, self.weight, self.bias)

    def outputs(self, start: int, stop: int) -> "Linear":
        return Linear(self.weight[start:stop], None if self.bias is None else self.bias[start:stop])

    def is_view_of(self, other: "Linear") -> bool:
        both = ((self.weight, other.weight), (self.bias, other.bias))
        return all(a is not None and b is not None and a.is_set_to(b) for a, b in both)


def _on_onednn(
    x: Float[Tensor, "row in"], weight: Float[Tensor, "out in"], bias: Float[Tensor, " out"] | None
) -> Float[Tensor, "row out"]:
    # GPT-2's q, k and v are columns of one matrix, and a view with gaps is hundreds of times slower.
    dense = weight.T.contiguous().T if weight.stride(0) == 1 else weight.contiguous()
    # Each new shape compiles a kernel, in a millisecond, and keeps it, in a megabyte. So rows are rounded up
    # to one of eight sizes between two powers of two.
    spare = -len(x) % max(8, 2 ** len(x).bit_length() // 16)
    padded = torch.cat([x, x.new_zeros(spare, x.shape[1])]) if spare else x
    return torch.ops.mkldnn._linear_pointwise(padded, dense, bias, "none", [], "")[: len(x)]
