"""A finding gives its unit, claims a direction only where it has no doubt, and names what differs between two runs."""

import numpy as np
import pandas as pd
import pytest

import interp
from interp.results.text import share_of_items
from interp.stats.statistics import sign_flip_p, sign_flip_p_of_picked
from tests import tiny
from tests.items import DIALOGUES, IOI, WORDS
from tests.results.simulated_findings import ITEMS, PATCH
from tests.stats.simulated_summaries import result

pytestmark = pytest.mark.filterwarnings("ignore::interp.InterpWarning")


def held_out(effects, probe="localize", **columns):
    groups = np.arange(len(effects))
    table = pd.DataFrame({"id": groups.astype(str), "group": groups.astype(str), "fold": groups % 2, "effect": effects})
    table = table.assign(site="mlp_out", k=1, direction="necessity", sites=[["mlp_out.0"]] * len(table))
    return result(probe, table.assign(**{"random_effect": 0.0} | columns), ITEMS, **PATCH)


def test_localize_rests_on_the_test_by_fold_and_keeps_the_published_one():
    found = held_out(np.repeat([3.0, 2, 1, 1, 1, -1, -1], 2))
    row = found.summary().iloc[0]
    assert row["p"] < 0.05 < row["p_by_fold"]
    assert "may be chance" in found.finding()
    assert "lowers" not in found.finding()
    assert found._test_of_finding.p == row["p_by_fold"]


def test_localize_claims_a_direction_only_where_it_has_no_doubt():
    assert " lowers the answer's" in held_out(np.arange(1.0, 13)).finding()
    # These sites beat random ones, but their own effect may be zero.
    finding = held_out(np.arange(-5.0, 7), random_effect=-20.0).finding()
    assert "covers zero" in finding
    assert "the chosen ones do better" in finding
    assert "lowers" not in finding
    assert "raises" not in finding


def test_localize_says_when_its_folds_are_too_small_for_the_test_and_tests_the_effect_without_controls():
    assert "needs at least 6 groups in a fold" in held_out(np.arange(1.0, 9)).finding()
    assert "No random sites were tried. The effect holds up" in held_out([1.0] * 12, random_effect=np.nan).finding()


def test_a_set_that_is_too_small_to_test_does_not_hide_the_effect_on_a_larger_one():
    sets = [
        held_out(effects, "transfer", found_on="a", tried_on=name).table
        for name, effects in (("few", [9.0] * 4), ("many", np.arange(1.0, 17) / 10))
    ]
    finding = result("transfer", pd.concat(sets, ignore_index=True), ITEMS, **PATCH).finding()
    assert 'held-out items of "many"' in finding
    assert "chance" not in finding


def test_settings_that_move_together_count_as_one_and_independent_ones_as_several():
    values = np.random.default_rng(0).normal(size=(20, 5))
    values += np.array([0.6, 0, 0, 0, 0]) - values.mean(0)
    alone = sign_flip_p(values[:, 0])
    assert sign_flip_p_of_picked(np.tile(values[:, :1], 5), 3) == pytest.approx(alone, abs=1e-3)
    assert sign_flip_p_of_picked(values, 0) > 2 * alone


def test_a_sum_and_a_mean_over_tokens_each_say_which_they_are():
    model, other = tiny.model(), tiny.model("llama")
    scores = [interp.score(each, DIALOGUES[:4]) for each in (model, other)]
    patches = [interp.patch(each, DIALOGUES[:4], "mlp_out.0") for each in (model, other)]
    summed = [scores[0], interp.compare(*scores), interp.subspace(model, IOI[:4], layers=0, method="mean")]
    per_token = [
        interp.compare(*patches),
        interp.localize(model, DIALOGUES[:4], "mlp_out", k=1),
        interp.subspace(model, DIALOGUES[:4], layers=0, method="mean"),
    ]
    for unit, results in (("nats summed over tokens", summed), ("nats per token", per_token)):
        for found in results:
            assert unit in found.finding()


def scored(margins, **columns):
    ids = np.arange(len(margins)).astype(str)
    table = pd.DataFrame({"id": ids, "group": ids, "span": "full", "delta_sum": margins, "delta": margins})
    return table.assign(logp_clean=margins, logp_corrupt=0.0, **columns)


def test_a_score_in_doubt_names_no_winner():
    mixed = scored([1.0, 2, -1, 1, -2])
    assert "prefers neither sentence clearly" in result("score", mixed, facts={"kinds": ["sentence"]}).finding()
    choices = pd.concat([mixed.assign(span="answer"), scored([0.0] * 5, span="foil")], ignore_index=True)
    assert "prefers neither answer nor foil clearly" in result("score", choices, facts={"kinds": ["prompt"]}).finding()
    responses = mixed.assign(side="clean", advantage=mixed["delta"])
    assert "are not clearly likelier" in result("sample", responses).finding()


def test_a_side_that_always_loses_is_not_said_to_win():
    finding = result("score", scored([-1.0, -1.1, -1.2], span="followup"), facts={"kinds": ["dialogue"]}).finding()
    assert "is lower on the clean side" in finding
    assert "the share of items in which the clean side scores higher, is 0 " in finding


def test_a_share_that_is_a_mean_over_groups_is_not_called_one_of_the_items():
    pairs = [pair.record() | {"group": min(number, 2)} for number, pair in enumerate(IOI[:8])]
    assert "of a group's items, on average" in interp.subspace(tiny.model(), pairs, layers=0, method="mean").finding()
    assert "mean share of a group's items" in interp.score(tiny.model(), pairs).finding()
    assert [share_of_items(share, grouped=False).removesuffix(" of the items") for share in (0, 0.001, 0.999, 1)] == [
        "0%",
        "under 1%",
        "over 99%",
        "100%",
    ]


def test_a_comparison_names_the_models_only_where_nothing_else_differs():
    def compared(family, site="mlp_out.0", **options):
        first = interp.patch(tiny.model(), IOI[:4], "mlp_out.0")
        return interp.compare(first, interp.patch(tiny.model(family), IOI[:4], site, **options)).finding()

    assert "llama minus " in compared("llama")
    assert "differ in" not in compared("llama")
    assert compared("gpt2", "mlp_out.1").endswith("differ in the argument sites (mlp_out.0 against mlp_out.1).")
    both = compared("llama", replace_with="zero")
    assert "the second run minus the first run" in both
    assert "differ in the model (" in both
    assert "replace_with (pair against zero), so the difference cannot be put down to one of these" in both
    assert compared("gpt2").endswith("The two are equal on every item, up to rounding.")


def test_many_pairs_of_few_words_say_that_it_is_words_that_are_lacking():
    assert "at least 4 words, so this may be chance" in interp.similarity(tiny.model(), WORDS[:6]).finding()


def test_a_few_dimensions_never_make_up_more_than_all_of_the_anisotropy():
    table = scored([0.1, 0.11, 0.12]).assign(correction="none", readout="final", layer=pd.NA, cosine_in_top=0.2)
    assert "make up all of it" in result("anisotropy", table.assign(cosine=table["delta"])).finding()
    assert "make up" not in result("anisotropy", table.assign(cosine=[0.9, -0.5, 0.1])).finding()
