"""Choosing next tokens: greedy, sampled, or sampled within beams."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

from interp.engine.cells import Edit
from interp.engine.plain import PlainDecoder
from interp.engine.replay import CachedDecoder
from interp.engine.runner import Runner
from interp.errors import InputError, require_count

BUCKET = 256
Decoder = CachedDecoder | PlainDecoder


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


@torch.no_grad()
def generate(
    runner: Runner,
    draws: Sequence[Draw],
    decoding: Decoding,
    finished: Callable[[list[int]], bool],
    edits: Sequence[Edit] = (),
    step_edits: Sequence[Edit] = (),
) -> None:
    """Fill in each draw, up to and including the token that makes it `finished`."""
    size = max(runner.route.rows // 3 // decoding.beams, 1)
    for part in np.array_split(np.arange(len(draws)), -(-len(draws) // size) or 1):
        some = [draws[index] for index in part]
        if not some:
            continue
        prompts = {prompt: index for index, prompt in enumerate(dict.fromkeys(draw.prompt for draw in some))}
        owners = [prompts[draw.prompt] for draw in some for _ in range(decoding.beams)]
        decoder = runner.route.decoder(list(prompts), owners, decoding.max_tokens, edits, step_edits)
        (_sample if decoding.beams == 1 else _search)(decoder, some, decoding, finished)


def _sample(decoder: Decoder, rows: list[Draw], decoding: Decoding, finished: Callable[[list[int]], bool]) -> None:
    logits = decoder.first()
    while True:
        tokens = choose(logits, [draw.random for draw in rows], decoding)
        logprobs = logits.log_softmax(-1).gather(1, tokens[:, None])[:, 0]
        for draw, token, logprob in zip(rows, tokens.tolist(), logprobs.tolist(), strict=True):
            draw.tokens.append(token)
            draw.logprobs.append(logprob)
        going = [len(draw.tokens) < decoding.max_tokens and not finished(draw.tokens) for draw in rows]
        if not any(going):
            return
        # Rows from the end fill the places of finished ones, so that few keys and values move.
        spare = (row for row in range(sum(going), len(rows)) if going[row])
        parents = [row if going[row] else next(spare) for row in range(sum(going))]
        rows = [rows[parent] for parent in parents]
        logits = decoder.step(parents, [draw.tokens[-1] for draw in rows])


def choose(
    logits: Float[Tensor, "row vocab"], randoms: Sequence[np.random.Generator], decoding: Decoding
) -> Int[Tensor, " row"]:
    """Sample without sorting the vocabulary: draw, and draw again while the token is outside the nucleus."""
    if decoding.temperature == 0:
        return logits.argmax(-1)
    if decoding.top_k is not None:
        logits = logits.masked_fill(
            logits < logits.topk(min(decoding.top_k, logits.shape[1])).values[:, -1:], -torch.inf
        )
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
    """An exponential race between buckets of tokens, then within the winner.

    Unlike a search in cumulative sums, its outcome all but never turns on rounding, so a draw does not
    depend on the batch that it was in.
    """
    if spare := -weights.shape[1] % BUCKET:
        weights = functional.pad(weights, (0, spare))
    buckets = weights.unflatten(1, (-1, BUCKET))
    times = np.stack([random.standard_exponential(buckets.shape[1] + BUCKET) for random in randoms])
    between, within = torch.as_tensor(times + 1e-30).to(weights).split([buckets.shape[1], BUCKET], dim=1)
    bucket = (buckets.sum(-1) / between).argmax(-1)
    return bucket * BUCKET + (buckets[range(len(weights)), bucket] / within).argmax(-1)


@dataclass(frozen=True)
class _Beam:
    row: int
    score: float = 0.0
    tokens: tuple[int, ...] = ()
    logprobs: tuple[float, ...] = ()


def _search(decoder: Decoder, draws: list[Draw], decoding: Decoding, finished: Callable[[list[int]], bool]) -> None:
    """Beam search on sampled candidates. A draw ends with its best beam per token, once enough have ended."""
    live = {index: [_Beam(index * decoding.beams)] for index in range(len(draws))}
    ended: list[list[_Beam]] = [[] for _ in draws]
    logits = decoder.first()
    while live:
        top = logits.log_softmax(-1).topk(min(decoding.top_k or BUCKET, logits.shape[1]))
        logprobs, tokens = top.values.cpu().numpy(), top.indices.cpu().numpy()
        for index in list(live):
            going: list[_Beam] = []
            for rank, beam in enumerate(_candidates(live[index], logprobs, tokens, draws[index].random, decoding)):
                if len(beam.tokens) < decoding.max_tokens and not finished(list(beam.tokens)):
                    going.append(beam)
                elif rank < decoding.beams:
                    ended[index].append(beam)
            live[index] = going[: decoding.beams]
            if not going or len(ended[index]) >= decoding.beams:
                best = max(ended[index], key=lambda beam: beam.score / len(beam.tokens))
                draws[index].tokens, draws[index].logprobs = list(best.tokens), list(best.logprobs)
                del live[index]
        if beams := [beam for own in live.values() for beam in own]:
            logits = decoder.step([beam.row for beam in beams], [beam.tokens[-1] for beam in beams])
            rows = count()
            live = {index: [replace(beam, row=next(rows)) for beam in own] for index, own in live.items()}


def _candidates(
    beams: list[_Beam],
    logprobs: np.ndarray,
    tokens: np.ndarray,
    random: np.random.Generator,
    decoding: Decoding,
) -> Iterator[_Beam]:
    """Twice as many extensions as there are beams, drawn without replacement, the best first."""
    own = logprobs[[beam.row for beam in beams]] / (decoding.temperature or 1)
    shares = np.exp(own - own[:, :1])
    shares /= shares.sum(1, keepdims=True)
    nucleus = shares.cumsum(1) - shares < decoding.top_p
    nucleus[:, :2] = True
    scores = np.where(nucleus, own + np.array([[beam.score] for beam in beams]), -np.inf).ravel()
    noise = random.gumbel(size=len(scores)) if decoding.temperature else 0
    drawn = np.argsort(-(scores + noise))[: min(2 * decoding.beams, nucleus.sum())]
    for flat in drawn[np.argsort(-scores[drawn])]:
        beam, column = beams[flat // own.shape[1]], flat % own.shape[1]
        token, logprob = int(tokens[beam.row, column]), float(logprobs[beam.row, column])
        yield _Beam(beam.row, scores[flat], (*beam.tokens, token), (*beam.logprobs, logprob))
