"""How heads and MLPs read the stream and add to it, found from one run of the model and checked against it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor, nn

from interp.backend.anatomy import Layer
from interp.backend.linear import Linear, is_plain, speed_up
from interp.backend.modules import copied, unwrapped
from interp.backend.network import Network
from interp.backend.unembedding import scale_and_cap

# What the run must hold.
TRACED = ("resid_pre", "attn_in", "head", "attn_out", "mlp_in", "mlp_out", "resid_post")
Stream = Float[Tensor, "*row d_model"]
Norm = Callable[[Stream], Stream]


def at_held_scale(
    norm: Norm, whole: Stream, parts: Float[Tensor, "*row part d_model"]
) -> Float[Tensor, "*row part d_model"]:
    """What `parts` of `whole` become in a norm whose scale is held at that of `whole`, without its bias.

    Norms store their gains in several ways, so the gain, the bias and any centring are read off its outputs.
    """
    signs = 1 - 2 * (torch.arange(whole.shape[-1], device=whole.device) % 2)
    bias, of_signs, of_ones = norm(torch.stack([0 * signs, 128 * signs, 128 * signs.abs()]).to(whole)).float()
    gain, normed = (of_signs - bias) * signs, norm(whole).float() - bias
    whole, parts = whole.float(), parts.float()
    if (of_ones - bias).abs().sum() < gain.abs().sum() / 2:
        whole, parts = whole - whole.mean(-1, keepdim=True), parts - parts.mean(-1, keepdim=True)
    scale = torch.linalg.vecdot(normed, whole * gain) / (whole * gain).square().sum(-1).clamp(min=1e-30)
    return parts * gain * scale[..., None, None]


@dataclass(frozen=True, eq=False)
class Wires:
    """How one block's heads and MLP are joined to the stream.

    `after_attention` takes the output projection to what is added: a norm, a factor or nothing.
    """

    before_attention: Norm
    before_mlp: Norm | None
    mlp_reads_attention: bool
    after_attention: Norm
    is_normed_after: bool
    projections: Mapping[str, Linear]
    d_head: int

    def project(self, name: str, stream: Stream) -> Float[Tensor, "*row head d_head"]:
        return self.projections[name](self.before_attention(stream)).unflatten(-1, (-1, self.d_head))

    def project_each(self, name: str, streams: Float[Tensor, "row head d_model"]) -> Float[Tensor, "row head d_head"]:
        """Queries, keys or values where every head reads a stream of its own."""
        linear, normed = self.projections[name], self.before_attention(streams)
        weight = linear.weight.unflatten(0, (-1, self.d_head))
        out = einsum(normed.to(weight.device), weight, "row h m, h d m -> row h d")
        return (out if linear.bias is None else out + linear.bias.view(-1, self.d_head)).to(streams.device)

    def attn_out(self, z: Float[Tensor, "*row head d_head"]) -> Stream:
        return self.after_attention(self.projections["o"](z.flatten(-2)))

    def by_head(self, z: Float[Tensor, "row head d_head"]) -> Float[Tensor, "row head d_model"]:
        """Each head's part of what attention adds, without any bias. A norm after it is held at its scale."""
        out = self.projections["o"]
        parts = einsum(
            z.to(out.weight.device), out.weight.unflatten(1, (-1, self.d_head)), "row h d, m h d -> row h m"
        ).to(z.device)
        if not self.is_normed_after:
            return self.after_attention(parts)
        return at_held_scale(self.after_attention, out(z.flatten(1)), parts).to(z.dtype)


class Wiring:
    """Raises NotImplementedError, with the reason, where the parts do not add up."""

    def __init__(self, network: Network, run: Mapping[str, Mapping[int, Tensor]]) -> None:
        self.network, self._run = network, run
        self.layers = [self._wires(index, layer) for index, layer in enumerate(network.layers)]
        last = run["resid_post"][network.n_layers - 1]
        self.final_norm = self._giving(
            run["final"][0], [last], [network.bridge._modules.get("ln_final")], "its unembedding"
        )[0]

    @cached_property
    def unembedding(self) -> Float[Tensor, "vocab d_model"]:
        """Give the unembedding's weights, which apply before any soft cap."""
        weight, factor = self._linear(self.network.bridge.unembed).weight, scale_and_cap(self.network)[0]
        return weight if factor == 1 else weight * factor

    def _own(self, component: Any) -> Any:
        """A copy that records no gradient for its weights."""
        copies: dict[nn.Module, nn.Module] = {}
        module = copied(component, copies)
        for own in copies.values():
            speed_up(own)
        return module

    def _linear(self, component: Any) -> Linear:
        return Linear.of(self._own(component), self.network.dtype, self.network.device)

    def _norm(self, component: Any) -> Norm:
        module = self._own(component)
        weight = next(module.parameters(), None)
        return lambda x: module(x if weight is None or weight.is_meta else x.to(weight.device)).to(x)

    def _agree(self, found: Tensor, expected: Tensor) -> bool:
        if found.shape != expected.shape:
            return False
        error = (found.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1).clamp(min=1e-6)
        return not error.max() > (0.05 if self.network.is_coarse else 1e-4)

    def _giving(self, read: Tensor, streams: Sequence[Tensor], norms: Sequence[Any], reader: str) -> tuple[Norm, int]:
        """Which of the norms, or none, on which of the streams gives what was `read`."""
        for number, stream in enumerate(streams):
            for norm in [*(self._norm(own) for own in norms if own is not None), lambda x: x]:
                if self._agree(norm(stream), read):
                    return norm, number
        raise NotImplementedError(f"{reader} does not read the stream through one norm")

    def _wires(self, index: int, layer: Layer) -> Wires:
        run = {site: layers[index] for site, layers in self._run.items() if index in layers and site != "final"}
        stream, added = run["resid_pre"], [run[site] for site in ("attn_out", "mlp_out") if site in run]
        if "attn_in" not in run or "attn_out" not in run or not self._agree(stream + sum(added), run["resid_post"]):
            raise NotImplementedError(f"in layer {index}, attention and the MLP do not simply add to the stream")
        norms = [layer.part("ln1"), layer.part("ln2")]
        before_attention = self._giving(run["attn_in"], [stream], norms[:1], f"the attention of layer {index}")[0]
        before_mlp, reads_attention = None, not self.network.parallel
        if "mlp_out" in run:
            read = stream + run["attn_out"] if reads_attention else stream
            before_mlp = self._giving(run.get("mlp_in", stream[:0]), [read], norms[::-1], f"the MLP of layer {index}")[
                0
            ]
        post_norm, scale = layer.part("ln1_post"), layer.ports["attn_out"].scale
        after = (lambda x: x if scale == 1 else x * scale) if post_norm is None else self._norm(post_norm)
        d_head = layer.shapes.get("head", (0, 0))[1]
        wires = Wires(
            before_attention,
            before_mlp,
            reads_attention,
            after,
            post_norm is not None,
            self._projections(layer),
            d_head,
        )
        if "head" in run and not self._agree(wires.attn_out(run["head"]), run["attn_out"]):
            raise NotImplementedError(f"the heads of layer {index} do not add up in the stream")
        return wires

    def _projections(self, layer: Layer) -> dict[str, Linear]:
        found = {"o": self._linear(layer.ports["head"].component)} if "head" in layer.shapes else {}
        joint = next((joint for joint in layer.joints if len(joint.parts) == 3), None)
        if (
            joint
            and (columns := self.network.columns(joint))
            and not all(is_plain(unwrapped(own)) for own in (joint.module, *joint.parts))
        ):
            whole = self._linear(joint.module)
            found |= {name: whole.outputs(own) for name, own in zip("qkv", columns, strict=True)}
        else:
            found |= {name: self._linear(layer.ports[name].component) for name in "qkv" if name in layer.shapes}
        heads, width = layer.shapes.get("q", (0, 0))
        if heads and len(found["q"].weight) == 2 * heads * width:
            # Gated attention puts each head's gate after its query.
            outputs = torch.arange(2 * heads * width).view(heads, 2, width)
            found |= {
                "gate": found["q"].outputs(outputs[:, 1].flatten()),
                "q": found["q"].outputs(outputs[:, 0].flatten()),
            }
        return found
