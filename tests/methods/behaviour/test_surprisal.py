"""Surprisal of regions and words, against a plain windowed loop; and what is worked out from it."""

import numpy as np
import pandas as pd
import pytest
import torch

import interp
from tests import loops, tiny
from tests.items import DIALOGUES, GARDEN, IOI, PROMPTS
from tests.stimuli.test_regions import WIDE, suite

WORDS = " ".join(pair.followup for pair in DIALOGUES[:3]).split()
INTERACTION = {"ambiguous": 1, "ambiguous_comma": -1, "plain": -1, "plain_comma": 1}


@pytest.mark.parametrize("correction", [None, "space"])
@pytest.mark.parametrize(("window", "stride"), [(None, None), (12, None), (9, 8), (2, 1)])
@pytest.mark.parametrize(("family", "engine"), [("gpt2", "auto"), ("gemma2", "auto"), ("llama", "plain")])
def test_words_equal_a_plain_windowed_loop(family, engine, window, stride, correction):
    table = interp.surprisal(tiny.model(family, engine), " ".join(WORDS), window, stride, correction).table
    window = window or 1024
    expected = loops.word_surprisals(*tiny.original(family), WORDS, window, stride or window // 2)[correction]
    assert table["text"].tolist() == WORDS
    np.testing.assert_allclose(table[["surprisal", "entropy"]], expected, atol=1e-4)


def test_the_vocabulary_may_come_in_slices(monkeypatch):
    monkeypatch.setattr("interp.backend.unembedding.VOCABULARY_SLICE", 100)
    found, expected = (
        interp.surprisal(model, WORDS[:4], correction="space").table
        for model in (tiny.fresh(), tiny.model("gpt2", "plain"))
    )
    pd.testing.assert_frame_equal(found, expected, atol=1e-4)


def test_without_a_bos_only_the_first_piece_has_no_score():
    with pytest.warns(interp.InterpWarning, match="first piece has no surprisal"):
        table = interp.surprisal(tiny.model("qwen2"), " ".join(WORDS), window=8).table
    assert table["surprisal"].isna().tolist() == [True] + [False] * (len(WORDS) - 1)


def test_the_table_keeps_the_inputs_rows_and_columns_and_an_empty_piece_is_zero(tmp_path):
    rows = GARDEN[:4].to_frame().assign(zone=[1, 2, 3, 4, 5] * 4, surprisal="mine").sample(frac=1, random_state=0)
    rows.loc[2, "text"] = ""
    table = interp.surprisal(tiny.model(), rows, out=tmp_path).table
    kept = table.drop(columns="surprisal").rename(columns={"input_surprisal": "surprisal"})[rows.columns]
    assert kept.to_numpy().tolist() == rows.astype(str).to_numpy().tolist()
    assert table[table["text"] == ""][["surprisal", "n_tokens"]].to_numpy().tolist() == [[0, 0]]
    total = -tiny.model().run(GARDEN[1].text).logprobs[1:].sum().item() / np.log(2)
    assert table.query("id == '1/ambiguous_comma'")["surprisal"].sum() == pytest.approx(total, abs=1e-3)
    assert pd.read_csv(tmp_path / "table.csv")["surprisal"].dtype == float
    with pytest.raises(interp.InputError, match="the input changed"):
        interp.surprisal(tiny.model(), rows[::-1], out=tmp_path)


def test_unspaced_pieces_are_scored_and_one_without_a_token_gets_no_zero():
    pieces = interp.read_regions([{"item": 1, "word": word} for word in ("猫", "が", "寝た")], join="")
    table = interp.surprisal(tiny.model(), pieces).table
    assert table["n_tokens"].tolist() == [3, 3, 6]
    with pytest.raises(interp.InputError, match="joined without any"):
        interp.surprisal(tiny.model(), pieces, correction="space")
    with pytest.warns(interp.InterpWarning, match='one token holds "When"'):
        table = interp.surprisal(tiny.model(), [{"item": 1, "text": piece, "join": ""} for piece in ("Wh", "en")]).table
    assert table["surprisal"].isna().tolist() == [True, False]


def test_a_contrast_is_the_mean_of_the_items_weighted_sums():
    result = interp.surprisal(tiny.model(), GARDEN)
    by_item = result.table.pivot_table("surprisal", ["region", "item"], "condition") @ pd.Series(INTERACTION)
    row = result.contrast(INTERACTION, region="verb").iloc[0]
    assert (row["estimate"], row["n"]) == (pytest.approx(by_item["verb"].mean()), 12)
    assert row["estimate_high"] - row["estimate"] == pytest.approx(2.201 * by_item["verb"].sem(), rel=1e-3)
    every = result.contrast(INTERACTION).set_index("region")["estimate"]
    assert result.contrast(INTERACTION, [4, "Ending"])["estimate"].item() == pytest.approx(
        every[["verb", "ending"]].sum()
    )
    with pytest.raises(interp.InputError, match="The regions are: opening, "):
        result.contrast(INTERACTION, "vreb")
    assert f'region "{result._leading_row["region"]}"' in result.finding()
    assert result._leading_row["region"] != "first_verb"


@pytest.mark.parametrize(
    ("formula", "holds"),
    [
        (0, lambda a, b: a["verb"] > b["verb"]),
        ("[(4;%a%) - (4;%b%) - 1] < -[0.5 + (2;%b%)]", lambda a, b: a["verb"] - b["verb"] < 0.5),
        (
            "(1;%a%) = (1;%b%) & ((verb;%a%) = (verb;%b%) | (*;%a%) > (*;%b%))",
            lambda a, b: a.sum(axis=1) > b.sum(axis=1),
        ),
    ],
)
def test_a_prediction_is_parsed_and_judged_item_by_item(formula, holds):
    result = interp.surprisal(tiny.model(), suite())
    values = result.table.pivot_table("surprisal", ["condition", "item"], "region")
    found = result.predictions(formula)
    assert found[["suite", "item"]].to_numpy().tolist() == [["dogs", "1"], ["dogs", "2"]]
    assert found["correct"].tolist() == holds(values.loc["a"], values.loc["b"]).tolist()
    assert "first prediction holds" in result.finding()


@pytest.mark.parametrize(
    "formula",
    [
        "__import__('os')",
        "(4;%a%)",
        "(4;%a%) > (4;%c%)",
        "(9;%a%) > 1",
        "[(4;%a%) > 1",
        "1 < 2",
        "(4;%a%) & 1",
        "[" * 999,
        "(4;%a%) > 1 > 0",
        1,
    ],
)
def test_a_formula_that_is_not_one_is_refused(formula):
    with pytest.raises(interp.InputError):
        interp.surprisal(tiny.model(), suite()).predictions(formula)


def test_a_region_is_a_span_at_its_own_place_also_where_its_words_come_twice():
    rows = [row | {"start": "the dog"} for row in WIDE]
    regions, model = interp.read_regions(rows), tiny.model()
    pairs = regions.to_pairs("a", "b", "verb")
    assert (
        interp.collect(model, pairs[:1], at="again:last").table["position"].item()
        == len(model.run(pairs[0].clean).ids) - 1
    )
    np.testing.assert_allclose(
        *(interp.collect(model, items, at="again")["resid_post", 1] for items in (pairs, regions[::2])), atol=1e-5
    )
    answers = interp.score(model, pairs).table.query("span == 'answer'")
    differences = interp.surprisal(model, regions).contrast({"a": -1, "b": 1}, "verb")["estimate"].item()
    assert answers["delta_sum"].mean() == pytest.approx(differences * np.log(2), abs=1e-4)


@pytest.mark.filterwarnings("ignore:The mean gap")
@pytest.mark.parametrize(("site", "at"), [("resid_post", "each"), ("head", "last"), ("mlp_out", "noun")])
def test_two_sweeps_are_compared_cell_by_cell(site, at, tmp_path):
    sets = [GARDEN[:20].to_pairs(f"{name}_comma", name, "verb") for name in ("plain", "ambiguous")]
    interp.compare(*(interp.sweep(tiny.model(), pairs, site, at=at) for pairs in sets), out=tmp_path)
    found = interp.open_result(tmp_path)
    row = found._leading_row
    place = interp.Site(site, row["layer"], row.get("unit"), at=row.get("anchor", at))
    first, second = (interp.patch(tiny.model(), pairs, place).table["effect"] for pairs in sets)
    assert (row["difference"], row["n"]) == (pytest.approx((second - first).mean(), abs=1e-4), 5)
    assert f"the effect of {str(place).partition('@')[0]}" in found.finding()


def test_combined_results_keep_each_ones_numbers(tmp_path):
    results = {name: interp.surprisal(tiny.model(name), GARDEN[:12]) for name in ("gpt2", "llama")}
    interp.combine(results, out=tmp_path)
    combined = interp.open_result(tmp_path)
    for found, expected in (
        (combined.table, results["llama"].table),
        (combined.summary(), results["llama"].summary()),
        (combined.contrast(INTERACTION, "verb"), results["llama"].contrast(INTERACTION, "verb")),
    ):
        pd.testing.assert_frame_equal(
            found.query("model == 'llama'").drop(columns="model").reset_index(drop=True), expected
        )
    with pytest.raises(interp.InputError, match="several probes"):
        interp.combine({"a": results["gpt2"], "b": interp.score(tiny.model(), PROMPTS)})
    with pytest.raises(interp.InputError, match="measured in several ways"):
        interp.combine(
            {str(metric): interp.patch(tiny.model(), IOI[:2], "head.1", metric=metric) for metric in ("kl", "prob")}
        )


def test_a_column_that_holds_only_a_full_stop_is_scored_as_the_sentence_is_written():
    table = interp.surprisal(tiny.model(), [{"item": 1, "subject": "The dog", "verb": "went", "end": "."}]).table
    expected = loops.word_surprisals(*tiny.original("gpt2"), ["The", "dog", "went."], 1024, 512)[None]
    assert table["surprisal"].sum() == pytest.approx(np.asarray(expected)[:, 0].sum(), abs=1e-4)


@pytest.mark.parametrize(
    "ids",
    [
        [46, 32],
        [[46, 32], [7, 9]],
        np.array([[46, 32]]),
        torch.tensor([46, 32]),
        [torch.tensor([46, 32])],
        {"input_ids": [[46, 32]]},
        [{"id": 1, "clean_ids": [46, 32]}],
        [{"clean_ids": [46, 32]}],
        interp.read_pairs([{"clean_ids": [46, 32]}]),
    ],
)
def test_token_ids_are_refused_as_what_they_are(ids):
    with pytest.raises(interp.InputError, match=r"these are token ids.*score\(model, ids, surprisal=True\)"):
        interp.surprisal(tiny.model(), ids)


def test_score_gives_the_surprisal_of_token_ids():
    run = tiny.model().run("The dog went")
    tokens = interp.score(tiny.model(), [list(run.ids)], surprisal=True).tokens
    assert tokens["surprisal"].sum() == pytest.approx(-run.logprobs[1:].sum().item() / np.log(2), abs=1e-4)


def test_texts_may_come_as_json_and_a_files_name_or_a_prompt_is_no_text(tmp_path):
    (tmp_path / "texts.json").write_text('["The dog went.", "So did I."]')
    assert interp.surprisal(tiny.model(), tmp_path / "texts.json").table["item"].tolist() == [*"111222"]
    with pytest.raises(interp.InputError, match="There is no file design"):
        interp.surprisal(tiny.model(), "design.xls")
    with pytest.raises(interp.InputError, match="a prompt has more than one text"):
        interp.surprisal(tiny.model(), PROMPTS)


def test_a_result_says_which_columns_were_read_as_what():
    long = [{"Story": 1, "Word": word, "rt": 300 + n} for n, word in enumerate(("The", "dog"))]
    assert interp.surprisal(tiny.model(), long).meta["columns"] == {
        "read": {"Story": "item", "Word": "text"},
        "unused": ["rt"],
    }
    wide = interp.read_regions(WIDE, regions=["start", "verb"])
    assert interp.surprisal(tiny.model(), wide).meta["columns"] == {
        "read": {"item": "item", "condition": "condition", "start": "a region", "verb": "a region"},
        "unused": ["gap", "again"],
    }
    words = [{"lemma": "dog", "sentence1": "A dog went.", "sentence2": "I dog him.", "pos": "N"}]
    assert interp.similarity(tiny.model(), words).meta["columns"] == {
        "read": {"lemma": "word", "sentence1": "first", "sentence2": "second"},
        "unused": ["pos"],
    }
