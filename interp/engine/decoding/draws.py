"""How a next token is drawn. A *draw* is one continuation of a prompt, with a random generator of its own."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

from interp.errors import InputError, require_count

BUCKET = 256


@dataclass(frozen=True)
class Decoding:
    """A temperature of 0 is greedy. `top_k` applies before `top_p`, as in transformers."""

    max_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int | None = None
    beams: int = 1

    def __post_init__(self) -> None:
        require_count("max_tokens", self.max_tokens)
        require_count("beams", self.beams)
        if self.top_k is not None:
            require_count("top_k", self.top_k)
        if not self.temperature >= 0 or not 0 < self.top_p <= 1:
            raise InputError("temperature must be 0 or more, and top_p above 0 and at most 1.")


@dataclass
class Draw:
    """One continuation of `prompt`. `logprobs` are the model's own, before temperature and truncation."""

    prompt: tuple[int, ...]
    random: np.random.Generator
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)


def sharing_a_prompt(prompts: Mapping[str, Hashable]) -> frozenset[str]:
    """Given each item's prompt by its id, return the ids whose prompt another item has too.

    A draw is seeded by its prompt. These items need their id in the seed as well, or they would all draw one text.
    """
    counts = Counter(prompts.values())
    return frozenset(name for name, prompt in prompts.items() if counts[prompt] > 1)


def choose(
    logits: Float[Tensor, "row vocab"], randoms: Sequence[np.random.Generator], decoding: Decoding
) -> Int[Tensor, " row"]:
    """Sample without sorting the vocabulary: draw, and draw again while the token is outside the nucleus."""
    if decoding.temperature == 0:
        return logits.argmax(-1)
    if decoding.top_k is not None:
        lowest_kept = logits.topk(min(decoding.top_k, logits.shape[1])).values[:, -1:]
        logits = logits.masked_fill(logits < lowest_kept, -torch.inf)
    probabilities = (logits if decoding.temperature == 1 else logits / decoding.temperature).softmax(-1)
    tokens = torch.empty(len(logits), dtype=torch.long, device=logits.device)
    pending = torch.arange(len(logits), device=logits.device)
    while len(pending):
        drawn = tokens[pending] = _race(probabilities, [randoms[row] for row in pending.tolist()])
        if decoding.top_p == 1:
            break
        likelier = probabilities * (probabilities > probabilities.gather(1, drawn[:, None]))
        outside = likelier.sum(-1) >= decoding.top_p
        # The whole nucleus is likelier than a token outside it, so the next draw needs only those.
        pending, probabilities = pending[outside], likelier[outside]
    return tokens


def _race(weights: Float[Tensor, "row vocab"], randoms: Sequence[np.random.Generator]) -> Int[Tensor, " row"]:
    """Draw a token in proportion to its weight: first a bucket of tokens, and then a token of that bucket.

    Each weight is divided by an exponential random number, and the largest quotient wins. Unlike a search in cumulative
    sums, this almost never turns on rounding, so a draw does not depend on the batch that it was in.
    """
    if spare := -weights.shape[1] % BUCKET:
        weights = functional.pad(weights, (0, spare))
    buckets = weights.unflatten(1, (-1, BUCKET))
    times = np.stack([random.standard_exponential(buckets.shape[1] + BUCKET) for random in randoms])
    between, within = torch.as_tensor(times + 1e-30).float().to(weights).split([buckets.shape[1], BUCKET], dim=1)
    bucket = (buckets.sum(-1) / between).argmax(-1)
    return bucket * BUCKET + (buckets[range(len(weights)), bucket] / within).argmax(-1)
