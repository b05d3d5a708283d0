"""The largest of many means is called an effect on about one in twenty tables of noise, and real effects are found."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from interp.results.text import doubt, picked_doubt
from interp.stats.picking import Pick, largest_column, largest_mean

CELLS = 20


def with_holes(random, shape):
    values = random.normal(size=shape) + random.normal(size=(shape[0], 1))
    return np.where(random.random(shape) < 0.2, np.nan, values)


NORMAL_NOISE = {
    "independent": lambda random, shape: random.normal(size=shape),
    "correlated": lambda random, shape: 0.3 * random.normal(size=shape) + random.normal(size=(shape[0], 1)),
    "of unequal spreads": lambda random, shape: random.normal(size=shape) * random.lognormal(size=shape[1]),
    "with holes": with_holes,
}


def share_claimed(noise, groups, sign=0, trials=500):
    random = np.random.default_rng(0)
    return np.mean([largest_column(noise(random, (groups, CELLS)), sign).p < 0.05 for _ in range(trials)])


@pytest.mark.parametrize(("groups", "sign"), [(3, 0), (8, 1), (32, 0)])
@pytest.mark.parametrize("noise", NORMAL_NOISE)
@pytest.mark.sampled(every=3)
def test_normal_noise_is_claimed_about_once_in_twenty(noise, groups, sign):
    assert 0.02 <= share_claimed(NORMAL_NOISE[noise], groups, sign) <= 0.08


@pytest.mark.parametrize("groups", [4, 8, 16])
def test_random_wins_and_losses_are_claimed_no_more_often(groups):
    assert share_claimed(lambda random, shape: random.choice([-1.0, 1.0], shape), groups, trials=200) <= 0.08


@pytest.mark.parametrize(("sign", "alternative"), [(0, "two-sided"), (1, "greater")])
def test_one_cell_gets_students_t_test(sign, alternative):
    values = np.random.default_rng(0).normal(0.5, size=(7, 1))
    expected = stats.ttest_1samp(values[:, 0], 0, alternative=alternative).pvalue
    assert largest_column(values, sign) == Pick(pytest.approx(expected), 1)
    assert largest_column(-values, -sign).p == pytest.approx(expected)


def test_copies_of_a_cell_count_as_one():
    values = np.random.default_rng(0).normal(0.5, size=(30, 1))
    assert largest_column(np.tile(values, 100)).p == pytest.approx(largest_column(values).p, abs=0.01)


@pytest.mark.parametrize("groups", [3, 4, 8, 64])
def test_a_real_effect_is_found_even_with_three_groups(groups):
    values = np.random.default_rng(0).normal(size=(groups, 144))
    values[:, 17] -= 12
    assert largest_column(values).p < 0.05
    assert largest_column(values, sign=1).p > 0.05


def test_a_long_table_is_averaged_within_groups_and_may_lack_cells():
    rows = pd.DataFrame(
        {
            "group": ["a", "a", "b", "c", "a", "b", "c", "c"],
            "unit": [None, None, None, None, 1, 1, 1, 2],
            "effect": [1.0, 3.0, 2.5, 1.5, 0.1, np.nan, -0.3, 9.0],
        }
    )
    wide = np.array([[2.0, 0.1], [2.5, np.nan], [1.5, -0.3]])
    assert largest_mean(rows, ["unit"], "effect", among=rows[:7]) == largest_column(wide)
    # The largest of all has one group, which allows no test.
    assert np.isnan(largest_mean(rows, ["unit"], "effect").p)
    assert largest_mean(rows[:0], ["unit"], "effect").among == 0
    assert largest_mean(rows.assign(effect=0.0), [], "effect") == Pick(1.0, 1)


def test_the_word_chance_is_there_exactly_when_there_is_doubt():
    clear, unclear = (pd.Series({"x": 2.0, "x_low": low, "x_high": 5.0}) for low in (1.0, -1.0))
    lone = pd.Series({"x": 2.0, "x_low": np.nan, "x_high": np.nan})
    assert "chance" not in picked_doubt(clear, "x", Pick(0.01, 12))
    assert picked_doubt(clear, "x", Pick(0.01, 1)) == ""
    assert "12 layers, this may be chance (p = 0.30)" in picked_doubt(clear, "x", Pick(0.3, 12), "layer")
    assert "chance" in picked_doubt(unclear, "x", Pick(0.04, 12))
    assert "chance" in picked_doubt(lone, "x", Pick(np.nan, 12))
    assert "chance" in doubt(lone, "x")
