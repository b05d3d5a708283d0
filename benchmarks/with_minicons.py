"""Scoring BLiMP with minicons."""

import timeit

import numpy as np
from minicons import scorer

from benchmarks import inputs
from benchmarks.harness import Work


def blimp() -> Work:
    model = scorer.IncrementalLMScorer(inputs.GPT2, "cpu")
    sentences = [text for pairs in inputs.blimp() for pair in pairs for text in (pair.clean, pair.corrupt)]
    best = []

    def score(texts: list[str], size: int) -> list[float]:
        batches = (texts[first : first + size] for first in range(0, len(texts), size))
        return [
            value
            for batch in batches
            for value in model.sequence_score(batch, lambda x: x.sum(0).item(), bos_token=True)
        ]

    def work(little: bool) -> np.ndarray:
        if not best:
            # The first warm-up finds its best batch size.
            score(sentences[:8], 8)
            best.append(
                min(
                    (8, 16, 32, 64, 128),
                    key=lambda size: timeit.timeit(lambda: score(sentences[1936:2064], size), number=1),
                )
            )
        return np.array(score(sentences[:2] if little else sentences, best[-1]))

    return work
