"""Continuing many prompts at once, by sampling or by beam search. A *draw* is one continuation of a prompt."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

from interp.backend.lanes import side_by_side
from interp.engine.batching import batches
from interp.engine.decoding.decoders import Decoder, Prompts, TextEdits, Uncacheable
from interp.engine.runner import Runner
from interp.engine.whole import Whole
from interp.errors import InputError, require_count

BUCKET = 256
# So many of each beam's next tokens are considered, where no `top_k` is given.
MOST_CANDIDATES = 256
# A prompt with edits has keys and values of its own. So many of its tokens count as one more row of a batch.
TOKENS_PER_ROW = 128
NO_EDITS = TextEdits()
# Tells from a continuation's tokens whether it has ended.
Finished = Callable[[list[int]], bool]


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
    """One continuation of `prompt`. `logprobs` are the model's own, before temperature and truncation.

    For an encoder-decoder, the prompt is the decoder's start, and `source` is what the encoder reads.
    """

    prompt: tuple[int, ...]
    random: np.random.Generator
    edits: TextEdits = NO_EDITS
    source: tuple[int, ...] = ()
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


@torch.no_grad()
def continue_draws(runner: Runner, draws: Sequence[Draw], decoding: Decoding, finished: Finished) -> None:
    """Fill in each draw, under its own edits, up to and including the token that makes it `finished`."""
    route = runner.route
    # A recurrent mixer's state is known only to transformers' own cache, so such a model decodes by whole passes.
    if any(layer.mixers for layer in runner.network.layers):
        route = runner.routing.whole

    def attempt(batch: Sequence[Draw]) -> None:
        keys = [(draw.prompt, draw.edits, draw.source) for draw in batch]
        number_of = {key: number for number, key in enumerate(dict.fromkeys(keys))}
        prompt_of_row = [number_of[key] for key in keys for _ in range(decoding.beams)]
        texts, edits, sources = zip(*number_of, strict=True)
        decoder = route.decoder(Prompts(texts, edits, prompt_of_row, decoding.max_tokens, sources))
        search = _sample if decoding.beams == 1 else _beam_search
        search(runner, decoder, list(batch), decoding, finished)
        decoder.finish()

    def run(batch: Sequence[Draw]) -> None:
        states = [draw.random.bit_generator.state for draw in batch]
        try:
            attempt(batch)
        except Uncacheable:
            assert isinstance(route, Whole)
            route.can_cache = False
            # The second attempt must draw the same random numbers.
            for draw, state in zip(batch, states, strict=True):
                draw.random.bit_generator.state = state
                draw.tokens, draw.logprobs = [], []
            attempt(batch)

    # A user's function must stay on the user's thread.
    lanes = 1 if any(draw.edits.calls_users_code for draw in draws) else route.lanes
    own_tokens = [len(draw.source) + (len(draw.prompt) if draw.edits.in_prompt else 0) for draw in draws]
    prompt_rows = np.array(own_tokens) // TOKENS_PER_ROW
    parts = batches(draws, np.add(prompt_rows, decoding.beams), max(runner.route.rows // 3, 1), lanes)
    side_by_side(run, parts, lanes)


def _sample(runner: Runner, decoder: Decoder, rows: list[Draw], decoding: Decoding, finished: Finished) -> None:
    logits = decoder.first()
    while True:
        # Among logits that are not numbers, the first token would seem the likeliest.
        runner.require_finite(logits.amax(-1))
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


@dataclass(frozen=True)
class _Beam:
    row: int
    score: float = 0.0
    tokens: tuple[int, ...] = ()
    logprobs: tuple[float, ...] = ()


def _beam_search(runner: Runner, decoder: Decoder, draws: list[Draw], decoding: Decoding, finished: Finished) -> None:
    """Fill in each draw, sampling each step's candidates.

    Once enough of a draw's beams have ended, it takes the one with the best score per token.
    """
    live = {index: [_Beam(index * decoding.beams)] for index in range(len(draws))}
    ended: list[list[_Beam]] = [[] for _ in draws]
    logits = decoder.first()
    while live:
        runner.require_finite(logits.amax(-1))
        top = logits.log_softmax(-1).topk(min(decoding.top_k or MOST_CANDIDATES, logits.shape[1]))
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
        if live:
            every = [beam for beams in live.values() for beam in beams]
            logits = decoder.step([beam.row for beam in every], [beam.tokens[-1] for beam in every])
            rows = count()
            live = {index: [replace(beam, row=next(rows)) for beam in beams] for index, beams in live.items()}


def _candidates(
    beams: list[_Beam], logprobs: np.ndarray, tokens: np.ndarray, random: np.random.Generator, decoding: Decoding
) -> Iterator[_Beam]:
    """Draw twice as many extensions as there are beams, without replacement, and yield the best first."""
    tempered = logprobs[[beam.row for beam in beams]] / (decoding.temperature or 1)
    shares = np.exp(tempered - tempered[:, :1])
    shares /= shares.sum(1, keepdims=True)
    nucleus = shares.cumsum(1) - shares < decoding.top_p
    # Each beam needs two candidates, however small its nucleus is.
    nucleus[:, :2] = True
    scores = np.where(nucleus, tempered + np.array([[beam.score] for beam in beams]), -np.inf).ravel()
    noise = random.gumbel(size=len(scores)) if decoding.temperature else 0
    drawn = np.argsort(-(scores + noise))[: min(2 * decoding.beams, nucleus.sum())]
    for flat in drawn[np.argsort(-scores[drawn])]:
        number, column = divmod(flat, tempered.shape[1])
        beam = beams[number]
        token, logprob = int(tokens[beam.row, column]), float(logprobs[beam.row, column])
        yield _Beam(beam.row, scores[flat], (*beam.tokens, token), (*beam.logprobs, logprob))
