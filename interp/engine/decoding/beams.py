"""Beam search, in which each step's candidates are sampled."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from interp.engine.decoding.decoders import Decoder
from interp.engine.decoding.draws import Decoding, Draw

# So many of each beam's next tokens are considered, where no `top_k` is given.
MOST_CANDIDATES = 256


@dataclass(frozen=True)
class _Beam:
    row: int
    score: float = 0.0
    tokens: tuple[int, ...] = ()
    logprobs: tuple[float, ...] = ()


def beam_search(decoder: Decoder, draws: list[Draw], decoding: Decoding, finished: Callable[[list[int]], bool]) -> None:
    """Fill in each draw. Once enough of its beams have ended, it takes the one with the best score per token."""
    live = {index: [_Beam(index * decoding.beams)] for index in range(len(draws))}
    ended: list[list[_Beam]] = [[] for _ in draws]
    logits = decoder.first()
    while live:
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
