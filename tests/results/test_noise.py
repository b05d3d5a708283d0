"""A finding that picks the best of several rows rarely claims an effect in noise, and finds one that is there."""

import numpy as np
import pytest

import interp
from tests.results import simulated_findings

pytestmark = pytest.mark.filterwarnings("ignore::interp.InterpWarning")
PICKING = [
    simulated_findings.compare,
    simulated_findings.run_probe,
    simulated_findings.run_probe_of_shares,
    simulated_findings.subspace,
    simulated_findings.subspace_of_means,
    simulated_findings.localize,
    simulated_findings.transfer,
]
PROBES = [simulated_findings.linear_probe, simulated_findings.linear_probe_of_pairs]
GROUPS, TRIALS = 32, 300


def drawn(simulation):
    random = np.random.default_rng(0)
    return [simulation(random, GROUPS) for _ in range(TRIALS)]


def share_claimed(results):
    return np.mean(["chance" not in result.finding() for result in results])


@pytest.mark.slow
@pytest.mark.parametrize("simulation", PICKING)
def test_noise_is_called_an_effect_about_once_in_twenty(simulation):
    assert 0.01 <= share_claimed(drawn(simulation)) <= 0.08


@pytest.mark.slow
@pytest.mark.parametrize("simulation", PROBES)
def test_random_labels_are_rarely_called_readable_and_the_interval_covers_a_half(simulation):
    results = drawn(simulation)
    assert 0.01 <= share_claimed(results) <= 0.08
    summaries = [result.summary() for result in results]
    assert np.mean([(rows["accuracy_low"] <= 0.5) & (rows["accuracy_high"] >= 0.5) for rows in summaries]) >= 0.95


@pytest.mark.parametrize("simulation", PICKING + PROBES)
def test_a_real_effect_in_one_layer_is_found_and_named(simulation):
    finding = simulation(np.random.default_rng(0), GROUPS, size=1.5).finding()
    assert "chance" not in finding
    assert "resid_post.2" in finding or "layer 2" in finding


@pytest.mark.slow
def test_real_effects_in_the_shipped_samples_are_found():
    model, pairs = interp.load("distilbert/distilgpt2"), interp.datasets.ioi()
    heads = interp.localize(model, pairs, "head")
    results = [
        heads,
        interp.transfer(model, {"all": heads}, {"half": pairs[:16]}),
        interp.subspace(model, pairs, layers=[4, 5], epochs=5),
        interp.linear_probe(model, interp.datasets.dialogues(), at="utterance:last"),
    ]
    for result in results:
        assert "chance" not in result.finding()
