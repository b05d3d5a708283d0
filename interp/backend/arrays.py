"""A user's array, from memory or from a file."""

import math
from contextlib import suppress
from os import PathLike
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from interp.errors import InputError, first_line
from interp.stimuli.formats import existing_file

MOST_NUMBERS = 1 << 28


@torch.inference_mode(False)
def as_tensor(numbers: Any) -> Tensor:
    """Copy a user's array, list or number into a float32 tensor on the CPU."""
    if isinstance(numbers, np.ndarray | Tensor) and math.prod(numbers.shape) > MOST_NUMBERS:
        raise InputError(
            f"An array of shape {list(numbers.shape)} has more than the limit of {MOST_NUMBERS:,} numbers."
        )
    if isinstance(numbers, range) and numbers[MOST_NUMBERS:]:  # The `len` of a huge range overflows.
        raise InputError(f"{numbers} has more than the limit of {MOST_NUMBERS:,} numbers.")
    tensor = numbers.detach() if isinstance(numbers, Tensor) else None
    with suppress(ValueError, TypeError, RuntimeError):
        if tensor is None and np.asarray(numbers).dtype.kind in "fiu":
            tensor = torch.from_numpy(np.array(numbers, dtype=np.float64, order="C"))
    if tensor is None or tensor.is_complex() or tensor.dtype == torch.bool or not tensor.numel():
        raise InputError(f"Expected an array of real numbers, from numpy or torch, not {numbers!r:.60}.")
    return tensor.to("cpu", torch.float32, copy=True).contiguous()


def read_arrays(file: str | PathLike[str]) -> np.ndarray | Tensor | dict[str, Tensor]:
    """Read the file's array or, if it has several, a dict of them by the names of their sites."""
    path = existing_file(file)
    suffix = path.suffix.lower()
    if suffix not in (".npy", ".safetensors"):
        raise InputError(f"Cannot read {path.name} as a vector. Save it as .npy or .safetensors.")
    try:
        if suffix == ".npy":
            return np.lib.format.open_memmap(path, mode="r")
        arrays = load_file(path)
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(f"Cannot read {path.name}: {first_line(error)}") from None
    return next(iter(arrays.values())) if len(arrays) == 1 else arrays
