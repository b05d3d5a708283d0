"""Edges that are ranked by attribution or by relevance, against the gradients of an edge-by-edge pass."""

from contextlib import nullcontext

import pytest

import interp
from tests import tiny
from tests.items import IOI, PROMPTS
from tests.methods.circuits import edge_by_edge
from tests.methods.patching.test_relevance import rules_by_hand


@pytest.mark.parametrize(
    ("method", "family", "engine"),
    [
        ("relevance", "gpt2", "auto"),
        pytest.param("relevance", "llama", "plain", marks=pytest.mark.slow),
        pytest.param("attribution", "neox", "auto", marks=pytest.mark.slow),
    ],
)
def test_every_edges_score_is_its_gradient_in_the_clean_run(method, family, engine):
    found = interp.circuit(tiny.model(family, engine), PROMPTS[0], held_out=IOI[0], method=method, edges=5, controls=0)
    with rules_by_hand(family) if method == "relevance" else nullcontext():
        expected = edge_by_edge.gradient_scores(family, PROMPTS[0])
    scores = found.edges().set_index(["sender", "receiver"])["estimated_effect"].to_dict()
    assert scores == pytest.approx(expected, abs=1e-5)
    assert max(map(abs, scores.values())) > 1e-2
    assert f"{method} patching" in found.describe()


@pytest.mark.parametrize(
    ("family", "metric", "message"), [("gpt2", "kl", "gradient is zero"), ("qwen3_5", None, "no rule for")]
)
def test_relevance_is_refused_where_it_estimates_nothing(family, metric, message):
    with pytest.raises(interp.InputError, match=message):
        interp.circuit(tiny.model(family), IOI[:2], method="relevance", metric=metric)
