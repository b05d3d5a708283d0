"""Find, in one model, the activations that a coder's config names."""

from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from interp.backend.anatomy import Layer
from interp.backend.coder_configs import Hook, Preparation, Training
from interp.backend.modules import copied, unwrapped
from interp.backend.network import Network
from interp.backend.sites import HOOKS, SITES, Site
from interp.errors import InputError

# The sites that the config's names stand for in every model.
SITE_OF = {hook: site for site, hook in HOOKS.items()} | {
    **dict.fromkeys(("hook_in", "input"), "resid_pre"),
    **dict.fromkeys(("hook_out", "output", ""), "resid_post"),
    "hook_resid_mid": "resid_mid",
}
WRITTEN_TO_THE_STREAM = ("resid_pre", "resid_mid", "resid_post", "attn_out", "mlp_out")
# These options make the heads' activations depend on a decomposition of the weights.
REFACTORED = ("q", "k", "v", "head")


class _CoderInput(NamedTuple):
    """A kind of site. With a `norm`, it is the site after that norm's scaling, and before its gain and bias."""

    site: str
    norm: Any = None


def preparation_at(network: Network, site: Site, training: Training) -> Preparation:
    """Work out how the coder gets its input at this site. One that was trained on another kind of site is refused."""
    coder_input = _CoderInput("mlp_in" if training.is_transcoder else site.name)
    if training.reads:
        coder_input = _input_named(network, site.layer, training.reads, training)
    if training.is_transcoder:
        _require_transcoder_of_mlp(network, site, training, coder_input)
    else:
        _require_matching_site(site, training, coder_input)
    if "refactor_factored_attn_matrices" in training.processing and coder_input.site in REFACTORED:
        raise InputError(
            f"The autoencoder was trained with refactor_factored_attn_matrices, which gives {coder_input.site} other "
            "coordinates than the model's own. Use one that was trained without it."
        )
    centred = "center_writing_weights" in training.processing and _can_be_centred(network)
    eps, norm_centres = None, False
    if (norm := coder_input.norm) is not None:
        module, norm_centres = unwrapped(norm), not norm.uses_rms_norm
        eps = float(getattr(module, "eps", None) or getattr(module, "variance_epsilon", None) or norm.config.eps)
    lacks_value_bias = "fold_value_biases" in training.processing and coder_input.site in ("head", "v")
    trained_at = "mlp_out" if training.is_transcoder else coder_input.site
    return Preparation(
        trained_at=trained_at if training.reads else None,
        reads=coder_input.site if training.is_transcoder else None,
        offset=_value_bias(network, site, "fold_ln" in training.processing) if lacks_value_bias else None,
        centres=norm_centres or (centred and coder_input.site in WRITTEN_TO_THE_STREAM),
        eps=eps,
        centres_output=centred and training.is_transcoder,
    )


def site_trained_at(network: Network, training: Training) -> str | None:
    """Give the kind of site at which a coder is used, if its config tells."""
    if training.is_transcoder:
        return "mlp_out"
    if training.reads is None or training.reads.layer is None:
        return None
    site = _input_named(network, min(training.reads.layer, network.n_layers - 1), training.reads, training).site
    if site not in SITES:
        raise _no_site(training.reads)
    return site


def _require_transcoder_of_mlp(network: Network, site: Site, training: Training, coder_input: _CoderInput) -> None:
    reads, writes = training.reads, training.writes
    if site.name != "mlp_out":
        raise InputError(f"A transcoder reads an MLP's input and writes its output. Use mlp_out, not {site.name}.")
    if reads and coder_input.site not in ("mlp_in", "resid_mid", "resid_pre"):
        raise InputError(f"The transcoder reads {reads.name}. Only one that reads an MLP's input can be a basis.")
    if writes is None:
        return
    in_another_layer = reads is not None and reads.layer != writes.layer
    if in_another_layer or _input_named(network, site.layer, writes, training).site != "mlp_out":
        raise InputError(f"The transcoder writes {writes.name}. Only one that writes its MLP's output can be a basis.")


def _require_matching_site(site: Site, training: Training, coder_input: _CoderInput) -> None:
    """Refuse another kind of site. But a coder of the residual stream between blocks may be tried anywhere in it."""
    if training.reads is None or coder_input.site == site.name:
        return
    if coder_input.site not in SITES:
        raise _no_site(training.reads)
    is_between_blocks = coder_input.site in ("resid_pre", "resid_post") and coder_input.norm is None
    if not (is_between_blocks and site.name.startswith("resid")):
        raise InputError(
            f"The autoencoder was trained on {training.reads.name}. Use {coder_input.site}, not {site.name}."
        )


def _no_site(hook: Hook) -> InputError:
    return InputError(
        f"The autoencoder was trained on {hook.name}, which is none of this model's sites. Read that activation "
        "with hooks or model.run, and encode it yourself."
    )


def _input_named(network: Network, index: int, hook: Hook, training: Training) -> _CoderInput:
    """Find what a hook's name stands for in the layer `index` of this model."""
    if hook.part in SITE_OF:
        return _CoderInput(SITE_OF[hook.part])
    if not network.is_causal:
        raise _no_site(hook)
    if hook.part == "hook_embed" and "hook_pos_embed" not in network.points:
        return _CoderInput("resid_pre")
    layer = network.layers[index]
    before_mlp = "resid_pre" if network.parallel else "resid_mid"
    # In some parallel blocks, attention and the MLP share one norm.
    mlp_norm = layer.part("ln2") or (layer.part("ln1") if network.parallel else None)
    inputs = {"hook_mlp_in": _CoderInput(before_mlp), "mlp.hook_in": _CoderInput("mlp_in")}
    for name, norm, stream, reader in (
        ("ln1", layer.part("ln1"), "resid_pre", "attn_in"),
        ("ln2", mlp_norm, before_mlp, "mlp_in"),
    ):
        if norm is not None and _norms_come_first(network, layer):
            # With fold_ln, a norm's gain and bias are moved into the weights after it.
            normed = _CoderInput(stream, norm) if "fold_ln" in training.processing else _CoderInput(reader)
            inputs |= {f"{name}.hook_in": _CoderInput(stream), f"{name}.hook_normalized": _CoderInput(stream, norm)}
            inputs |= {f"{name}.hook_out": normed, f"{reader.removesuffix('_in')}.hook_in": normed}
    # TransformerLens has several names for most hook points, so the point itself is compared.
    point = network.points.get(f"blocks.{index}.{hook.part}")
    at_that_point = (_CoderInput(site) for site, name in layer.hooks.items() if network.points[name] is point)
    coder_input = inputs.get(hook.part) or next(at_that_point, None) or _by_module(layer, hook.part)
    if coder_input is None:
        raise _no_site(hook)
    return coder_input


def _norms_come_first(network: Network, layer: Layer) -> bool:
    """Some models have their norms after attention and the MLP, under the same names."""
    after_the_mlp = getattr(layer.block, "mlp_reads_resid_directly", False)
    return not after_the_mlp and getattr(network.config, "do_layer_norm_before", True)


def _by_module(layer: Layer, part: str) -> _CoderInput | None:
    """Find the site that is a module's output, or with the ending ".input" its input."""
    side = "in" if part.endswith(".input") else "out"
    path = part.removesuffix(".input").removesuffix(".output")
    module = unwrapped(layer.block)
    for name in path.split("."):
        module = unwrapped(layer.part("mlp") if path == "mlp" else getattr(module, name, None))
    if module is None:
        return None
    if side == "out" and module is unwrapped(layer.part("ln2")):
        return _CoderInput("mlp_in")
    for site, place in layer.ports.items():
        if place.module is module and place.side == side and place.scale == 1:
            return _CoderInput(site)
    return None


def _can_be_centred(network: Network) -> bool:
    """TransformerLens centres the stream only where every norm would subtract its mean anyway."""
    if not network.is_causal:
        return False
    config = network.bridge.cfg
    return config.normalization_type in ("LN", "LNPre") and not config.final_rms


@torch.no_grad()
def _value_bias(network: Network, site: Site, with_the_norms_bias: bool) -> Float[Tensor, " width"] | None:
    """Give the part of the values that is the same at every token. A head's `z` has it too, as a pattern sums to 1."""
    layer = network.layers[site.layer]
    if not network.is_causal or "v" not in layer.shapes:
        raise InputError(
            f"The autoencoder was trained with fold_value_biases, and the value bias of layer {site.layer} cannot be "
            "read. Use one that was trained without it."
        )
    stream = torch.zeros(1, network.d_model, dtype=network.dtype, device=network.device)
    if with_the_norms_bias and layer.part("ln1") is not None and _norms_come_first(network, layer):
        stream = _output_of(layer.part("ln1"), stream)
    bias = _output_of(layer.ports["v"].component, stream).view(layer.shapes["v"]).float().cpu()
    if not bias.any():
        return None
    return bias.repeat_interleave(layer.shapes[site.name][0] // len(bias), dim=0).flatten()


def _output_of(component: Any, x: Tensor) -> Tensor:
    module = copied(component, {})
    weight = next(module.parameters(), None)
    return module(x if weight is None or weight.is_meta else x.to(weight.device))
