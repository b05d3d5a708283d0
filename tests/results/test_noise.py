"""A finding that picks the best of several rows rarely claims an effect in noise, and finds one that is there."""

import numpy as np
import pytest
from scipy import stats

import interp
from interp.methods.subspaces.linear_probe import default_classifier, held_out_predictions
from interp.stats import intervals
from interp.stats.picking import LEVEL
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
TRIALS = 300


def drawn(simulation):
    random = np.random.default_rng(0)
    return [simulation(random) for _ in range(TRIALS)]


def share_claimed(experiments):
    """Count the findings that claim an effect. Of those whose p allows no claim, only the first few are read."""
    claims = 0
    for number, experiment in enumerate(experiments):
        if experiment.p < LEVEL or number < 8:
            result = experiment.make_result()
            assert result._test_of_finding.p == pytest.approx(experiment.p, abs=1e-3)
            if "chance" not in result.finding():
                assert experiment.p < LEVEL
                claims += 1
    return claims / len(experiments)


@pytest.mark.slow
@pytest.mark.parametrize("simulation", PICKING)
def test_noise_is_called_an_effect_about_once_in_twenty(simulation):
    assert 0.01 <= share_claimed(drawn(simulation)) <= 0.08


@pytest.mark.slow
@pytest.mark.parametrize("simulation", PROBES)
def test_random_labels_are_rarely_called_readable_and_the_interval_covers_a_half(simulation):
    experiments = drawn(simulation)
    assert 0.01 <= share_claimed(experiments) <= 0.08
    accuracies = np.stack([experiment.values for experiment in experiments])
    groups = np.array(simulated_findings.GROUPS)
    low, high = intervals.of_cross_validated_share(accuracies.mean(1), stats.sem(accuracies, axis=1), groups)
    for number, experiment in enumerate(experiments[:5]):
        summary = experiment.make_result().summary()
        np.testing.assert_allclose(summary[["accuracy_low", "accuracy_high"]].T, [low[number], high[number]])
    assert np.mean((low <= 0.5) & (high >= 0.5)) >= 0.95


@pytest.mark.parametrize("paired", [False, True])
def test_the_simulations_classifier_predicts_what_the_probes_does(paired):
    activations, labels, _, folds = simulated_findings.labelled_activations(np.random.default_rng(0), paired=paired)
    expected = [held_out_predictions(default_classifier(), x, labels, folds, 0) for x in activations]
    np.testing.assert_array_equal(simulated_findings.held_out_predictions(activations, labels, folds), expected)


@pytest.mark.parametrize("simulation", PICKING + PROBES)
def test_a_real_effect_in_one_layer_is_found_and_named(simulation):
    finding = simulation(np.random.default_rng(0), size=1.5).make_result().finding()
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
