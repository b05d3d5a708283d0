"""From a hub id or a folder to a TransformerBridge."""

from pathlib import Path
from typing import Any

import torch
from transformer_lens.model_bridge import TransformerBridge
from transformers import AutoConfig, AutoTokenizer
from transformers.utils import cached_file
from transformers.utils.hub import extract_commit_hash

from interp.errors import InputError, require_choice

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def is_bridge(source: object) -> bool:
    return isinstance(source, TransformerBridge)


def choose_device(device: str | torch.device | None) -> torch.device:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if device is None:
        return torch.device(next(kind for kind, present in available.items() if present))
    kind = str(device).partition(":")[0]
    require_choice("device", kind, available)
    if not available[kind]:
        raise InputError(f"This machine has no {kind} device. Leave the device out to get the best one.")
    count = torch.cuda.device_count() if kind == "cuda" else 1
    if str(device) not in (kind, *(f"{kind}:{index}" for index in range(count))):
        raise InputError(f'This machine has no device "{device}". Choose "{kind}", or number it from 0 to {count - 1}.')
    return torch.device(device)


def choose_dtype(dtype: str | torch.dtype | None, device: torch.device, saved: object) -> torch.dtype:
    """By default float32, but on CUDA the half precision that the checkpoint was `saved` in."""
    if dtype is None:
        dtype = saved if device.type == "cuda" and isinstance(saved, torch.dtype) else torch.float32
    name = str(dtype).removeprefix("torch.")
    require_choice("dtype", name, DTYPES)
    return DTYPES[name]


def boot(
    name: str,
    device: str | torch.device | None,
    dtype: str | torch.dtype | None,
    revision: str | None,
    device_map: Any,
    trust_remote_code: bool,
) -> tuple[TransformerBridge, str | None]:
    """The bridge, and for a hub id the commit that was loaded."""
    if device is not None and device_map is not None:
        raise InputError("Give device or device_map, not both.")
    place = choose_device(device)
    source = {"revision": revision, "trust_remote_code": trust_remote_code}
    try:
        config = AutoConfig.from_pretrained(name, **source)
        precision = choose_dtype(dtype, place, config.dtype)
        files = ("model.safetensors", "model.safetensors.index.json")
        found = (
            cached_file(name, file, revision=revision, _raise_exceptions_for_missing_entries=False) for file in files
        )
        if not (weights := next(filter(None, found), None)):
            raise InputError(f"{name} has no safetensors weights. Pickled weights are never loaded.")
        tokenizer = AutoTokenizer.from_pretrained(name, **source)
        bridge = TransformerBridge.boot_transformers(
            name,
            dtype=precision,
            tokenizer=tokenizer,
            **({"device": place} if device_map is None else {"device_map": device_map}),
            **source,
        )
        return bridge, None if Path(name).is_dir() else extract_commit_hash(weights, None) or revision
    except InputError:
        raise
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise InputError(
            f'Cannot load the model "{name}": {cause}\nCheck the hub id or folder. For a gated model, '
            "accept its licence on huggingface.co and run `hf auth login`."
        ) from error
