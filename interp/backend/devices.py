"""The device and the precision that a model is loaded with."""

import psutil
import torch

from interp.errors import InputError, require_choice

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
# Of a GPU's free memory, the weights may take this share in float32. The rest is for cached runs and batches.
WEIGHTS_SHARE = 0.6


def free_memory(device: torch.device) -> int:
    """Give the device's free memory in bytes. Accelerators other than CUDA's share the host's memory, or do not say."""
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available


def choose_device(device: str | torch.device | None) -> torch.device:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if device is None:
        return torch.device(next(kind for kind, present in available.items() if present))
    kind = str(device).partition(":")[0]
    # Another backend, such as xpu, is taken only by name.
    backend = getattr(torch, kind, None)
    if kind not in available and hasattr(backend, "device_count"):
        available[kind] = torch.get_device_module(kind).is_available()
    require_choice("device", kind, available)
    if not available[kind]:
        raise InputError(f"This machine has no {kind} device. Leave the device out to get the best one.")
    count = 1 if kind in ("cpu", "mps") else torch.get_device_module(kind).device_count()
    if str(device) not in (kind, *(f"{kind}:{index}" for index in range(count))):
        raise InputError(f'This machine has no device "{device}". Choose "{kind}", or number it from 0 to {count - 1}.')
    return torch.device(device)


def named_dtype(dtype: str | torch.dtype) -> torch.dtype:
    name = str(dtype).removeprefix("torch.")
    require_choice("dtype", name, DTYPES)
    return DTYPES[name]


def default_dtype(parameters: int, saved: object, device: torch.device, spread: bool) -> torch.dtype:
    """Choose float32 if it fits on the device, or on all if the model is `spread`. Otherwise keep the `saved` one."""
    devices = [device]
    if spread and device.type == "cuda":
        devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    fits = device.type == "cpu" or 4 * parameters <= WEIGHTS_SHARE * sum(map(free_memory, devices))
    return torch.float32 if fits or saved not in DTYPES.values() else named_dtype(str(saved))
