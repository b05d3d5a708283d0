"""Finding, in one model, the activations that an autoencoder's config names."""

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


class Input(NamedTuple):
    """A kind of site. With a `norm`, it is the site after that norm's scaling, and before its gain and bias."""

    site: str
    norm: Any = None


def preparation_at(network: Network, site: Site, training: Training) -> Preparation:
    """Work out how the coder gets its input at this site. One that was trained on another kind of site is refused."""
    given = Input("mlp_in" if training.is_transcoder else site.name)
    if training.reads:
        given = _input_named(network, site.layer, training.reads, training)
    if training.is_transcoder:
        _require_an_mlps_transcoder(network, site, training, given)
    else:
        _require_its_kind_of_site(site, training, given)
    if "refactor_factored_attn_matrices" in training.processing and given.site in REFACTORED:
        raise InputError(
            f"The autoencoder was trained with refactor_factored_attn_matrices, which gives {given.site} other "
            "coordinates than the model's own. Use one that was trained without it."
        )
    centred = "center_writing_weights" in training.processing and _can_be_centred(network)
    norm_centres = given.norm is not None and not given.norm.uses_rms_norm
    lacks_value_bias = "fold_value_biases" in training.processing and given.site in ("head", "v")
    return Preparation(
        trained_at=("mlp_out" if training.is_transcoder else given.site) if training.reads else None,
        reads=given.site if training.is_transcoder else None,
        offset=_value_bias(network, site, "fold_ln" in training.processing) if lacks_value_bias else None,
        centres=norm_centres or (centred and given.site in WRITTEN_TO_THE_STREAM),
        eps=None if given.norm is None else _eps_of(given.norm),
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


def _require_an_mlps_transcoder(network: Network, site: Site, training: Training, given: Input) -> None:
    reads, writes = training.reads, training.writes
    if site.name != "mlp_out":
        raise InputError(f"A transcoder reads an MLP's input and writes its output. Use mlp_out, not {site.name}.")
    if reads and given.site not in ("mlp_in", "resid_mid", "resid_pre"):
        raise InputError(f"The transcoder reads {reads.name}. Only one that reads an MLP's input can be a basis.")
    if writes is None:
        return
    in_another_layer = reads is not None and reads.layer != writes.layer
    if in_another_layer or _input_named(network, site.layer, writes, training).site != "mlp_out":
        raise InputError(f"The transcoder writes {writes.name}. Only one that writes its MLP's output can be a basis.")


def _require_its_kind_of_site(site: Site, training: Training, given: Input) -> None:
    """Refuse another kind of site, but for a coder of the stream between blocks, which may be tried anywhere in it."""
    if training.reads is None or given.site == site.name:
        return
    if given.site not in SITES:
        raise _no_site(training.reads)
    is_between_blocks = given.site in ("resid_pre", "resid_post") and given.norm is None
    if not (is_between_blocks and site.name.startswith("resid")):
        raise InputError(f"The autoencoder was trained on {training.reads.name}. Use {given.site}, not {site.name}.")


def _no_site(hook: Hook) -> InputError:
    return InputError(
        f"The autoencoder was trained on {hook.name}, which is none of this model's sites. Read that activation "
        "with hooks or model.run, and encode it yourself."
    )


def _input_named(network: Network, index: int, hook: Hook, training: Training) -> Input:
    if hook.part in SITE_OF:
        return Input(SITE_OF[hook.part])
    if not network.is_causal:
        raise _no_site(hook)
    if hook.part == "hook_embed" and "hook_pos_embed" not in network.points:
        return Input("resid_pre")
    layer = network.layers[index]
    before_mlp = "resid_pre" if network.parallel else "resid_mid"
    # In some parallel blocks, attention and the MLP share one norm.
    mlp_norm = layer.part("ln2") or (layer.part("ln1") if network.parallel else None)
    inputs = {"hook_mlp_in": Input(before_mlp), "mlp.hook_in": Input("mlp_in")}
    for name, norm, stream, reader in (
        ("ln1", layer.part("ln1"), "resid_pre", "attn_in"),
        ("ln2", mlp_norm, before_mlp, "mlp_in"),
    ):
        if norm is not None and _norms_come_first(network, layer):
            # With fold_ln, a norm's gain and bias are moved into the weights after it.
            normed = Input(stream, norm) if "fold_ln" in training.processing else Input(reader)
            inputs |= {f"{name}.hook_in": Input(stream), f"{name}.hook_normalized": Input(stream, norm)}
            inputs |= {f"{name}.hook_out": normed, f"{reader.removesuffix('_in')}.hook_in": normed}
    if found := inputs.get(hook.part) or _by_hook_point(network, index, hook.part) or _by_module(layer, hook.part):
        return found
    raise _no_site(hook)


def _norms_come_first(network: Network, layer: Layer) -> bool:
    """Some models have their norms after attention and the MLP, under the same names."""
    after_the_mlp = getattr(layer.block, "mlp_reads_resid_directly", False)
    return not after_the_mlp and getattr(network.config, "do_layer_norm_before", True)


def _by_hook_point(network: Network, index: int, part: str) -> Input | None:
    """TransformerLens has several names for most of its hook points."""
    point = network.points.get(f"blocks.{index}.{part}")
    hooks = network.layers[index].hooks
    return next((Input(site) for site, name in hooks.items() if network.points[name] is point), None)


def _by_module(layer: Layer, part: str) -> Input | None:
    """Find the site that is a module's output, or with the ending ".input" its input."""
    side = "in" if part.endswith(".input") else "out"
    path = part.removesuffix(".input").removesuffix(".output")
    module = unwrapped(layer.block)
    for name in path.split("."):
        module = unwrapped(layer.part("mlp") if path == "mlp" else getattr(module, name, None))
    if module is None:
        return None
    if side == "out" and module is unwrapped(layer.part("ln2")):
        return Input("mlp_in")
    places = layer.places.items()
    return next((Input(site) for site, at in places if at.module is module and (at.side, at.scale) == (side, 1)), None)


def _can_be_centred(network: Network) -> bool:
    """TransformerLens centres the stream only where every norm would subtract its mean anyway."""
    if not network.is_causal:
        return False
    config = network.bridge.cfg
    return config.normalization_type in ("LN", "LNPre") and not config.final_rms


def _eps_of(norm: Any) -> float:
    module = unwrapped(norm)
    return float(getattr(module, "eps", None) or getattr(module, "variance_epsilon", None) or norm.config.eps)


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
    bias = _output_of(layer.places["v"].component, stream).view(layer.shapes["v"]).float().cpu()
    if not bias.any():
        return None
    return bias.repeat_interleave(layer.shapes[site.name][0] // len(bias), dim=0).flatten()


def _output_of(component: Any, x: Tensor) -> Tensor:
    module = copied(component, {})
    weight = next(module.parameters(), None)
    return module(x if weight is None or weight.is_meta else x.to(weight.device))
