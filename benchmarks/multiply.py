"""The machine's best float32 matrix-multiply rate, and the arithmetic that replaying the head sweep needs."""

import timeit
from functools import partial

import numpy as np
import torch

from benchmarks.harness import Work


def head_sweep_gflop(
    pairs: int = 8, length: int = 15, changed: int = 5, layers: int = 12, heads: int = 12, width: int = 768
) -> float:
    """A token costs a block 24 × width² operations: a twelfth each for q, k, v and o, and the rest for the MLP."""
    last = changed * 2 / 12 + 10 / 12
    cells = sum(changed * 9 / 12 + changed * (layers - 2 - layer) + last for layer in range(layers - 1)) + 9 / 12
    return pairs * (heads * cells + (length + changed) * layers) * 24 * width**2 / 1e9


def rate() -> Work:
    """GFLOP/s: the best of twenty tries with each of two libraries and three shapes."""
    calls = []
    for rows, inner, outer in ((384, 768, 3072), (768, 3072, 768), (768, 768, 768)):
        x, weight = torch.randn(rows, inner), torch.randn(outer, inner)
        calls.append((2 * rows * inner * outer, partial(torch.nn.functional.linear, x, weight)))
        if torch.backends.mkldnn.is_available():
            packed = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
            calls.append((calls[-1][0], partial(torch.ops.mkldnn._linear_pointwise, x, packed, None, "none", [], "")))
    return lambda little: np.array(
        max(flop / min(timeit.repeat(call, number=1, repeat=20)) / 1e9 for flop, call in calls)
    )
