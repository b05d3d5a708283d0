"""The finding of combined results allows for its being about the highest of them, and gives each value's unit."""

import numpy as np
import pytest

import interp
from interp.stats.picking import LEVEL, largest_mean
from tests import tiny
from tests.every_probe import SAVED
from tests.items import DIALOGUES, IOI

pytestmark = pytest.mark.filterwarnings("ignore::interp.InterpWarning")


def redrawn(result, random, mean=0.0):
    """The same result with random effects, or for a score random differences between the sides."""
    values = mean + random.normal(size=len(result.table))
    columns = {"effect": values} if "effect" in result.table else {"delta": values, "delta_sum": values}
    return type(result)(result.tables | {"table": result.table.assign(**columns)}, result.meta)


@pytest.mark.parametrize("probe", SAVED)
def test_results_of_every_probe_can_be_combined_and_ranked(probe):
    result = interp.open_result(SAVED[probe])
    assert "the highest first: a, " in interp.combine({"a": result, "b": result}, by="copy").finding()


PROBES = {
    "patch": lambda: interp.patch(tiny.model(), IOI[:12], "mlp_out.0"),
    "sweep": lambda: interp.sweep(tiny.model(), IOI[:12], "mlp_out", at="last"),
    "score": lambda: interp.score(tiny.model(), DIALOGUES),
}


def p_alone(result):
    """Give the p that a result has before it is set beside others."""
    if "effect" in result.table:
        return largest_mean(result.table, ["layer"] if result.meta["probe"] == "sweep" else [], "effect").p
    return largest_mean(result.table[result.table["span"] == "full"], [], "delta").p


@pytest.mark.slow
@pytest.mark.parametrize("probe", PROBES)
def test_on_noise_the_highest_of_five_results_seldom_claims_an_effect(probe):
    """Of the trials in which no result would claim an effect even alone, only the first few are combined."""
    result, random, trials, claims = PROBES[probe](), np.random.default_rng(0), 200, 0
    for trial in range(trials):
        results = {name: redrawn(result, random) for name in "abcde"}
        is_tempting = any(p_alone(noise) < LEVEL for noise in results.values())
        if (is_tempting or trial < 5) and "chance" not in interp.combine(results).finding():
            assert is_tempting
            claims += 1
    assert 0 < claims <= 0.08 * trials


def test_a_real_effect_is_found_among_noise_and_a_marginal_one_is_doubted():
    result, random = PROBES["patch"](), np.random.default_rng(0)
    noise = {name: redrawn(result, random, -1.0) for name in "abcd"}
    found = interp.combine(noise | {"real": redrawn(result, random, 3.0)}).finding()
    assert "For real: Patching" in found
    assert "chance" not in found
    assert "overlap" not in found

    marginal = redrawn(result, random)
    effects = marginal.table["effect"]
    # With twelve items, t = 2.3 has a p of 0.042.
    marginal.table["effect"] = effects - effects.mean() + 2.3 * effects.sem()
    assert "chance" not in marginal.finding()
    found = interp.combine(noise | {"lucky": marginal}).finding()
    assert found.endswith('"lucky" was picked as the highest of 5 results, its own value may be chance (p = 0.11).')


def test_each_value_has_its_own_unit():
    files = {"prompts": IOI[:2], "dialogues": DIALOGUES[:2]}
    results = {name: interp.patch(tiny.model(), pairs, "mlp_out.0") for name, pairs in files.items()}
    listed = interp.combine(results, "file").finding().partition(". ")[0].partition(": ")[2].split("; ")
    units = {entry.partition(",")[0]: entry.split(" ", 2)[2].partition(" (")[0] for entry in listed}
    assert units == {"prompts": "nats summed over tokens", "dialogues": "nats per token"}
