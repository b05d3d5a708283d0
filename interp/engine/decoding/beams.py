"""Beam search on sampled candidates."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from interp.engine.decoding.decoders import Decoder
from interp.engine.decoding.draws import Decoding, Draw

# Of each beam's next tokens, where no `top_k` is given.
MOST_CANDIDATES = 256


@dataclass(frozen=True)
class _Beam:
    row: int
    score: float = 0.0
    tokens: tuple[int, ...] = ()
    logprobs: tuple[float, ...] = ()


def search(decoder: Decoder, draws: list[Draw], decoding: Decoding, finished: Callable[[list[int]], bool]) -> None:
    """A draw ends with its best beam per token, once enough have ended."""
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
        if beams := [beam for own in live.values() for beam in own]:
            logits = decoder.step([beam.row for beam in beams], [beam.tokens[-1] for beam in beams])
            rows = count()
            live = {index: [replace(beam, row=next(rows)) for beam in own] for index, own in live.items()}


def _candidates(
    beams: list[_Beam], logprobs: np.ndarray, tokens: np.ndarray, random: np.random.Generator, decoding: Decoding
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
