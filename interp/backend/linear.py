"""Matrix multiplies with a model's own weights."""

import math
from dataclasses import dataclass
from typing import Any, Self

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from interp.backend.multiplying import MULTIPLIES, PACKS, on_onednn

TANH_GELUS = ("NewGELUActivation", "GELUTanh")


def features(module: Any) -> Any:
    """A projection's numbers of inputs and of outputs, or None for any other module."""
    sizes = [getattr(module, name, None) for name in ("in_features", "out_features", "nx", "nf")]
    return next((tuple(own) for own in (sizes[:2], sizes[2:]) if all(own)), None)


def is_plain(module: Any) -> bool:
    """Whether a projection is its weight and bias, and no more. PEFT's and others' classes have the same names."""
    return type(module) in (nn.Linear, Conv1D)


def matrix_of(module: Any) -> Float[Tensor, "out in"]:
    """The weight, without any adapter's."""
    module = getattr(module, "base_layer", module)
    return module.weight.detach().T if isinstance(module, Conv1D) else module.weight.detach()


def speed_up(module: nn.Module) -> None:
    """For a module of our own copy of a model: no gradient for its weights, and the fastest kernel that is exact."""
    for name, weight in module._parameters.items():
        if weight is not None and type(weight) is nn.Parameter and not weight.is_meta and not weight.is_inference():
            module._parameters[name] = nn.Parameter(weight.detach(), requires_grad=False)
    # accelerate has moved the module's own forward aside, if it sends the inputs to their device.
    forward = "_old_forward" if "_old_forward" in vars(module) else "forward"
    if is_plain(module) and not matrix_of(module).is_meta:
        vars(module)[forward] = Linear(matrix_of(module), module.bias)  # type: ignore[arg-type]
    elif type(module).__name__ in TANH_GELUS:
        vars(module)[forward] = tanh_gelu


def tanh_gelu(x: Tensor) -> Tensor:
    """On a CPU, torch's tanh is slow. Half of 1 + tanh(u) is sigmoid(2u), which takes half the time."""
    if x.requires_grad or not x.is_cpu or x.dtype != torch.float32:
        return functional.gelu(x, approximate="tanh")
    slope = 2 * math.sqrt(2 / math.pi)
    return torch.addcmul(x.new_tensor(slope), x, x, value=0.044715 * slope).mul_(x).sigmoid_().mul_(x)


@dataclass(frozen=True, eq=False)
class Linear:
    """The weights are detached, so that no gradient is computed for them."""

    weight: Float[Tensor, "out in"]
    bias: Float[Tensor, " out"] | None

    @classmethod
    @torch.no_grad()
    def of(cls, module: Any, dtype: torch.dtype, device: torch.device) -> Self:
        """A view of a plain projection. Any other, adapted or quantised, is read off its outputs."""
        if is_plain(module) and not module.weight.is_meta:
            return cls(matrix_of(module), None if module.bias is None else module.bias.detach())
        weight = next(module.parameters())
        inputs = torch.eye(features(module)[0], dtype=dtype, device=device if weight.is_meta else weight.device)
        bias = module(torch.zeros_like(inputs[:1]))
        return cls((module(inputs) - bias).T.contiguous(), bias[0])

    def __call__(self, x: Float[Tensor, "*row in"]) -> Float[Tensor, "*row out"]:
        fits = x.is_cpu and self.weight.is_cpu and x.dtype == self.weight.dtype and x.ndim > 1
        if fits and x.dtype in MULTIPLIES and x.numel():
            multiply = _WithGradient.apply if x.requires_grad else _on_cpu
            return multiply(x.flatten(0, -2), self).unflatten(0, x.shape[:-1])
        if x.device != self.weight.device:
            return self(x.to(self.weight.device)).to(x.device)
        return functional.linear(x, self.weight, self.bias)

    def outputs(self, chosen: slice | Tensor) -> "Linear":
        return Linear(self.weight[chosen], None if self.bias is None else self.bias[chosen])


class _WithGradient(torch.autograd.Function):
    """The gradient at the input is one more multiply by the same weights."""

    @staticmethod
    def forward(context: Any, x: Tensor, linear: Linear) -> Tensor:
        context.weight = linear.weight
        # A slice of the padded result could not be changed in place by the model.
        return _on_cpu(x, linear).detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return MULTIPLIES[gradient.dtype](gradient.contiguous(), context.weight.T, None), None


def _on_cpu(x: Float[Tensor, "row in"], linear: Linear) -> Float[Tensor, "row out"]:
    multiply = MULTIPLIES[x.dtype]
    return multiply(x, PACKS.of(linear, linear.weight) if multiply is on_onednn else linear.weight, linear.bias)
