"""Load a network from a hub id or a folder (`boot`), or take over a model in memory (`adopt`).

Nothing is ever installed, and no pickle is read.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.model_bridge.sources.transformers.helpers import get_hf_model_class_for_architecture
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForMaskedLM
from transformers.utils.hub import extract_commit_hash

from interp.backend.bridge_network import BridgeNetwork
from interp.backend.bridging import architecture_of, bridge_model, is_multimodal, nameless_copy, without_empty_parts
from interp.backend.checkpoint import ADAPTER_WEIGHTS, WEIGHTS, Checkpoint
from interp.backend.completeness import StrictLoader, require_a_language_model
from interp.backend.devices import choose_device, default_dtype, named_dtype
from interp.backend.encoder import Encoder, is_masked
from interp.backend.network import Network
from interp.errors import InputError, first_line, warn

# The module in which TransformerLens boots a bridge.
_BOOT_MODULE = "transformer_lens.model_bridge.sources.transformers.source"


@contextmanager
def _explaining_failure(name: str) -> Iterator[None]:
    """Turn the libraries' many errors into one that says why the model cannot be loaded."""
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, ImportError, NotImplementedError) as error:
        message = f'Cannot load the model "{name}": {first_line(error)}'
        if isinstance(error, OSError):
            message += (
                "\nCheck the hub id or folder. For a gated model, "
                "accept its licence on huggingface.co and run `hf auth login`."
            )
        raise InputError(message) from error


def boot(
    source: Checkpoint,
    device: str | torch.device | None,
    dtype: str | torch.dtype | None,
    device_map: Any,
    tokenizer: Any,
    masking: str,
) -> tuple[Network, str | None]:
    """Load the network. For a hub id, also give the commit that was loaded."""
    if device is not None and device_map is not None:
        raise InputError("Give device or device_map, not both.")
    source.require_its_revision()
    target = choose_device(device)
    precision = None if dtype is None else named_dtype(dtype)
    with _explaining_failure(source.name):
        base = source.adapters_base() or source
        is_adapter = base is not source
        base.require_a_config()
        base.require_one_set_of_weights()
        config = AutoConfig.from_pretrained(base.location, **base.options)
        weights = base.file(*WEIGHTS)
        if not weights:
            raise InputError(
                f"{base.name} has no safetensors weights, and pickled weights are never loaded. If you trust them, "
                "load the model with transformers and pass that."
            )
        architecture = None if is_multimodal(config) or is_masked(config) else architecture_of(config, base.name)
        precision = precision or _default_dtype(config, base, target, device_map is not None)
        saved_as = config.architectures or ()
        if tokenizer is None:
            has_tokenizer = source.file("tokenizer_config.json", "tokenizer.json")
            tokenizer = source.tokenizer() if has_tokenizer else base.tokenizer()

        def load_on(target: torch.device) -> Network:
            # TransformerLens loads a plain decoder itself. Any other model is loaded by transformers, and then wrapped.
            if architecture and not is_adapter and not getattr(config, "quantization_config", None):
                loader = StrictLoader(get_hf_model_class_for_architecture(architecture), base.name, saved_as)
                placing = {"device": target} if device_map is None else {"device_map": device_map}
                return BridgeNetwork(_boot_bridge(source, loader, architecture, tokenizer, dtype=precision, **placing))
            options = {"dtype": precision, "device_map": {"": target} if device_map is None else device_map}
            if not is_masked(config):
                options["attn_implementation"] = "eager"
            loader = StrictLoader(_auto_class(config), base.name, saved_as)
            model = loader.from_pretrained(base.location, **options, **base.options)
            if is_adapter:
                model = _with_adapter(model, source)
            if is_masked(config):
                return Encoder(model.get_base_model() if is_adapter else model, tokenizer, source.name, masking)
            return bridge_model(model, tokenizer, source.name, follow=False)

        network = load_on(target)
        if target.type == "mps" and device_map is None:
            network = _checked_against_cpu(network, load_on(torch.device("cpu")), asked=device is not None)
        if source.folder:
            return network, None
        commit = extract_commit_hash(source.file(ADAPTER_WEIGHTS) if is_adapter else weights, None)
        return network, commit or source.revision


def _boot_bridge(source: Checkpoint, loader: StrictLoader, architecture: str, tokenizer: Any, **options: Any) -> Any:
    """Let TransformerLens load the model, since it knows what some families need before they can be loaded."""
    with (
        # For a model that it takes for multimodal, it would run pip.
        mock.patch(f"{_BOOT_MODULE}.load_modality_processor"),
        # It would take some names for its own aliases of other models.
        mock.patch(f"{_BOOT_MODULE}.resolve_model_alias", return_value=None),
    ):
        bridge = TransformerBridge.boot_transformers(
            source.location,
            {"architectures": [architecture]},
            model_class=loader,
            tokenizer=nameless_copy(tokenizer),
            **options,
            **source.options,
        )
    bridge.cfg.model_name = source.name
    return without_empty_parts(bridge)


def _auto_class(config: Any) -> Any:
    if is_masked(config):
        return AutoModelForMaskedLM
    return AutoModelForImageTextToText if is_multimodal(config) else AutoModelForCausalLM


def _with_adapter(model: Any, source: Checkpoint) -> Any:
    from peft import PeftModel

    try:
        return PeftModel.from_pretrained(
            model, source.location, revision=source.revision, torch_device="cpu", strict_adapter_check="error"
        )
    except (RuntimeError, ValueError) as error:
        if not (cause := re.search("(size mismatch|(missing|unexpected) adapter keys).{,150}", str(error))):
            raise
        raise InputError(
            f"The weights of the adapter {source.name} do not fit its config or its base model: {cause[0]}. Use the "
            "base model and the adapter_config.json that it was trained with."
        ) from None


def _default_dtype(config: Any, source: Checkpoint, target: torch.device, spread: bool) -> torch.dtype:
    if target.type == "cpu":
        return torch.float32
    saved = config.get_text_config().dtype or config.dtype
    with torch.device("meta"):
        parameters = (
            _auto_class(config).from_config(config, trust_remote_code=source.trust_remote_code).num_parameters()
        )
    return default_dtype(parameters, saved, target, spread)


@torch.no_grad()
def _checked_against_cpu(network: Network, on_cpu: Network, asked: bool) -> Network:
    """Keep the network on MPS only if it agrees with the CPU. Some MPS kernels have silently given wrong numbers."""
    ids = network.tokenizer("When the shop closed, the two of them walked home.", return_tensors="np")["input_ids"]
    rows = np.arange(ids.size)
    actual, expected = (each.forward_pass()(ids, {}, rows).log_softmax(-1).cpu() for each in (network, on_cpu))
    if (actual - expected).abs().max() <= expected.abs().max() * (0.05 if network.is_coarse else 1e-3):
        return network
    if asked:
        raise InputError(f'On {network.device.type} this model gives other numbers than on the CPU. Use device="cpu".')
    warn(f"Using the CPU, because on {network.device.type} this model gives other numbers.")
    return on_cpu


def is_bridge(source: object) -> bool:
    return isinstance(source, TransformerBridge)


def is_in_memory(source: object) -> bool:
    """Whether it is a model of transformers or of PEFT."""
    is_peft = (
        isinstance(source, torch.nn.Module) and hasattr(source, "peft_config") and hasattr(source, "get_base_model")
    )
    return is_peft or isinstance(source, transformers.PreTrainedModel)


def adopt(model: Any, tokenizer: Any, trust_remote_code: bool, masking: str) -> Network:
    """Make a network of a bridge or of a model in memory, which is left as it is."""
    if is_bridge(model):
        network = BridgeNetwork(model)
        require_a_language_model(network.model, network.name)
        return network
    name = model.name_or_path or type(model).__name__
    if tokenizer is None and not model.name_or_path:
        raise InputError("This model does not say where it came from, so its tokenizer is unknown. Pass tokenizer=.")
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    with _explaining_failure(name):
        require_a_language_model(inner, name)
        if tokenizer is None:
            tokenizer = Checkpoint.named(name, None, trust_remote_code).tokenizer()
        if is_masked(model.config):
            return Encoder(inner, tokenizer, name, masking)
        return bridge_model(model, tokenizer, name, follow=True)
