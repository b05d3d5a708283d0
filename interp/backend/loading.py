"""From a hub id or a folder to a network. Nothing is ever installed, and no pickle is read."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from transformer_lens.model_bridge import TransformerBridge
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForMaskedLM,
    AutoTokenizer,
)
from transformers.utils import cached_file
from transformers.utils.hub import extract_commit_hash

from interp.backend.bridging import architecture_of, bridged, is_multimodal, to_hand_over, without_empty_parts
from interp.backend.devices import choose_device, default_dtype, named_dtype
from interp.backend.encoder import Encoder, is_masked
from interp.backend.network import Network
from interp.errors import InputError, first_line, warn

WEIGHTS = ("model.safetensors", "model.safetensors.index.json")


@dataclass(frozen=True)
class Source:
    name: str
    revision: str | None
    trust_remote_code: bool

    @property
    def options(self) -> dict[str, Any]:
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}

    def file(self, *names: str) -> str | None:
        """The first of these files that it has."""
        found = (
            cached_file(self.name, name, revision=self.revision, _raise_exceptions_for_missing_entries=False)
            for name in names
        )
        return next(filter(None, found), None)

    def tokenizer(self) -> Any:
        # With mistral-common installed, transformers would prefer its tokenizer, which does not give characters.
        return AutoTokenizer.from_pretrained(self.name, mistral_format=False, **self.options)


@contextmanager
def explaining(name: str) -> Iterator[None]:
    """Say why a model cannot be loaded, in one message."""
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, ImportError, NotImplementedError) as error:
        cause = first_line(error)
        advice = (
            "\nCheck the hub id or folder. For a gated model, "
            "accept its licence on huggingface.co and run `hf auth login`."
        )
        raise InputError(f'Cannot load the model "{name}": {cause}{advice * isinstance(error, OSError)}') from error


def boot(
    source: Source,
    device: str | torch.device | None,
    dtype: str | torch.dtype | None,
    device_map: Any,
    tokenizer: Any,
    masking: str,
) -> tuple[Network, str | None]:
    """The network, and for a hub id the commit that was loaded."""
    if device is not None and device_map is not None:
        raise InputError("Give device or device_map, not both.")
    place, precision = choose_device(device), None if dtype is None else named_dtype(dtype)
    with explaining(source.name):
        adapter = _adapter_of(source)
        base = adapter[0] if adapter else source
        config = AutoConfig.from_pretrained(base.name, **base.options)
        if not (weights := base.file(*WEIGHTS)):
            raise InputError(f"{base.name} has no safetensors weights. Pickled weights are never loaded.")
        architecture = None if is_multimodal(config) or is_masked(config) else architecture_of(config, base.name)
        precision = precision or _default_dtype(config, base, place, device_map is not None)
        tokenizer = (
            tokenizer or (source if source.file("tokenizer_config.json", "tokenizer.json") else base).tokenizer()
        )

        def load_on(place: torch.device) -> Network:
            options = {"dtype": precision, "device_map": device_map or {"": place}, "use_safetensors": True}
            if is_masked(config):
                model = _with_its_head(base, options)
                return Encoder(
                    _adapted(model, source).get_base_model() if adapter else model, tokenizer, source.name, masking
                )
            if adapter or architecture is None or getattr(config, "quantization_config", None):
                model = _kind_of(config).from_pretrained(
                    base.name, attn_implementation="eager", **options, **base.options
                )
                return bridged(_adapted(model, source) if adapter else model, tokenizer, source.name, follow=False)
            placing = {"device": place} if device_map is None else {"device_map": device_map}
            # For a model that it takes for multimodal, TransformerLens would run pip.
            with mock.patch("transformer_lens.model_bridge.sources.transformers.source.load_modality_processor"):
                overrides = {"architectures": [architecture]}
                bridge = TransformerBridge.boot_transformers(
                    source.name,
                    overrides,
                    dtype=precision,
                    tokenizer=to_hand_over(tokenizer),
                    **placing,
                    **source.options,
                )
            return Network(without_empty_parts(bridge))

        network = load_on(place)
        if place.type == "mps" and device_map is None:
            network = _if_it_agrees(network, load_on(torch.device("cpu")), asked=device is not None)
        return network, None if Path(source.name).is_dir() else extract_commit_hash(
            adapter[1] if adapter else weights, None
        ) or source.revision


def _kind_of(config: Any) -> Any:
    if is_masked(config):
        return AutoModelForMaskedLM
    return AutoModelForImageTextToText if is_multimodal(config) else AutoModelForCausalLM


def _with_its_head(source: Source, options: dict[str, Any]) -> Any:
    """transformers would give random weights to a head that the checkpoint lacks."""
    verbosity = transformers.logging.get_verbosity()
    # It would list the heads for other tasks, which BERT's checkpoints have too.
    transformers.logging.set_verbosity_error()
    try:
        model, found = AutoModelForMaskedLM.from_pretrained(
            source.name, output_loading_info=True, **options, **source.options
        )
    finally:
        transformers.logging.set_verbosity(verbosity)
    if found["missing_keys"]:
        raise InputError(
            f"{source.name} has no language-model head, or not all of it: it lacks {min(found['missing_keys'])}."
        )
    return model


def _adapter_of(source: Source) -> tuple[Source, str] | None:
    """The base model, and the file of the adapter's weights."""
    if not (config := source.file("adapter_config.json")):
        return None
    if not (weights := source.file("adapter_model.safetensors")):
        raise InputError(f"{source.name} has no adapter in safetensors. Pickled weights are never loaded.")
    if not find_spec("peft"):
        raise InputError(f"{source.name} is an adapter, which needs PEFT: pip install peft.")
    described = json.loads(Path(config).read_text("utf-8"))
    if not described.get("base_model_name_or_path"):
        raise InputError(f"{source.name} does not name its base model. Load it with PEFT, and pass that model.")
    return Source(described["base_model_name_or_path"], described.get("revision"), source.trust_remote_code), weights


def _adapted(model: Any, source: Source) -> Any:
    from peft import PeftModel

    return PeftModel.from_pretrained(model, source.name, revision=source.revision, torch_device="cpu")


def _default_dtype(config: Any, source: Source, place: torch.device, spread: bool) -> torch.dtype:
    if place.type == "cpu":
        return torch.float32
    saved = config.get_text_config().dtype or config.dtype
    with torch.device("meta"):
        parameters = _kind_of(config).from_config(config, trust_remote_code=source.trust_remote_code).num_parameters()
    return default_dtype(parameters, saved, place, spread)


@torch.no_grad()
def _if_it_agrees(network: Network, on_cpu: Network, asked: bool) -> Network:
    """MPS has given wrong numbers for some kernels, with no error. So it is compared with the CPU."""
    ids = network.tokenizer("When the shop closed, the two of them walked home.", return_tensors="pt")["input_ids"]
    found, expected = (own.plain_logits(ids).float().log_softmax(-1).cpu() for own in (network, on_cpu))
    if (found - expected).abs().max() <= expected.abs().max() * (0.05 if network.is_coarse else 1e-3):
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
    """From a model in memory, which is left as it is."""
    name = model.name_or_path or type(model).__name__
    if tokenizer is None and not model.name_or_path:
        raise InputError("This model does not say where it came from, so its tokenizer is unknown. Pass tokenizer=.")
    with explaining(name):
        tokenizer = tokenizer or Source(name, None, trust_remote_code).tokenizer()
        if is_masked(model.config):
            return Encoder(model.get_base_model() if hasattr(model, "peft_config") else model, tokenizer, name, masking)
        return bridged(model, tokenizer, name, follow=True)
