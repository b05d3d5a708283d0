"""Every interval that is shown holds the truth as often as it says, and nothing stands in for a missing value."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import interp
from interp.stats import intervals
from interp.stats.statistics import means
from tests import tiny
from tests.items import DIALOGUES, IOI, WORDS
from tests.stats import simulated_summaries

pytestmark = pytest.mark.filterwarnings("ignore::interp.InterpWarning")
# name: (the simulation, its replicates, and the most and the fewest rows of a group)
DESIGNS = {
    **{
        name: (getattr(simulated_summaries, name), 3000, 3, 1)
        for name in ("score", "patch", "sweep", "sample", "generate", "anisotropy", "circuit")
    },
    **{
        name: (getattr(simulated_summaries, name), 800, 3, 1)
        for name in ("compare", "localize", "transfer", "contrast", "agreement")
    },
    "rate": (simulated_summaries.rate, 600, 8, 6),
    "similarity": (simulated_summaries.similarity, 600, 1, 1),
    "held_out": (simulated_summaries.held_out, 300, 6, 4),
}


def summary_of(simulation):
    """Summarise every replicate. A shortcut must give the first few just the intervals that the probe gives them."""
    if simulation.shortcut is None:
        return simulation.summarise(simulation.table)
    summaries = [simulation.shortcut(columns) for columns in simulation.replicates()]
    for number, summary in enumerate(summaries[:5]):
        real = simulation.summarise(simulation.table[simulation.table["replicate"] == str(number)])
        pd.testing.assert_frame_equal(pd.DataFrame(summary), real.filter(regex="_(low|high)$"), check_like=True)
    return pd.DataFrame([row for summary in summaries for row in summary])


@pytest.mark.slow
@pytest.mark.parametrize("groups", [4, 8, 32])
@pytest.mark.parametrize("name", DESIGNS)
def test_every_interval_covers_the_truth(name, groups):
    simulate, replicates, most, least = DESIGNS[name]
    if name == "held_out":
        # It refuses fewer words than its five folds.
        groups = max(groups, 5)
    simulation = simulate(simulated_summaries.Design(np.random.default_rng(0), replicates, groups, most, least))
    summary = summary_of(simulation)
    columns = [column.removesuffix("_low") for column in summary if column.endswith("_low")]
    assert columns
    for column in columns:
        shown, truth = summary.dropna(subset=f"{column}_low"), simulation.truth[column]
        assert len(shown) > replicates / 4, column
        assert ((shown[f"{column}_low"] <= truth) & (truth <= shown[f"{column}_high"])).mean() >= 0.92, column


def test_twelve_of_twelve_has_clopper_and_pearsons_interval():
    pairs = [{"clean": "Dan went", "corrupt": f"Dan went to store {n}"} for n in range(12)]
    row = interp.score(tiny.model(), pairs).summary().iloc[0]
    assert row[["accuracy", "accuracy_low", "accuracy_high"]].tolist() == pytest.approx([1, 0.025 ** (1 / 12), 1])
    assert intervals.of_share(3 / 8, 8) == pytest.approx(tuple(stats.binomtest(3, 8).proportion_ci()))


def test_at_each_end_of_fiellers_interval_a_t_test_is_just_significant():
    above, below = np.random.default_rng(0).normal([[2], [4]], size=(2, 6))
    for end in intervals.of_ratios(above, below, intervals.student(6)):
        assert stats.ttest_1samp(above - end * below, 0).pvalue == pytest.approx(0.05)


def test_held_out_on_five_words_has_an_interval_with_a_width():
    row = interp.similarity(tiny.model(), WORDS[:10]).held_out().iloc[0]
    assert row["auc_high"] - row["auc_low"] > 0.3
    assert row["accuracy_high"] - row["accuracy_low"] > 0.3


def test_localize_has_a_t_interval_and_the_published_bootstrap_by_an_argument():
    options = {"sites": "attn_out", "k": 1}
    for interval in ("t", "bootstrap"):
        found = interp.localize(tiny.model("llama"), DIALOGUES[:8], **options, interval=interval)
        effects = found.table["effect"].to_numpy()
        weights = 4 / found.table.groupby("fold")["fold"].transform("size").to_numpy()
        spread = (effects - (effects * weights).mean()) * weights + (effects * weights).mean()
        low, high = found.summary().iloc[0][["effect_low", "effect_high"]]
        published = stats.bootstrap((spread,), np.mean, n_resamples=5000, batch=250, method="percentile", rng=0)
        if interval == "bootstrap":
            assert (low, high) == pytest.approx(tuple(published.confidence_interval))
        else:
            assert high - low >= np.diff(stats.ttest_1samp(spread, 0).confidence_interval())[0] - 1e-12
        moved = interp.transfer(tiny.model("llama"), {"a": found}, {"b": DIALOGUES[:8]}).summary().iloc[0]
        assert moved[["effect_low", "effect_high"]].tolist() == pytest.approx([low, high], abs=1e-5)


def test_n_counts_what_was_averaged():
    table = pd.DataFrame({"group": list("abcd"), "x": [1, 3, np.nan, np.nan], "y": [1, 2, 3, np.nan]})
    assert means(table, [], ["x"]).iloc[0][["n", "x"]].tolist() == [2, 2]
    assert means(table, [], ["x", "y"]).iloc[0][["n", "x_n"]].tolist() == [3, 2]
    scores = interp.score(tiny.model(), DIALOGUES)
    edit = scores.summary().set_index("span").loc["edit"]
    assert edit["delta_n"] == scores.table.query("span == 'edit'")["delta"].count() < edit["n"] == 12


def test_a_circuit_on_pairs_with_no_gap_has_no_recovery(tmp_path):
    mirrored = [
        {"clean": a, "corrupt": b, "answer": pair.answer, "foil": pair.foil, "group": pair.id}
        for pair in IOI[:8]
        for a, b in ((pair.clean, pair.corrupt), (pair.corrupt, pair.clean))
    ]
    found = interp.circuit(tiny.model(), mirrored, edges=10, out=tmp_path)
    with pytest.warns(interp.InterpWarning, match="may be zero"):
        assert found.summary().filter(like="recovery").isna().all(axis=None)
    assert "may be zero" in found.finding()
    with pytest.raises(interp.InputError, match="give their count"):
        found.to_json(tmp_path / "circuit.json")


def test_equal_texts_give_no_ranking():
    same = [{"clean": pair.clean, "corrupt": pair.clean, "answer": "to"} for pair in IOI[:4]]
    with pytest.raises(interp.InputError, match="nothing to rank"):
        interp.localize(tiny.model(), same, "head")
    with pytest.raises(interp.InputError, match="no ranking"):
        interp.circuit(tiny.model(), same, edges=10).edges()


@pytest.mark.parametrize(("first", "second"), [([1.0] * 8, [-3.0] * 8), ([1.0] * 20, [-2.0])])
def test_folds_of_opposite_signs_are_not_called_an_effect(first, second):
    table = pd.DataFrame({"effect": first + second, "fold": [0] * len(first) + [1] * len(second)})
    table = table.assign(id=table.index, group=table.index, random_effect=0.0, site="head", k=1, direction="necessity")
    row = simulated_summaries.result("transfer", table.assign(found_on="a", tried_on="b")).summary().iloc[0]
    assert row["effect"] < 0
    assert min(row["p"], row["p_corrected"], row["p_by_fold"]) > 0.4


def test_a_vector_of_zeros_has_no_cosine():
    # Under this reading every text ends in the same token, so centred embeddings are all zero.
    result = interp.similarity(tiny.model("llama"), WORDS, reading="kind", correction="centre")
    rows = result.summary().set_index("readout")
    assert result.table.query("readout == 'embed'")["cosine"].isna().all()
    assert (rows.loc["embed", "n"], rows.loc["final", "n"]) == (0, 24)
    assert result.held_out()["n"].item() == 24
