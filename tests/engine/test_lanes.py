"""Two batches side by side give what one after another does."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import interp
from interp.backend import lanes
from interp.engine.batching import batches, share_among_lanes
from tests import tiny
from tests.items import DIALOGUES, IOI, WORDS

PROBES = {
    "score": lambda model: interp.score(model, DIALOGUES),
    "sweep": lambda model: interp.sweep(model, IOI[:3], ["resid_pre", "head", "pattern"], at="all"),
    "dialogue sweep": lambda model: interp.sweep(model, DIALOGUES[:3], "attn_out", at="utterance:last"),
    "sample": lambda model: interp.sample(model, DIALOGUES[:1], n=30, max_tokens=3),
    "similarity": lambda model: interp.similarity(model, WORDS, reading="echo"),
}


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize("probe", PROBES)
@pytest.mark.sampled(every=3)
def test_lanes_agree_with_the_plain_path(monkeypatch, probe):
    opened, original = [], lanes._open
    monkeypatch.setattr(lanes, "_open", lambda *arguments: opened.append(original(*arguments)))
    tiny.model("llama").clear_cache()
    found, expected = (PROBES[probe](tiny.model("llama", engine)).table for engine in ("auto", "plain"))
    assert opened
    pd.testing.assert_frame_equal(found, expected, rtol=0, atol=1e-4)


@pytest.mark.usefixtures("two_threads")
def test_each_lane_has_half_the_threads_and_later_threads_have_all():
    def settings(_):
        return torch.get_num_threads(), lanes.lanes_on(torch.device("cpu")), torch.is_grad_enabled()

    assert lanes.side_by_side(settings, range(4), 2) == [(1, 1, False)] * 4
    with ThreadPoolExecutor(1) as later:
        assert later.submit(settings, None).result() == settings(None) == (2, 2, True)


@pytest.mark.usefixtures("two_threads")
def test_an_error_in_one_lane_stops_the_other():
    both, ended = threading.Barrier(2), []

    def work(index):
        both.wait(10)
        if index == 0:
            raise MemoryError
        for _ in range(1000):
            lanes.stop_if_abandoned()
            time.sleep(0.01)
        ended.append(index)

    with pytest.raises(MemoryError):
        lanes.side_by_side(work, [0, 1], 2)
    assert not ended


@pytest.mark.usefixtures("two_threads")
def test_a_users_metric_stays_on_the_users_thread():
    threads = set()

    def metric(logits, pair):
        threads.add(threading.current_thread())
        return logits.sum()

    interp.sweep(tiny.model(), IOI[:3], "head", at="all", metric=metric)
    assert threads == {threading.current_thread()}


@given(st.lists(st.integers(1, 90), max_size=40), st.integers(1, 200), st.sampled_from([1, 2]))
def test_batches_keep_every_thing_in_order_and_within_the_limit(sizes, most, count):
    found = batches(range(len(sizes)), sizes, most, count)
    assert [index for batch in found for index in batch] == list(range(len(sizes)))
    assert all(len(batch) == 1 or 0 < sum(sizes[index] for index in batch) <= most for batch in found)


@given(st.lists(st.integers(1, 90), min_size=1, max_size=40))
def test_shares_differ_by_no_more_than_the_dearest_thing(costs):
    first, second = share_among_lanes(costs, costs, 2)
    assert sorted(first + second) == sorted(costs)
    assert np.abs(sum(first) - sum(second)) <= max(costs)
