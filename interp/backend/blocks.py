"""One block's step on a flat list of tokens, from the bridge's own weights, norms and activations."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from interp.backend.linear import Linear
from interp.backend.network import Network
from interp.backend.sites import Taps, apply_taps

TANH_GELUS = ("NewGELUActivation", "GELUTanh")
Rotation = tuple[Float[Tensor, "row 1 rotary"], Float[Tensor, "row 1 rotary"]] | None


class Attention(Protocol):
    """Decides which keys each row sees."""

    def __call__(self, block: "Block", q: Tensor, k: Tensor, v: Tensor, taps: Taps) -> Tensor: ...


def norm_of(owner: Any, name: str) -> Callable[[Tensor], Tensor]:
    return owner._modules[name].original_component if name in owner._modules else torch.nn.Identity()


def through_frozen_norm(
    norm: Any, whole: Float[Tensor, " d_model"], parts: Float[Tensor, "part d_model"]
) -> Float[Tensor, "part d_model"]:
    """What `parts` of `whole` become in a norm whose scale is held at that of `whole`, without its bias."""
    if isinstance(norm, torch.nn.Identity):
        return parts.float()
    whole, parts = whole.float(), parts.float()
    if isinstance(norm, torch.nn.LayerNorm):
        whole, parts = whole - whole.mean(), parts - parts.mean(-1, keepdim=True)
    epsilon = norm.eps if hasattr(norm, "eps") else norm.variance_epsilon
    # Gemma stores a norm's gain less one.
    gain = norm.weight.float() + type(norm).__name__.startswith("Gemma")
    return parts * gain * (whole.square().mean() + epsilon).rsqrt()


def tanh_gelu(x: Tensor) -> Tensor:
    """On a CPU, torch's tanh is slow. Half of 1 + tanh(u) is sigmoid(2u), which takes half the time."""
    if x.requires_grad or not x.is_cpu or x.dtype != torch.float32:
        return torch.nn.functional.gelu(x, approximate="tanh")
    slope = 2 * math.sqrt(2 / math.pi)
    return torch.addcmul(x.new_tensor(slope), x, x, value=0.044715 * slope).mul_(x).sigmoid_().mul_(x)


def _rotate(x: Float[Tensor, "row *head d_head"], rotation: Rotation) -> Float[Tensor, "row *head d_head"]:
    if rotation is None:
        return x
    cos, sin = (part[: len(x)] for part in rotation)
    width = cos.shape[-1]
    turned = torch.addcmul(x[..., :width] * cos, x[..., :width].roll(width // 2, -1), sin).to(x.dtype)
    return turned if width == x.shape[-1] else torch.cat([turned, x[..., width:]], dim=-1)


def _joint_projection(attention: Any, parts: Sequence[Linear]) -> Linear | None:
    """GPT-2's one matrix for q, k and v, as long as the three are still views of it."""
    if "qkv" not in attention._modules:
        return None
    joint, width = Linear.of(attention.qkv), len(parts[0].weight)
    thirds = [joint.outputs(start, start + width) for start in range(0, 3 * width, width)]
    return joint if all(map(Linear.is_view_of, parts, thirds)) else None


class Block:
    def __init__(self, network: Network, layer: int) -> None:
        block = network.bridge.blocks[layer]
        attention, mlp = block.attn.original_component, block.mlp.original_component
        self.layer = layer
        self.parallel = network.parallel
        self.has_post_norms = "ln1_post" in block._modules
        self.ln1, self.ln1_post, self.ln2, self.ln2_post = (
            norm_of(block, name) for name in ("ln1", "ln1_post", "ln2", "ln2_post")
        )
        self.q, self.k, self.v, self.o = (Linear.of(block.attn._modules[name]) for name in "qkvo")
        self.qkv = _joint_projection(block.attn, [self.q, self.k, self.v])
        self.d_head: int = network.bridge.cfg.d_head
        self.q_norm, self.k_norm = norm_of(block.attn, "q_norm"), norm_of(block.attn, "k_norm")
        self.norms_across_heads = network.config.model_type == "olmo2"
        self.scale: float = attention.scaling
        self.cap: float | None = getattr(attention, "attn_logit_softcapping", None)
        self.window: int | None = getattr(attention, "sliding_window", getattr(network.config, "sliding_window", None))
        activation = mlp.act_fn if hasattr(mlp, "act_fn") else mlp.act
        self.activation = tanh_gelu if type(activation).__name__ in TANH_GELUS else activation
        parts = block.mlp._modules
        self.up = Linear.of(parts["gate" if "gate" in parts else "in"])
        self.multiplier = Linear.of(parts["in"]) if "gate" in parts else None
        self.down = Linear.of(parts["out"])

    def project(self, name: str, normed: Float[Tensor, "*row d_model"]) -> Float[Tensor, "*row head d_head"]:
        return getattr(self, name)(normed).unflatten(-1, (-1, self.d_head))

    def project_all(self, normed: Float[Tensor, "row d_model"]) -> Sequence[Float[Tensor, "row head d_head"]]:
        if self.qkv is None:
            return [self.project(name, normed) for name in "qkv"]
        return self.project("qkv", normed).chunk(3, dim=1)

    def position(self, q: Tensor, k: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor]:
        """Queries and keys as attention compares them: normed where the family does so, and rotated."""
        if self.norms_across_heads:
            q, k = self.q_norm(q.flatten(1)).view_as(q), self.k_norm(k.flatten(1)).view_as(k)
        else:
            q, k = self.q_norm(q), self.k_norm(k)
        return _rotate(q, rotation), _rotate(k, rotation)

    def project_each(self, name: str, inputs: Float[Tensor, "row head d_model"]) -> Float[Tensor, "row head d_head"]:
        """Queries, keys or values where every head reads a stream of its own."""
        linear: Linear = getattr(self, name)
        out = einsum(self.ln1(inputs), linear.weight.unflatten(0, (-1, self.d_head)), "row h m, h d m -> row h d")
        return out if linear.bias is None else out + linear.bias.view(-1, self.d_head)

    def by_head(self, z: Float[Tensor, "row head d_head"]) -> Float[Tensor, "row head d_model"]:
        """Each head's part of the output projection, before its bias and any norm after it."""
        return einsum(z, self.o.weight.unflatten(1, (-1, self.d_head)), "row h d, m h d -> row h m")

    def scores(self, products: Tensor) -> Tensor:
        scores = products.float() * self.scale
        return scores if self.cap is None else torch.tanh(scores / self.cap) * self.cap

    def attn_out(self, z: Float[Tensor, "*row head d_head"]) -> Float[Tensor, "*row d_model"]:
        return self.ln1_post(self.o(z.flatten(-2)))

    def neurons(self, x: Float[Tensor, "*row d_model"]) -> Float[Tensor, "*row d_mlp"]:
        normed = self.ln2(x)
        activated = self.activation(self.up(normed))
        return activated if self.multiplier is None else activated * self.multiplier(normed)

    def mlp_out(self, neurons: Float[Tensor, "*row d_mlp"]) -> Float[Tensor, "*row d_model"]:
        return self.ln2_post(self.down(neurons))

    def step(self, x: Float[Tensor, "row d_model"], rotation: Rotation, attend: Attention, taps: Taps) -> Tensor:
        """Taps may add and drop rows. `around_attn` and `around_mlp` are the stream's bypasses, for that."""

        def tap(site: str, activation: Tensor) -> Tensor:
            return apply_taps(taps, site, self.layer, activation)

        x = tap("resid_pre", x)
        q, k, v = map(tap, "qkv", self.project_all(self.ln1(x)))
        if len(x):
            q, k = self.position(q, k, rotation)
            z = attend(self, q, tap("keys", k), tap("values", v), taps)
        else:
            z = q
        attn_out = tap("attn_out", self.attn_out(tap("head", z)))
        x = tap("around_attn", x)
        mid = tap("resid_mid", x + attn_out)
        mlp_out = tap("mlp_out", self.mlp_out(tap("neuron", self.neurons(x if self.parallel else mid))))
        return tap("resid_post", tap("around_mlp", mid) + mlp_out)
