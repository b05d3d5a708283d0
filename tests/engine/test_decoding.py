import itertools

import numpy as np
import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from interp.engine.decoding.generate import Decoding, Draw, choose, continue_draws
from interp.seeds import stream
from tests import loops, tiny

TEXTS = ("When Kevin and Laura went to the store", "Dan gave", "A")


def written(family, texts, decoding, engine="auto", finished=lambda tokens: False):
    draws = [Draw(tuple(loops.encode(family, text)), stream(0, text, n)) for text in texts for n in range(2)]
    continue_draws(tiny.model(family, engine)._runner, draws, decoding, finished)
    return draws


@pytest.mark.parametrize("family", tiny.EVERY_FAMILY)
def test_greedy_text_in_a_mixed_batch_is_that_of_an_uncached_loop(family):
    for draw in written(family, TEXTS, Decoding(7, temperature=0))[::2]:
        ids = list(draw.prompt)
        assert draw.tokens == loops.logits(family, ids + draw.tokens)[len(ids) - 1 : -1].argmax(-1).tolist()
        assert sum(draw.logprobs) == pytest.approx(loops.logprob(family, ids, draw.tokens).item(), abs=1e-4)


@pytest.mark.parametrize("beams", [1, 2])
def test_rows_that_finish_early_leave_the_others_as_on_the_plain_path(beams):
    decoding = Decoding(8, top_p=0.9, top_k=50 if beams > 1 else None, beams=beams)
    cached, plain = (
        written("mistral", TEXTS, decoding, engine, lambda tokens: tokens[-1] % 4 == 0) for engine in ("auto", "plain")
    )
    assert len({len(draw.tokens) for draw in cached}) > 2
    assert [draw.tokens for draw in cached] == [draw.tokens for draw in plain]


def test_beams_without_sampling_find_what_transformers_finds():
    network, _ = tiny.original("llama")
    for draw in written("llama", TEXTS, Decoding(6, temperature=0, beams=2))[::2]:
        expected = network.generate(
            torch.tensor([draw.prompt]), num_beams=2, do_sample=False, max_new_tokens=6, eos_token_id=None
        )
        assert draw.tokens == expected[0, len(draw.prompt) :].tolist()


@pytest.mark.parametrize(
    ("top_p", "top_k", "temperature"), [(0.9, None, 1), (0.3, None, 1), (0.8, 6, 2), (1, None, 0.5)]
)
def test_draws_follow_the_distribution_of_a_sorted_nucleus(top_p, top_k, temperature):
    logits = 3 * torch.randn(1, 600, generator=torch.Generator().manual_seed(0))
    warped = TopKLogitsWarper(top_k or 600)(None, logits / temperature)
    expected = TopPLogitsWarper(top_p)(None, warped).softmax(-1)[0].numpy()
    randoms = list(itertools.repeat(np.random.default_rng(0), 8000))
    shares = (
        np.bincount(choose(logits.expand(8000, -1), randoms, Decoding(1, temperature, top_p, top_k)), minlength=600)
        / 8000
    )
    assert not shares[expected == 0].any()
    assert np.abs(shares - expected).max() < 0.02
