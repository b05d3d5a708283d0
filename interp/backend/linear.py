"""Matrix multiplies with a bridge's own weights, which are never copied."""

from dataclasses import dataclass
from typing import Any, Self

from jaxtyping import Float
from torch import Tensor
from torch.nn import functional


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
        return functional.linear(x, self.weight, self.bias)

    def outputs(self, start: int, stop: int) -> "Linear":
        return Linear(self.weight[start:stop], None if self.bias is None else self.bias[start:stop])
