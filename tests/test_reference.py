"""Real models on real data, against values from plain transformers and from the literature.

A published figure that takes minutes is marked `reproduction`, for `make reproduce`, and has a small case beside it.
"""

import re
from functools import cache

import numpy as np
import pandas as pd
import pytest
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoModelForSeq2SeqLM, AutoTokenizer

import interp
from benchmarks import inputs
from benchmarks.with_transformer_lens import fitted_by_das
from interp.backend.sites import WITH_UNITS
from tests import loops, tiny
from tests.encoder_loops import Loops
from tests.items import IOI

GPT2, SMALL_GPT2, CHAT = "openai-community/gpt2", "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
BERT, FLAN = "google-bert/bert-base-uncased", "google/flan-t5-small"
METRICS = ["metric_clean", "metric_corrupt", "metric_patched"]
load = cache(lambda name: interp.load(name, device="cpu"))
pytestmark = pytest.mark.usefixtures("data_dir")
slow, reproduction = pytest.mark.slow, pytest.mark.reproduction


@pytest.fixture(scope="module", autouse=True)
def free_the_models():
    yield
    load.cache_clear()


def assert_agrees(table, reference, keys, columns, tolerance):
    both = reference.astype({key: table[key].dtype for key in keys}).merge(table, on=keys, how="left", validate="1:1")
    for column in columns:
        assert (both[f"{column}_x"] - both[f"{column}_y"]).abs().le(tolerance).all(), column


def assert_scores_agree(result, reference):
    assert_agrees(result.table, reference, ["id", "span"], ["n_clean", "n_corrupt"], 0)
    assert_agrees(result.table, reference, ["id", "span"], ["logp_clean", "logp_corrupt"], 2e-3)
    means = [
        t.eval("mean_clean = logp_clean / n_clean\nmean_corrupt = logp_corrupt / n_corrupt")
        for t in (result.table, reference)
    ]
    assert_agrees(*means, ["id", "span"], ["mean_clean", "mean_corrupt"], 1e-4)


def whole_and_every(step):
    """Give a test the argument `every`: 1 for all items in `make reproduce`, and `step` for a sample in CI."""
    return pytest.mark.parametrize("every", [pytest.param(1, marks=reproduction), step])


@slow
@whole_and_every(18)
@pytest.mark.parametrize(("name", "file"), [(GPT2, "score_gpt2.csv"), (CHAT, "score_smollm2_instruct.csv")])
def test_scores_of_the_particles(shared, name, file, every):
    items, reference = interp.datasets.particles()[::every], pd.read_csv(shared / "reference" / file)
    assert_scores_agree(interp.score(load(name), items), reference[reference["id"].isin([item.id for item in items])])


@slow
@reproduction
def test_gpt2s_agreement_with_people():
    scores = interp.score(load(GPT2), interp.datasets.particles())
    summary = interp.agreement(interp.datasets.particle_ratings(), {"model": scores}, by="word").summary()
    assert summary.query("word == 'all' and measure == 'delta'")["spearman"].item() == pytest.approx(0.383, abs=5e-4)
    assert summary.query("judge == 'model' and word == 'just'")["positive"].tolist() == [50, 11, 24]


@slow
def test_the_published_figures_of_peoples_ratings():
    scores = interp.score(tiny.model(), interp.datasets.particles())
    people = interp.agreement(interp.datasets.particle_ratings(), {"model": scores}, by="word")
    assert people.icc["icc"][0] == pytest.approx(0.854, abs=5e-4)
    means = people.summary().query("judge == 'people'").set_index("word")["mean"]
    assert means[["not", "just", "only", "control"]].tolist() == pytest.approx([6.344, 5.661, 5.081, 6.874], abs=5e-4)


@pytest.mark.parametrize(
    ("paradigm", "accuracy"), [("anaphor_gender_agreement", 0.997), ("regular_plural_subject_verb_agreement_1", 0.966)]
)
@slow
@reproduction
def test_gpt2_on_blimp(data_dir, paradigm, accuracy):
    result = interp.score(load(GPT2), data_dir / f"blimp/{paradigm}.jsonl")
    assert result.summary().set_index("span").loc["full", "accuracy"] == pytest.approx(accuracy, abs=0.003)


@pytest.mark.parametrize("paradigm", ["anaphor_gender_agreement", "regular_plural_subject_verb_agreement_1"])
@slow
def test_gpt2_prefers_the_grammatical_sentence_in_a_sample_of_blimp(data_dir, paradigm):
    result = interp.score(load(GPT2), interp.read_pairs(data_dir / f"blimp/{paradigm}.jsonl")[::40])
    assert result.summary().set_index("span").loc["full", "accuracy"] >= 0.9


def test_gpt2_sweeps(shared):
    table = pd.concat(
        [interp.sweep(load(GPT2), IOI[:2], site, at=at).table for site, at in (("resid_pre", "each"), ("head", "all"))]
    )
    assert_agrees(
        table,
        pd.read_csv(shared / "reference/sweep_ioi_gpt2.csv"),
        ["id", "site", "layer", "position", "unit"],
        METRICS,
        2e-3,
    )


def top_heads(result, count):
    top = result.summary().sort_values("effect", key=abs, ascending=False)[:count]
    return {f"{row.layer}.{row.unit}" for row in top.itertuples()}


NAME_MOVERS, INHIBITORS = ["q.9.9", "q.9.6", "q.10.0"], {"7.3", "7.9", "8.6", "8.10"}
PUBLISHED = INHIBITORS | {"9.9", "9.6", "10.0", "10.7", "11.10", "5.5", "5.8", "5.9", "6.9", "0.1", "0.10", "3.0"}


@slow
@pytest.mark.filterwarnings("ignore:The mean gap")
def test_gpt2_shows_the_heads_of_the_published_circuit_on_a_few_pairs():
    model, pairs = load(GPT2), IOI[:4]
    assert top_heads(interp.sweep(model, pairs, "head", at="all", method="integrated"), 5) <= PUBLISHED
    assert top_heads(interp.path_patch(model, pairs, NAME_MOVERS, at="last"), 2) <= INHIBITORS
    circuit = interp.circuit(model, pairs, edges=649, controls=0).summary()
    assert circuit["edges"].tolist() == [0, 649, 32_491]
    assert circuit["effect"][1] > circuit["effect"][2] / 2 > 1


@slow
@reproduction
def test_gpt2_shows_the_published_circuit():
    exact, estimated = (
        interp.sweep(load(GPT2), IOI, "head", at="all", method=method) for method in ("exact", "integrated")
    )
    assert len(top_heads(exact, 10) & PUBLISHED) >= 8
    effects = exact.summary()["effect"]
    assert np.linalg.norm(estimated.summary()["effect"] - effects) / np.linalg.norm(effects) <= 0.12
    assert top_heads(interp.path_patch(load(GPT2), IOI, NAME_MOVERS, at="last"), 3) <= INHIBITORS
    circuit = interp.circuit(load(GPT2), IOI, edges=649, controls=0).summary()
    assert circuit["edges"].tolist() == [0, 649, 32_491]
    assert circuit["recovery"].tolist() == [0, pytest.approx(1, abs=0.15), pytest.approx(1, abs=1e-4)]


@slow
@whole_and_every(10)
def test_gpt2_word_similarity(shared, every):
    pairs = interp.datasets.polysemy()[::every]
    joint = interp.similarity(load(GPT2), pairs, reading="joint")
    reference = pd.read_csv(shared / "reference/similarity_gpt2.csv")
    reference = reference[reference["id"].isin([pair.id for pair in pairs])]
    assert len(reference) > 200 / every
    for column, rows in {
        "resid_post_5": "layer == 5",
        "final": "readout == 'final'",
        "last4": "readout == 'last4'",
    }.items():
        assert_agrees(joint.table.query(rows), reference.assign(cosine=reference[column]), ["id"], ["cosine"], 1e-4)
    if every == 1:
        assert joint.summary().query("readout == 'final'")["spearman"].item() == pytest.approx(0.064, abs=0.01)


@slow
def test_gpt2s_echoes_of_words_follow_peoples_ratings():
    echo = interp.similarity(load(GPT2), interp.datasets.polysemy(), correction=["none", "standardise"]).summary()
    finals = echo.query("readout == 'final'")["spearman"]
    best = echo.query("correction == 'none'").nlargest(1, "spearman").iloc[0]
    assert [*finals, best["spearman"], best["layer"]] == pytest.approx([0.253, 0.441, 0.459, 3], abs=0.01)


@slow
def test_chat_model_sweeps(shared):
    reference = pd.read_csv(shared / "reference/sweep_dialogue_smollm2_instruct.csv")
    pairs = interp.datasets.particles().filter(id=set(reference["id"]))
    table = interp.sweep(load(CHAT), pairs, reference["site"].unique(), at="utterance:last").table
    assert_agrees(table, reference, ["id", "site", "layer"], METRICS, 1e-4)


def test_a_chat_prompt_keeps_its_closing_newline_and_the_loaded_commit_is_saved():
    messages = [{"role": "system", "content": "Answer with one word."}, {"role": "user", "content": "Is snow cold?"}]
    prompt = load(CHAT).bridge.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    typed = interp.score(load(CHAT), [{"clean": prompt, "corrupt": prompt.replace("cold", "hot"), "answer": "Yes"}])
    dialogue = {"context": messages[:1], "clean": "Is snow cold?", "corrupt": "Is snow hot?", "followup": "Yes"}
    for result, span in ((typed, "answer"), (interp.score(load(CHAT), [dialogue]), "followup")):
        assert result.table.set_index("span").loc[span, "logp_clean"] == pytest.approx(-2.15, abs=0.005)
    assert re.fullmatch("[0-9a-f]{40}", typed.meta["revision"])
    with pytest.warns(interp.InterpWarning, match="chat marker"):
        load(CHAT).run("Plain text")


@slow
def test_a_real_model_in_bfloat16_takes_replay_and_is_near_float32():
    pairs = interp.datasets.dialogues()[:2]
    half, full = (
        interp.sweep(model, pairs, "attn_out", at="utterance:last", layers=range(0, 30, 6))
        for model in (interp.load(CHAT, dtype="bfloat16"), load(CHAT))
    )
    assert half.meta["engine"] == "replay"
    assert (half.table["effect"] - full.table["effect"]).abs().max() < 3 * half.table["noise_floor"].max() < 0.2


@pytest.mark.parametrize(
    ("count", "places", "layers", "epochs"),
    [
        pytest.param(64, list(inputs.AGREEMENT_PLACES), [8, 11], 50, marks=reproduction, id="whole"),
        pytest.param(16, ["last"], [11], 10, id="small"),
    ],
)
@slow
def test_das_on_agreement_has_nine_tenths_of_the_held_out_effect_of_transformer_lens(count, places, layers, epochs):
    model, pairs = interp.load(GPT2, device="cpu"), inputs.agreement(count)
    found = interp.subspace(model, pairs, at=places, layers=layers)
    best = found.summary().sort_values("effect").iloc[-1]
    theirs = []
    for _, rows in found.table.drop_duplicates("id").groupby("fold"):
        held_out = np.isin([pair.id for pair in pairs], rows["id"])
        cell = int(best["layer"]), inputs.AGREEMENT_PLACES[best["at"]]
        basis = fitted_by_das(model.bridge, pairs[~held_out], *cell, epochs=epochs, batch_size=16)
        theirs += list(
            interp.patch(model, pairs[held_out], f"resid_post.{cell[0]}", at=best["at"], basis=basis).table["effect"]
        )
    assert best["effect"] >= 0.9 * np.mean(theirs) > 1


@pytest.mark.parametrize("pattern", ["npz_ambig.json", pytest.param("*.json", marks=[slow, reproduction])])
def test_gpt2s_verdicts_on_syntaxgym_are_the_published_ones(pattern, data_dir):
    model = interp.load(load(GPT2).bridge, bos=False)
    published = pd.read_csv(data_dir / "syntaxgym/published_gpt2.csv").groupby("suite")["correct"].agg(list)
    for path in sorted((data_dir / "syntaxgym").glob(pattern)):
        with pytest.warns(interp.InterpWarning, match="No BOS"):
            found = interp.surprisal(model, path).predictions()
        assert found["correct"].tolist() == published[found["suite"][0]], path.name


@slow
def test_a_natural_story_equals_a_plain_windowed_loop(data_dir):
    story, model = interp.read_regions(data_dir / "naturalstories/all_stories.tok")[:1], load(SMALL_GPT2)
    tables = {correction: interp.surprisal(model, story, correction=correction).table for correction in (None, "space")}
    plain = AutoModelForCausalLM.from_pretrained(SMALL_GPT2), AutoTokenizer.from_pretrained(SMALL_GPT2)
    expected = loops.word_surprisals(*plain, list(tables[None]["word"]), 1024, 512)
    for correction, table in tables.items():
        assert table["n_tokens"].sum() > 1024
        np.testing.assert_allclose(table[["surprisal", "entropy"]], expected[correction], atol=1e-3, rtol=0)


@slow
def test_a_published_circuit_in_mibs_format_reads_as_it_is(data_dir):
    found = interp.check_circuit(load(GPT2), IOI[:1], data_dir / "mib/ioi-eap-ig.json", subsets=0, controls=0)
    assert len(found.members) == 756
    assert found.summary()["value"][0] == pytest.approx(1, abs=0.3)
    assert found.areas()["value"].notna().all()


@slow
@pytest.mark.parametrize("name", [BERT, FLAN])
def test_every_site_of_a_real_model_with_an_encoder_equals_hooks_on_transformers(name):
    auto, blank = (AutoModelForMaskedLM, " ___.") if name == BERT else (AutoModelForSeq2SeqLM, "?")
    network = auto.from_pretrained(name, attn_implementation="eager").requires_grad_(False)
    reference, model = Loops(network, AutoTokenizer.from_pretrained(name)), load(name)
    texts = {"clean": f"He flew to Burkina Faso and saw{blank}", "corrupt": f"He flew to Peru and saw{blank}"}
    (pair,) = interp.read_pairs([texts | {"answer": "West Africa", "foil": "Lima"}])
    baselines, checked = [reference.difference(pair, side) for side in ("clean", "corrupt")], interp.check(model).table
    sites = checked["site"][checked["status"] == "ok"].tolist()
    assert len(sites) == (12 if name == BERT else 27)
    for site in sites:
        layer, unit = 0 if site.endswith("embed") else 5, 3 if site in WITH_UNITS else None
        found = interp.patch(model, pair, interp.Site(site, layer, unit)).table[METRICS].iloc[0].astype(float)
        expected = [*baselines, reference.patched(pair, "corrupt", [(site, layer, unit)])]
        np.testing.assert_allclose(found, expected, atol=2e-3, rtol=0, err_msg=site)


@slow
def test_berts_determiner_neurons_are_the_published_ones(data_dir):
    model = load("google-bert/bert-base-cased")
    blanks = interp.read_pairs(data_dir / "plural_neuron/determiner_noun_agreement_2.jsonl").to_blanks()
    plural = blanks.filter(lambda item: item.answer in ("these", "those"))[:64]
    means = interp.patch(model, plural, "neuron.9.1094", at="blank", replace_with="zero").table[METRICS].mean()
    np.testing.assert_allclose(means[["metric_clean", "metric_patched"]], [3.63, 1.28], atol=0.005)
    singular = blanks.filter(lambda item: item.answer in ("this", "that"))[:16]
    ranked = interp.sweep(model, singular, "neuron", at="blank", replace_with="zero", method="attribution").summary()
    assert ranked.nlargest(1, "effect")[["layer", "unit"]].values.tolist() == [[10, 2096]]
