"""Continuing many prompts at once, until each continuation is finished."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from interp.backend.lanes import side_by_side
from interp.engine.batching import batches
from interp.engine.cells import Edit
from interp.engine.decoding.beams import beam_search
from interp.engine.decoding.decoders import Decoder, Uncacheable
from interp.engine.decoding.draws import Decoding, Draw, choose
from interp.engine.runner import Runner


@torch.no_grad()
def continue_draws(
    runner: Runner,
    draws: Sequence[Draw],
    decoding: Decoding,
    finished: Callable[[list[int]], bool],
    edits: Sequence[Edit] = (),
    step_edits: Sequence[Edit] = (),
) -> None:
    """Fill in each draw, up to and including the token that makes it `finished`.

    The `edits` are made in the prompt, and the `step_edits` at every new token.
    """
    route = runner.route

    def attempt(batch: Sequence[Draw]) -> None:
        prompts = {prompt: index for index, prompt in enumerate(dict.fromkeys(draw.prompt for draw in batch))}
        prompt_of_row = [prompts[draw.prompt] for draw in batch for _ in range(decoding.beams)]
        decoder = route.decoder(list(prompts), prompt_of_row, decoding.max_tokens, edits, step_edits)
        search = _sample if decoding.beams == 1 else beam_search
        search(_FiniteDecoder(decoder, runner), list(batch), decoding, finished)
        decoder.finish()

    def run(batch: Sequence[Draw]) -> None:
        states = [draw.random.bit_generator.state for draw in batch]
        try:
            attempt(batch)
        except Uncacheable:
            # The second attempt has no cache, and must draw the same random numbers.
            for draw, state in zip(batch, states, strict=True):
                draw.random.bit_generator.state = state
                draw.tokens, draw.logprobs = [], []
            attempt(batch)

    # A model with a recurrent mixer decodes by whole passes, whose hooks the lanes would share.
    lanes = 1 if any(layer.mixers for layer in runner.network.layers) else route.lanes
    parts = batches(draws, [decoding.beams] * len(draws), max(route.rows // 3, 1), lanes)
    side_by_side(run, parts, lanes)


@dataclass(frozen=True)
class _FiniteDecoder(Decoder):
    """Refuses logits that are not numbers, among which the first token would seem the likeliest."""

    decoder: Decoder
    runner: Runner

    def first(self) -> Float[Tensor, "row vocab"]:
        return self._finite(self.decoder.first())

    def step(self, parents: Sequence[int], tokens: Sequence[int]) -> Float[Tensor, "row vocab"]:
        return self._finite(self.decoder.step(parents, tokens))

    def _finite(self, logits: Float[Tensor, "row vocab"]) -> Float[Tensor, "row vocab"]:
        self.runner.require_finite(logits.amax(-1))
        return logits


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
