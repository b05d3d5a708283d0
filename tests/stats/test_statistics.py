import numpy as np
import pandas as pd
import pytest
from scipy import stats

import interp
from interp.methods.patching.localize import rank_sites
from interp.methods.patching.patch_result import PatchResult
from interp.stats.statistics import auc, means, sign_flip_p, spearman, stable_folds, wilcoxon_p
from tests import tiny
from tests.items import DIALOGUES


def test_the_interval_is_a_t_interval_over_groups_which_repeating_rows_does_not_narrow():
    table = pd.DataFrame({"group": list("abcde"), "x": [1.0, 4, 2, 8, 5]})
    expected = [5, 4, *stats.ttest_1samp(table["x"], 0).confidence_interval()]
    for rows in (table, pd.concat([table, *[table[:2]] * 20])):
        assert means(rows, [], ["x"]).iloc[0].tolist() == pytest.approx(expected)


def effects(gaps, values):
    table = pd.DataFrame({"metric_clean": gaps, "metric_corrupt": 0.0, "effect": values}).assign(
        group=lambda t: t.index
    )
    items = pd.DataFrame({"record": ['{"clean": "a", "corrupt": "b"}']})
    return PatchResult({"table": table, "items": items}, {"probe": "patch", "arguments": {}, "complete": True})


def test_a_pair_with_next_to_no_gap_cannot_dominate_recovery():
    assert effects([2.0] * 9 + [1e-8], [1.0] * 9 + [1e-3]).summary()["recovery"].item() == pytest.approx(0.5, abs=1e-3)


def test_where_the_gap_may_be_zero_effects_are_shown_alone():
    with pytest.warns(interp.InterpWarning, match="may be zero"):
        assert "recovery" not in effects([1.0, -1.0, 0.5], [1.0, 1.0, 1.0]).summary()


def test_sign_flips_and_auc_equal_scipys():
    values = np.random.default_rng(0).normal(0.5, size=11)
    exact = stats.permutation_test((values,), np.mean, permutation_type="samples", alternative="greater").pvalue
    assert sign_flip_p(values) == pytest.approx(exact, abs=0.005)
    assert (sign_flip_p(np.ones(40)), sign_flip_p(np.zeros(5))) == (1 / 20_001, 1)
    assert spearman(values.round(), values**2) == pytest.approx(stats.spearmanr(values.round(), values**2).statistic)
    assert auc(values, np.arange(11.0) < 4) == pytest.approx(stats.mannwhitneyu(values[:4], values[4:]).statistic / 28)


def test_a_group_has_the_same_fold_in_every_pool_and_no_fold_is_empty():
    names = [f"item {n}" for n in range(60)]
    whole = stable_folds(names, 2, 0)
    assert stable_folds(names[20:], 2, 0).items() <= whole.items()
    assert all(set(stable_folds(names[n : n + 2], 2, 0).values()) == {0, 1} for n in range(20))


def null_trial(random, groups=40, layers=30, k=3):
    """Rank, choose and draw controls on effects that have a mean of zero in every layer, but unequal spreads."""
    values = random.normal(size=(groups, layers)) * random.uniform(0.3, 3, layers) + random.normal(size=(groups, 1))
    group, layer = np.indices(values.shape).reshape(2, -1)
    swept = pd.DataFrame({"group": group, "site": "mlp_out", "layer": layer, "unit": pd.NA, "effect": values.ravel()})
    folds = {group: group % 2 for group in range(groups)}
    ranking = rank_sites(swept.assign(metric_clean=1, metric_corrupt=0), folds, "effect", 1)
    orders = ranking.groupby("fold")["layer"].agg(list).to_dict()
    differences = []
    for group, by_layer in enumerate(values):
        order = orders[folds[group]]
        differences.append(
            by_layer[order[:k]].sum()
            - np.mean([by_layer[random.choice(order[k:], k, replace=False)].sum() for _ in range(4)])
        )
    differences = np.array(differences)
    return sign_flip_p(differences), 2 * min(sign_flip_p(differences[fold::2]) for fold in (0, 1))


@pytest.mark.slow
def test_on_null_effects_false_positives_stay_near_the_nominal_rate():
    random = np.random.default_rng(0)
    pooled, by_fold = (np.array([null_trial(random) for _ in range(300)]) < 0.05).mean(0)
    # The two folds' choices are not independent, which makes the pooled test a little liberal.
    assert 0.02 < pooled < 0.08
    assert by_fold < 0.075


def test_the_icc_is_that_of_shrout_and_fleiss_formula_and_tests_are_against_the_neutral_point():
    grid = np.random.default_rng(0).integers(4, 7, (12, 3)) + np.arange(12)[:, None] // 6
    ratings = [{"rater": r, "item": pair.id, "value": grid[i, r]} for i, pair in enumerate(DIALOGUES) for r in range(3)]
    scores = interp.score(tiny.model(), DIALOGUES)
    result = interp.agreement(ratings, {"tiny": scores}, by="word")
    rows, columns = (np.square(grid.mean(axis) - grid.mean()).sum() * grid.shape[axis] for axis in (1, 0))
    error = (np.square(grid - grid.mean()).sum() - rows - columns) / 22
    assert result.icc["icc"].item() == pytest.approx((rows / 11 - error) / (rows / 11 + (columns / 2 - error) / 12))
    summary = result.summary().query("word == 'all'").set_index("measure")
    assert summary.loc["rating", "p"] == pytest.approx(stats.wilcoxon(grid.mean(1) - 4, alternative="greater").pvalue)
    assert summary.loc["delta", "spearman"] == pytest.approx(
        stats.spearmanr(grid.mean(1), scores.table.query("span == 'full'")["delta"]).statistic
    )
    with pytest.raises(interp.InputError, match="No rated item"):
        interp.agreement([{"rater": 1, "item": "other", "value": 3}], {"tiny": scores})


def test_two_models_compare_item_by_item_whatever_the_order():
    first, second = interp.score(tiny.model(), DIALOGUES), interp.score(tiny.model("llama"), DIALOGUES[::-1])
    deltas = [result.table.query("span == 'full'").set_index("id")["delta"] for result in (first, second)]
    row = interp.compare(first, second).summary().iloc[0]
    assert (row["difference"], row["p"]) == pytest.approx(
        ((deltas[1] - deltas[0]).mean(), stats.wilcoxon(deltas[1] - deltas[0]).pvalue)
    )
    with pytest.warns(interp.InterpWarning, match="2 items"):
        interp.compare(first, interp.score(tiny.model(), DIALOGUES[2:]))


def test_summaries_become_markdown_and_latex_with_users_text_escaped():
    table = pd.DataFrame(
        {"word_class": ["a|b <i> 5% $x$"], "effect": [0.12345], "effect_low": [0.1], "effect_high": [0.2]}
    )
    assert interp.to_markdown(table).splitlines()[2] == r"| a\|b \<i\> 5% \$x\$ | 0.123 [0.1, 0.2] |"
    assert r"a\textbar{}b \textless{}i\textgreater{} 5\% \$x\$ & 0.123 {[}0.1, 0.2{]} \\" in interp.to_latex(table)
    assert r"word\_class & effect" in interp.to_latex(table)


@pytest.mark.parametrize("alternative", ["two-sided", "greater"])
@pytest.mark.parametrize(
    "differences",
    [[2], [-1, 0], [1, 1, -1, 0, 2, 3], [-2, -2, -3, 0.5, 0, 0, -2], np.arange(13) - 3.2, np.arange(14) // 2 - 2],
)
def test_wilcoxons_p_is_scipys_with_ties_and_zeros_too(differences, alternative):
    expected = stats.wilcoxon(differences, alternative=alternative).pvalue
    assert wilcoxon_p(pd.Series(differences), alternative) == pytest.approx(expected, rel=1e-12)
