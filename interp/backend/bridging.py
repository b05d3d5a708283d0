"""Wrap a model of transformers, perhaps adapted, quantised or multimodal, in a TransformerLens bridge.

A *joint* is one projection that computes several things at once, such as q, k and v. The bridge splits it into parts.
"""

from copy import deepcopy
from typing import Any

import torch
from torch import nn
from transformer_lens.factories.architecture_adapter_factory import SUPPORTED_ARCHITECTURES
from transformer_lens.model_bridge.sources import build_bridge_from_module
from transformer_lens.model_bridge.sources._hf_format import determine_architecture_from_hf_config
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
from transformers.pytorch_utils import Conv1D

from interp.backend.bridge_network import BridgeNetwork
from interp.backend.joints import JointPart
from interp.backend.linear import features, matrix_of
from interp.backend.mirror import Mirror
from interp.backend.modules import is_component
from interp.backend.network import Network
from interp.errors import InputError

# transformers' names for a projection that TransformerLens splits.
_JOINT_NAMES = ("c_attn", "query_key_value", "qkv_proj", "Wqkv", "gate_up_proj")


def is_multimodal(config: Any) -> bool:
    return type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and config.get_text_config() is not config


def architecture_of(config: Any, name: str) -> str:
    """Give TransformerLens's name for the architecture, whose letter case may differ from transformers'."""
    if getattr(config, "is_encoder_decoder", False):
        raise InputError(f"{name} is not a decoder-only language model.")
    known = {architecture.casefold(): architecture for architecture in SUPPORTED_ARCHITECTURES}
    for architecture in config.architectures or ():
        if architecture.casefold() in known:
            return known[architecture.casefold()]
    try:
        return determine_architecture_from_hf_config(config)
    except ValueError:
        kind = ", ".join(config.architectures or [config.model_type])
        raise InputError(f"Cannot load {name}: TransformerLens has no adapter for its architecture, {kind}.") from None


def bridge_model(model: Any, tokenizer: Any, name: str, follow: bool) -> Network:
    """Make a network of the model. With `follow`, it works on a `Mirror`, and the user's model is left as it is."""
    if hasattr(model, "get_base_model"):
        _require_weights_alone(model, name)
        model = model.get_base_model()
    if any(map(is_component, model.modules())):
        raise InputError("This model is inside a TransformerBridge already. Pass that bridge.")
    if not model.can_generate():
        raise InputError(f"A {type(model).__name__} has no language-model head. Load it with AutoModelForCausalLM.")
    mirror = Mirror(model) if follow else None
    model = _text_model(mirror.copy if mirror else model)
    model.set_attn_implementation("eager")
    config = deepcopy(model.config)
    config.architectures = [type(model).__name__, *(config.architectures or ())]
    quantised = _stand_in_for_quantised_joints(model)
    bridge = build_bridge_from_module(
        model, architecture_of(config, name), hf_config=config, tokenizer=nameless_copy(tokenizer), model_name=name
    )
    network = BridgeNetwork(without_empty_parts(bridge), mirror)
    # The bridge's parts of a joint projection are copies of its weights, which would miss an adapter or an edit.
    for joint in (joint for layer in network.layers for joint in layer.joints):
        for part, columns in zip(joint.parts, joint.columns() or (), strict=False):
            part._modules["_original_component"] = JointPart(quantised.get(joint.module, joint.module), columns)
    for module in network.modules:
        module._modules.update({key: quantised[child] for key, child in module._modules.items() if child in quantised})
    network.notice_changes()
    return network


def nameless_copy(tokenizer: Any) -> Any:
    """Copy a tokenizer for TransformerLens, which changes it. One with a name would be reloaded, losing any edits."""
    copy = deepcopy(tokenizer)
    copy.name_or_path = copy.init_kwargs["name_or_path"] = ""
    return copy


def without_empty_parts(bridge: Any) -> Any:
    """Remove the empty final norm that TransformerLens adds to a model without one, such as OPT-350m. It cannot run."""
    norm = getattr(bridge, "ln_final", None)
    if norm is not None and norm.original_component is None:
        for module in list(bridge.original_model.modules()):
            module._modules.update({name: None for name, child in module._modules.items() if child is norm})
    return bridge


def _require_weights_alone(model: Any, name: str) -> None:
    for config in model.peft_config.values():
        if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
            raise InputError(
                f"The adapter of {name} adds tokens or waits for some. Only those that act on weights are supported."
            )


def _text_model(model: Any) -> Any:
    """Reduce a multimodal model to a causal language model with the same decoder and head, if there is such a class."""
    config = model.config.get_text_config()
    if not is_multimodal(model.config) or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return model
    with torch.device("meta"):
        text = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)](config)
    decoder = model.get_decoder()
    setattr(text, text.base_model_prefix, decoder.base_model if decoder.can_generate() else decoder)
    text.set_output_embeddings(model.get_output_embeddings())
    text.generation_config = model.generation_config
    return text.eval()


def _stand_in_for_quantised_joints(model: nn.Module) -> dict[nn.Module, nn.Module]:
    """Replace each quantised joint by a plain layer, and give a map from these stand-ins back to the real ones.

    TransformerLens cannot split packed weights. A stand-in's weights for output i are all i, so the parts that
    TransformerLens cuts from it show which outputs each of them takes.
    """
    real = {}
    for owner in list(model.modules()):
        for name in _JOINT_NAMES:
            joint: Any = owner._modules.get(name)
            if joint is not None and not matrix_of(joint).is_floating_point():
                inputs, outputs = features(joint)
                transposed = getattr(getattr(joint, "base_layer", joint), "source_cls", None) is Conv1D
                with torch.device("meta"):
                    plain = Conv1D(outputs, inputs) if transposed else nn.Linear(inputs, outputs)
                numbers = torch.arange(outputs, dtype=torch.float32, device=matrix_of(joint).device)
                weight = numbers[:, None].expand(outputs, inputs)
                plain.weight, plain.bias = nn.Parameter(weight.T if transposed else weight), nn.Parameter(numbers)
                owner._modules[name] = plain
                real[plain] = joint
    return real
