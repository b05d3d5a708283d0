from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from scipy import stats

import interp
from tests import tiny
from tests.items import DIALOGUES, IOI

OPTIONS = {"sites": ["attn_out", "resid_post"], "at": "utterance:last", "k": 1}


@cache
def found():
    return interp.localize(tiny.model("llama"), DIALOGUES, **OPTIONS, direction=["necessity", "sufficiency"])


def test_a_planted_head_is_found_and_beats_random_ones():
    model = tiny.fresh("llama")
    with torch.no_grad():
        # Only head 1.2 is left able to carry anything between tokens at full strength.
        for layer, block in enumerate(model.bridge.blocks):
            gains = torch.full((4,), 0.02).index_fill(0, torch.tensor(2), 3.0 if layer == 1 else 0.02)
            block.attn.o.original_component.weight *= gains.repeat_interleave(8)
    gaps = interp.patch(model, IOI, "mlp_out.0").table.eval("metric_clean - metric_corrupt")
    pairs = [
        pair if gap > 0 else replace(pair, clean=pair.corrupt, corrupt=pair.clean)
        for pair, gap in zip(IOI, gaps, strict=True)
    ]
    pairs = [pair for pair in pairs if len({len(model.run(text).ids) for text in (pair.clean, pair.corrupt)}) == 1]
    for method in ("exact", "attribution"):
        result = interp.localize(model, pairs, "head", at="last", k=1, method=method)
        assert {tuple(sites) for sites in result.table["sites"]} == {("head.1.2",)}
        assert result.summary()["p_corrected"].item() < 0.01
        assert result.summary()["over_random_low"].item() > 0
        assert ("estimate" in result.ranking) == (method != "exact")


def test_each_item_is_patched_with_what_the_other_fold_chose():
    model, table = tiny.model("llama"), found().table
    swept = interp.sweep(model, DIALOGUES, OPTIONS["sites"], at=OPTIONS["at"]).table
    for (site, fold, direction), rows in table.groupby(["site", "fold", "direction"]):
        best = swept[(swept["site"] == site) & ~swept["id"].isin(rows["id"])].groupby("layer")["effect"].mean().idxmax()
        assert rows["layers"].tolist() == [[best]] * len(rows), fold
        patched = interp.patch(
            model, DIALOGUES.filter(id=list(rows["id"])), f"{site}.{best}", at=OPTIONS["at"], direction=direction
        )
        np.testing.assert_allclose(rows["effect"], patched.table["effect"], atol=1e-5)


def test_controls_leave_out_the_chosen_layer_and_the_last_which_cannot_reach_the_metric():
    swept = interp.sweep(tiny.model("llama"), DIALOGUES, "attn_out", at=OPTIONS["at"]).table.set_index(["id", "layer"])[
        "effect"
    ]
    for row in found().table.query("site == 'attn_out' and direction == 'sufficiency'").itertuples():
        effects = [swept[row.id, layer] for layer in (0, 1) if layer not in row.layers]
        assert min(effects) - 1e-5 <= row.random_effect <= max(effects) + 1e-5


def test_controls_are_drawn_anew_for_each_group_and_alike_within_one():
    pairs = [replace(IOI[0], id=str(n), group=str(n // 2)) for n in range(12)]
    table = interp.localize(tiny.model(), pairs, "neuron", layers=1, k=2, controls=1).table
    assert (table.groupby("group")["fold"].nunique() == 1).all()
    assert table.groupby("group")["random_effect"].std().max() < 1e-5
    assert table["random_effect"].round(5).nunique() == 6


def test_too_few_other_sites_give_no_control_and_too_large_a_k_is_an_error():
    with pytest.warns(interp.InterpWarning, match="random_effect is null for k = 2"):
        result = interp.localize(tiny.model("llama"), DIALOGUES[:4], **OPTIONS | {"k": 2})
    assert result.table["random_effect"].isna().all()
    assert result.summary()["p"].isna().all()
    with pytest.raises(interp.InputError, match="more than the 3"):
        interp.localize(tiny.model("llama"), DIALOGUES, **OPTIONS | {"k": 4})
    with pytest.raises(interp.InputError, match="at least 2 groups"):
        interp.localize(tiny.model("llama"), DIALOGUES[:1], **OPTIONS)


def test_one_pair_with_no_gap_decides_the_published_ranking_and_not_ours():
    from interp.methods.patching.localize import rank_sites

    swept = interp.sweep(tiny.model(), IOI[:6], "mlp_out", at="last").table
    swept = swept.assign(metric_clean=1.0, metric_corrupt=0.0, effect=swept["layer"].map({0: 0.1, 1: 0.5, 2: 0.0}))
    tiny_gap = swept["id"] == IOI[0].id
    swept.loc[tiny_gap, ["metric_clean", "effect"]] = [[1e-8, 1e-3], [1e-8, 0], [1e-8, 0]]
    folds = {pair.group: int(index > 2) for index, pair in enumerate(IOI[:6])}
    best = {
        by: rank_sites(swept, folds, by, 1).query("fold == 1 and rank == 1")["layer"].item()
        for by in ("effect", "recovery")
    }
    assert best == {"effect": 1, "recovery": 0}


def test_a_divergence_is_ranked_by_how_far_it_falls():
    result = interp.localize(tiny.model(), IOI[:6], "resid_post", at="last", k=1, metric="kl", direction="sufficiency")
    assert result.table["layers"].tolist() == [[2]] * 6


@pytest.mark.filterwarnings("ignore::interp.InterpWarning")
def test_transfer_keeps_a_group_in_its_fold_and_contrasts_the_sets():
    model = tiny.model("llama")
    other = interp.localize(model, DIALOGUES[6:], **OPTIONS, direction=["necessity", "sufficiency"], seed=0)
    result = interp.transfer(model, {"all": found(), "half": other}, {"a": DIALOGUES[:6], "b": DIALOGUES[6:]})
    keys = ["id", "site", "direction"]
    same = result.table.query("found_on == 'all'").merge(found().table, on=keys)
    assert len(same) == len(found().table)
    assert same["layers_x"].tolist() == same["layers_y"].tolist()
    assert same["fold_x"].tolist() == same["fold_y"].tolist()
    np.testing.assert_allclose(same["effect_x"], same["effect_y"], atol=1e-5)
    cell = "site == 'attn_out' and direction == 'necessity' and found_on == 'all'"
    first, second = (rows["effect"] for _, rows in result.table.query(cell).groupby("tried_on"))
    contrast = result.contrast().query(cell).iloc[0]
    assert contrast["p"] == pytest.approx(stats.ttest_ind(first, second, equal_var=False).pvalue)
    assert contrast["p_corrected"] == pytest.approx(min(4 * contrast["p"], 1))
    assert np.shape(result.figure().data[0].z) == (2, 2)


def test_sources_with_different_settings_are_refused():
    other = interp.localize(tiny.model("llama"), DIALOGUES[:4], **OPTIONS | {"at": "last"})
    with pytest.raises(interp.InputError, match="different at"):
        interp.transfer(tiny.model("llama"), {"a": found(), "b": other}, {"c": DIALOGUES})
