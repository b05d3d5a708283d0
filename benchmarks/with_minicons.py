"""Scoring with minicons, at its best batch size."""

import timeit
from collections.abc import Callable, Sequence

import numpy as np
from minicons import scorer

import interp
from benchmarks import inputs
from benchmarks.harness import Work


def _in_batches(sentences: list[str], scored: Callable[[list[str]], list[float]], sizes: Sequence[int]) -> Work:
    best = []

    def score(texts: list[str], size: int) -> list[float]:
        return [value for first in range(0, len(texts), size) for value in scored(texts[first : first + size])]

    def work(little: bool) -> np.ndarray:
        if not best:
            # The first warm-up finds its best batch size.
            score(sentences[:8], 8)
            middle = sentences[(len(sentences) - max(sizes)) // 2 :][: max(sizes)]
            best.append(min(sizes, key=lambda size: timeit.timeit(lambda: score(middle, size), number=1)))
        return np.array(score(sentences[:2] if little else sentences, best[-1]))

    return work


def _sides(*files: interp.Pairs) -> list[str]:
    return [text for pairs in files for pair in pairs for text in (pair.clean, pair.corrupt)]


def blimp() -> Work:
    model = scorer.IncrementalLMScorer(inputs.GPT2, "cpu")
    return _in_batches(
        _sides(*inputs.blimp()),
        lambda batch: model.sequence_score(batch, lambda x: x.sum(0).item(), bos_token=True),
        (8, 16, 32, 64, 128),
    )


def suites() -> Work:
    """Only each sentence's total, in bits, with no regions and no entropy."""
    model = scorer.IncrementalLMScorer(inputs.GPT2, "cpu")
    return _in_batches(
        [text.text for suite in inputs.suites() for text in suite],
        lambda batch: model.sequence_score(batch, lambda x: -x.sum(0).item() / np.log(2), bos_token=True),
        (8, 16, 32, 64, 128),
    )


def masked(variant: str, name: str = inputs.BERT) -> Work:
    model = scorer.MaskedLMScorer(name, "cpu")
    # minicons calls it by a name that transformers 5 has dropped.
    model.tokenizer.batch_encode_plus = model.tokenizer
    return _in_batches(
        _sides(inputs.masked_pairs()),
        lambda batch: model.sequence_score(batch, lambda x: x.sum(0).item(), PLL_metric=variant),
        (2, 4, 8, 16, 32),
    )
