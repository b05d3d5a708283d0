"""The fastest multiply on a CPU for each precision, and the weights that are packed for it while a job runs."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from interp.backend.devices import free_memory

# Gets rows, a weight `[out, in]` and a bias.
Multiply = Callable[[Tensor, Tensor, Tensor | None], Tensor]
# Packing costs about what it saves in so many multiplies.
USES_BEFORE_PACKING = 4
PACKED_SHARE = 1 / 8
# Fewer rows do not repay the widening of a weight, which is done for so many of its values at a time.
FEWEST_WIDENED_ROWS, WIDENED_VALUES = 8, 1 << 20


def on_onednn(
    x: Float[Tensor, "row in"], weight: Float[Tensor, "out in"], bias: Float[Tensor, " out"] | None
) -> Float[Tensor, "row out"]:
    if not weight.is_mkldnn:
        # A view with gaps is hundreds of times slower.
        weight = weight.T.contiguous().T if weight.stride(0) == 1 else weight.contiguous()
    # Each new shape compiles a kernel, in a millisecond, and keeps it, in a megabyte. So rows are rounded up
    # to one of eight sizes between two powers of two.
    spare = -len(x) % max(8, 2 ** len(x).bit_length() // 16)
    padded = torch.cat([x, x.new_zeros(spare, x.shape[1])]) if spare else x
    return torch.ops.mkldnn._linear_pointwise(padded, weight, bias, "none", [], "")[: len(x)]


def widened(
    x: Float[Tensor, "row in"], weight: Float[Tensor, "out in"], bias: Float[Tensor, " out"] | None
) -> Float[Tensor, "row out"]:
    """Multiply half-precision numbers in float32 and round once, as a processor that has them does."""
    if len(x) < FEWEST_WIDENED_ROWS:
        return functional.linear(x, weight, bias)
    wide, out = x.float(), x.new_empty(len(x), len(weight))
    size = max(WIDENED_VALUES // x.shape[1], 256)
    for start in range(0, len(weight), size):
        some = slice(start, start + size)
        own = None if bias is None else bias[some].float()
        out[:, some] = MULTIPLIES.get(torch.float32, functional.linear)(wide, weight[some].float(), own)
    return out


def multiplies_for(cpu: Mapping[str, Any], has_onednn: bool) -> dict[torch.dtype, Multiply]:
    """The multiply of each precision for which torch's own is not the fastest on this processor."""
    found: dict[torch.dtype, Multiply] = {}
    # torch's own is MKL's, which is the faster on Intel but leaves AVX-512 unused on AMD. Only AMD has SSE4a.
    if has_onednn and cpu.get("avx512_f") and cpu.get("sse4a"):
        found[torch.float32] = on_onednn
    for dtype, name in ((torch.bfloat16, "bf16"), (torch.float16, "fp16")):
        if cpu.get("avx2") and not (cpu.get(f"avx512_{name}") or cpu.get(f"amx_{name}")):
            found[dtype] = widened
        elif cpu.get("avx2") and has_onednn and dtype == torch.bfloat16:
            found[dtype] = on_onednn
    return found


MULTIPLIES = multiplies_for(torch.cpu.get_capabilities(), torch.backends.mkldnn.is_available())


class Packs:
    """Copies of weights in oneDNN's own layout, which it would otherwise make again for each multiply.

    None outlives its job, so they take no memory between calls. After an edit, a weight has a new owner and is packed
    anew.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.drop()

    def drop(self) -> None:
        """Free them all, and make no more until the next job."""
        self._room = 0
        self._uses: WeakKeyDictionary[object, int] = WeakKeyDictionary()
        self._packed: WeakKeyDictionary[object, Tensor] = WeakKeyDictionary()

    @contextmanager
    def for_a_job(self) -> Iterator[None]:
        self.drop()
        self._room = int(PACKED_SHARE * free_memory(torch.device("cpu")))
        try:
            yield
        finally:
            self.drop()

    def of(self, owner: object, weight: Float[Tensor, "out in"]) -> Float[Tensor, "out in"]:
        """The owner's weight, packed once it has been used often enough, if there is room."""
        if (packed := self._packed.get(owner)) is not None:
            return packed
        with self._lock:
            kept = self._packed
            self._uses[owner] = uses = self._uses.get(owner, 0) + 1
            if uses != USES_BEFORE_PACKING + 1 or weight.nbytes > self._room:
                return weight
            self._room -= weight.nbytes
        kept[owner] = packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous())
        return packed


PACKS = Packs()
