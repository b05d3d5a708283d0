"""The machine's best float32 matrix-multiply rate, and the arithmetic that replaying the head sweep needs."""

import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch

from benchmarks.harness import Work

CALLS = 4


def head_sweep_gflop(
    pairs: int = 8, length: int = 15, changed: int = 5, layers: int = 12, heads: int = 12, width: int = 768
) -> float:
    """A token costs a block 24 × width² operations: a twelfth each for q, k, v and o, and the rest for the MLP."""
    last = changed * 2 / 12 + 10 / 12
    cells = sum(changed * 9 / 12 + changed * (layers - 2 - layer) + last for layer in range(layers - 1)) + 9 / 12
    return pairs * (heads * cells + (length + changed) * layers) * 24 * width**2 / 1e9


def rate() -> Work:
    """GFLOP/s: the best of MKL and oneDNN, packed or not, on three shapes, with shared threads or a stream each."""
    calls = []
    for rows, inner, outer in ((384, 768, 3072), (768, 3072, 768), (768, 768, 768)):
        x, weight, flop = torch.randn(rows, inner), torch.randn(outer, inner), 2 * rows * inner * outer
        layouts = [weight, weight.T.contiguous().T]
        calls += [(flop, partial(torch.nn.functional.linear, x, laid_out)) for laid_out in layouts]
        if torch.backends.mkldnn.is_available():
            layouts.append(torch.ops.mkldnn._reorder_linear_weight(weight, rows))
            multiply = torch.ops.mkldnn._linear_pointwise
            calls += [(flop, partial(multiply, x, laid_out, None, "none", [], "")) for laid_out in layouts]
    threads = torch.get_num_threads()

    def best(streams: int) -> float:
        with ThreadPoolExecutor(streams, initializer=_use_threads, initargs=[threads // streams]) as pool:

            def seconds(call: Callable[[], object]) -> float:
                together = partial(pool.map, lambda _: timeit.timeit(call, number=CALLS), range(streams))
                return min(timeit.repeat(lambda: list(together()), number=1, repeat=4))

            return max(flop * CALLS * streams / seconds(call) / 1e9 for flop, call in calls)

    return lambda little: np.array(max(best(1), best(threads)))


def _use_threads(count: int) -> None:
    # A thread takes torch's default when it first asks, which would undo the next line.
    torch.get_num_threads()
    torch.set_num_threads(count)
