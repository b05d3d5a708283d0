"""Continuing many prompts at once, by sampling or by beam search, until each continuation is finished."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count

import numpy as np
import torch

from interp.backend.lanes import side_by_side
from interp.engine.batching import batches
from interp.engine.cells import Edit
from interp.engine.decoding.decoders import Decoder, Prompts, Uncacheable
from interp.engine.decoding.draws import Decoding, Draw, choose
from interp.engine.runner import Runner

# So many of each beam's next tokens are considered, where no `top_k` is given.
MOST_CANDIDATES = 256
# Tells from a continuation's tokens whether it has ended.
Finished = Callable[[list[int]], bool]


@torch.no_grad()
def continue_draws(
    runner: Runner,
    draws: Sequence[Draw],
    decoding: Decoding,
    finished: Finished,
    edits: Sequence[Edit] = (),
    step_edits: Sequence[Edit] = (),
) -> None:
    """Fill in each draw, up to and including the token that makes it `finished`.

    The `edits` are made in the prompt, and the `step_edits` at every new token.
    """
    route = runner.route
    # A recurrent mixer's state is known only to transformers' own cache, so such a model decodes by whole passes.
    if any(layer.mixers for layer in runner.network.layers):
        route = runner.routing.whole

    def attempt(batch: Sequence[Draw]) -> None:
        prompts = {prompt: index for index, prompt in enumerate(dict.fromkeys(draw.prompt for draw in batch))}
        prompt_of_row = [prompts[draw.prompt] for draw in batch for _ in range(decoding.beams)]
        decoder = route.decoder(Prompts(list(prompts), prompt_of_row, decoding.max_tokens, edits, step_edits))
        search = _sample if decoding.beams == 1 else _beam_search
        search(runner, decoder, list(batch), decoding, finished)
        decoder.finish()

    def run(batch: Sequence[Draw]) -> None:
        states = [draw.random.bit_generator.state for draw in batch]
        try:
            attempt(batch)
        except Uncacheable:
            runner.routing.whole.can_cache = False
            # The second attempt must draw the same random numbers.
            for draw, state in zip(batch, states, strict=True):
                draw.random.bit_generator.state = state
                draw.tokens, draw.logprobs = [], []
            attempt(batch)

    parts = batches(draws, [decoding.beams] * len(draws), max(runner.route.rows // 3, 1), route.lanes)
    side_by_side(run, parts, route.lanes)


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
