"""Relevance patching beside exact patching, on a real model."""

import pytest

import interp
from benchmarks.estimates import agreement
from tests.items import IOI


@pytest.mark.slow
@pytest.mark.reproduction
def test_relevance_follows_exact_patching_on_indirect_objects_where_attribution_does_not():
    table = agreement(interp.load("openai-community/gpt2", device="cpu"), IOI[:8], ["attribution", "relevance"])
    r = table.set_index(["method", "site"])["r"]
    assert len(r["relevance"]) == 3
    assert (r["relevance"] >= 0.95).all()
    assert r["attribution", "mlp_out"] < 0.5
