from dataclasses import replace
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch

import interp
from interp.methods.senses import geometry, prompts
from interp.methods.senses.geometry import WordVectors, cross_validate
from interp.methods.senses.prompts import BLENDED
from interp.stimuli.words import WordPairs
from tests import loops, tiny
from tests.items import WORDS

BANK = interp.read_word_pairs([{"word": "bank", "first": "The bank was shut.", "second": "Mud lined the Bank today."}])
REPLY = "Sentence1: The bank was shut.\nSentence2: Mud lined the Bank today.\nMotivation: They differ.\nRating score: "


def hidden(family, before, word, templated=False):
    """Transformers' hidden states, averaged over the tokens of `word` after the text `before`."""
    network, tokenizer = tiny.original(family)
    encode = (
        (lambda text: tokenizer.encode(text, add_special_tokens=False))
        if templated
        else lambda text: loops.encode(family, text)
    )
    ids = encode(before + word)
    start = len(encode(before.rstrip(" ")))
    # A token that is only the space before the word is no part of it.
    start += not tokenizer.decode(ids[start]).strip()
    return torch.cat(network(torch.tensor([ids]), output_hidden_states=True).hidden_states)[:, start:].mean(1)


def assert_cosines(result, first, second):
    table = result.table.query("not (readout == 'resid_post' and layer == 2)", engine="python")
    first, second = (torch.cat([states, states[-4:].mean(0, keepdim=True)]) for states in (first, second))
    assert table["readout"].tolist() == ["embed", "resid_post", "resid_post", "final", "last4"]
    np.testing.assert_allclose(table["cosine"], torch.cosine_similarity(first, second), atol=1e-4)


JOINT = "Sentence 1: The bank was shut.\nSentence 2: Mud lined the Bank today.\n"
BEFORE = {
    "plain": ("The ", "Mud lined the "),
    "echo": ("The bank was shut. The ", "Mud lined the Bank today. Mud lined the "),
    "joint": (JOINT + "Sentence 1: The ", JOINT + "Sentence 1: The bank was shut.\nSentence 2: Mud lined the "),
    "recall": (
        "The bank was shut. In this sentence, the word ",
        "Mud lined the Bank today. In this sentence, the word ",
    ),
}


@pytest.mark.parametrize("family", ["gpt2", "gemma", "qwen3_5"])
@pytest.mark.parametrize("reading", BEFORE)
def test_each_reading_equals_transformers_hidden_states(family, reading):
    first, second = (
        hidden(family, before, word) for before, word in zip(BEFORE[reading], ("bank", "Bank"), strict=True)
    )
    assert_cosines(interp.similarity(tiny.model(family), BANK, reading=reading), first, second)


def test_a_cached_run_gives_the_same_vectors():
    model = tiny.fresh()
    before = interp.similarity(model, BANK, reading="plain").table["cosine"]
    model.run(BANK[0].first), model.run(BANK[0].second)
    with mock.patch("interp.backend.stack.Stack.forward", side_effect=AssertionError("a new pass")):
        np.testing.assert_allclose(interp.similarity(model, BANK, reading="plain").table["cosine"], before, atol=1e-5)


def scripted(reply):
    def write(runner, draws, decoding, finished):
        for draw in draws:
            tokens = runner.tokenizer.encode(reply.removeprefix("Sentence1:"), templated=True).ids
            draw.tokens = list(tokens[: next((n for n in range(1, len(tokens)) if finished(list(tokens[:n]))), None)])

    return mock.patch("interp.methods.senses.rate.continue_draws", write)


def test_the_generated_reading_is_taken_in_the_models_own_copy():
    with scripted(REPLY + "40\nAnd so on"):
        replies = interp.rate(tiny.model("llama"), BANK)
    assert replies.table[["rating", "status", "reply"]].iloc[0].tolist() == [40, "ok", REPLY + "40\n"]
    messages = [{"role": "user", "content": replies.table["prompt"][0]}]
    prompt = tiny.original("llama")[1].apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    first, second = (
        hidden("llama", prompt + REPLY[: REPLY.index(word)], word, templated=True) for word in ("bank", "Bank")
    )
    assert_cosines(interp.similarity(tiny.model("llama"), BANK, reading="generated", replies=replies), first, second)


def test_a_dry_run_of_the_generated_reading_times_the_rating_and_saves_nothing(tmp_path):
    with scripted(REPLY + "40\n"):
        estimate = interp.estimate(interp.similarity, tiny.model("llama"), BANK, reading="generated", out=tmp_path)
    assert estimate.cells == len(BANK)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ("85", 85),
        ("**72.5**", 72.5),
        ("90/100.", 90),
        ("100 (the same)", 100),
        ("\n30", 30),
        ("8/10", None),
        ("70-80", None),
        ("60 to 70", None),
        ("0", None),
        ("250", None),
        ("7,5", None),
        ("high", None),
        ("", None),
    ],
)
def test_a_rating_is_read_or_missing_and_never_guessed(ending, expected):
    assert prompts.parse_reply(REPLY + ending, BANK[0], cut_off=False) == (expected, "ok" if expected else "no number")


def test_an_unfaithful_copy_or_a_number_that_was_cut_off_is_missing():
    assert prompts.parse_reply(REPLY.replace("was shut", "is shut") + "50", BANK[0], cut_off=False) == (
        None,
        "no copy",
    )
    assert prompts.parse_reply(REPLY + "1", BANK[0], cut_off=True) == (None, "no number")


def test_the_expectation_is_over_the_models_probabilities_for_the_scale():
    prompt = prompts.WAYS_OF_RATING["expectation"].request(BANK[0]) + "\n\nRating score:"
    ids = loops.encode("gpt2", prompt)
    weights = np.exp(
        [loops.logprob("gpt2", ids, loops.encode("gpt2", f"{prompt} {value}")[len(ids) :]) for value in range(1, 8)]
    )
    assert interp.rate(tiny.model(), BANK, method="expectation").table["rating"][0] == pytest.approx(
        np.average(range(1, 8), weights=weights), abs=1e-4
    )


def test_sentences_alike_up_to_the_word_warn_and_tie_exactly_under_the_plain_reading():
    pairs = [
        {"word": word, "first": f"The {word} shut.", "second": f"The {word} fell.", "human": n}
        for n, word in enumerate(["bank", "mine", "club", "door"])
    ]
    with pytest.warns(interp.InterpWarning, match="same up to the word"):
        result = interp.similarity(tiny.model(), pairs, reading="plain")
    assert (result.table["cosine"] == 1).all()
    assert result.summary()["spearman"].isna().all()


def test_words_of_several_tokens_can_be_dropped_and_are_counted():
    pairs = [
        {"word": word, "first": f"A {word} shut.", "second": f"The {word} fell."} for word in ("store", "quagmire")
    ]
    with pytest.warns(interp.InterpWarning, match="1 of 2 pairs"):
        assert set(interp.similarity(tiny.model(), pairs, multi_token="drop").table["word"]) == {"store"}


def test_the_blend_is_the_mean_of_its_readings_over_the_upper_layers():
    blend = interp.similarity(tiny.model(), WORDS[:6], reading="blend").table.query("readout == 'upper'")
    parts = interp.similarity(tiny.model(), WORDS[:6], reading=BLENDED, correction="centre").table.query(
        "readout == 'resid_post'"
    )
    np.testing.assert_allclose(blend["cosine"], parts.groupby("id", sort=False)["cosine"].mean(), atol=1e-5)


def test_figures_show_the_sentences_the_classes_and_the_senses():
    pairs = WordPairs(replace(pair, human=float(n), extra={"class": "ab"[n % 2]}) for n, pair in enumerate(WORDS))
    result = interp.similarity(tiny.model(), pairs)
    final = result.table.query("readout == 'final'")
    assert pairs[0].first in result.scatter().data[0].hovertext[0]
    assert list(result.scatter(layer=1).data[0].y) == result.table.query("layer == 1")["cosine"].tolist()
    assert {box.name for box in result.class_figure().data} == {"a", "b"}
    assert (
        np.nanmax(result.sense_figure(pairs[0].word).data[0].z) == final[final["word"] == pairs[0].word]["cosine"].max()
    )
    assert result.summary().query("readout == 'final'")["spearman"].item() == pytest.approx(
        final["cosine"].corr(final["human"], method="spearman")
    )


def planted(signal, words=40, layers=30):
    """Four pairs a word. In layer 7 alone, a pair's vectors are as alike as people say, times `signal`."""
    random = np.random.default_rng(0)
    human = random.random(4 * words)
    vectors = random.normal(size=(len(human), 2, layers + 3, 24))
    vectors[:, 1, 8] += 4 * signal * human[:, None] * vectors[:, 0, 8]
    pairs = pd.DataFrame(
        {
            "id": map(str, range(len(human))),
            "human": human,
            "same": np.nan,
            "group": np.repeat(range(words), 4).astype(str),
        }
    )
    links = pairs[["id"]].assign(reading="echo", first=2 * pairs.index, second=2 * pairs.index + 1)
    tables = {
        "links": links,
        "vectors": pd.DataFrame({"vector": geometry.to_bytes(vectors.reshape(-1, layers + 3, 24))}),
    }
    return WordVectors(tables, list(pairs["id"]), {"layers": layers, "d_model": 24}), pairs


def test_the_held_out_figure_finds_a_planted_layer_and_gains_nothing_from_choosing_among_noise():
    row = cross_validate(*planted(1), ["echo"], 0).iloc[0]
    assert row["spearman_low"] > 0.7
    assert all(choice.startswith("layer 7") for choice in row["chosen"].split("; "))
    row = cross_validate(*planted(0), ["echo"], 0).iloc[0]
    assert row["spearman_low"] < 0 < row["spearman_high"]


def test_labels_get_a_held_out_auc_and_accuracy():
    vectors, pairs = planted(1, layers=10)
    row = cross_validate(
        vectors, pairs.assign(same=(pairs["human"] > 0.5).astype(float), human=np.nan), ["echo"], 0
    ).iloc[0]
    assert row["auc"] > 0.9
    assert row["accuracy"] > 0.8


def test_corrections_are_fitted_on_the_training_words_alone():
    vectors, _ = planted(1, words=5, layers=8)
    train = np.arange(20) < 12
    before = vectors.cosines("echo", "standardise", train)
    vectors.packed = vectors.packed.copy()
    vectors.packed[-1] = geometry.to_bytes(np.full((1, 11, 24), 99.0))[0]
    np.testing.assert_array_equal(vectors.cosines("echo", "standardise", train)[:, :-1], before[:, :-1])


def test_anisotropy_is_near_zero_on_isotropic_vectors_and_has_the_closed_form_on_shifted_ones():
    vectors = np.random.default_rng(0).normal(size=(2000, 2, 400))
    assert geometry.anisotropy_of(vectors, "none")["cosine"].mean() == pytest.approx(0, abs=0.005)
    vectors[:, :, :2] += 20
    found = geometry.anisotropy_of(vectors, "none").mean()
    assert found["cosine"] == pytest.approx(800 / (800 + 400), abs=0.005)
    assert found["cosine_in_top"] / found["cosine"] == pytest.approx(1, abs=0.01)
    for correction in geometry.CORRECTIONS[1:]:
        assert geometry.anisotropy_of(vectors, correction)["cosine"].mean() == pytest.approx(0, abs=0.005)


@pytest.mark.parametrize("correction", geometry.CORRECTIONS)
@pytest.mark.parametrize("count", [20, 200])
def test_counted_vectors_give_the_cosines_of_repeated_ones(count, correction):
    random = np.random.default_rng(0)
    vectors = random.normal(size=(count, 50)) * np.linspace(5, 1, 50) + 3
    counts, sides = random.integers(1, 6, count), random.integers(0, count, (30, 2))
    repeated = vectors.repeat(counts, 0)
    centred, top = vectors - repeated.mean(0), np.linalg.svd(repeated - repeated.mean(0))[2][:3]
    plain = {
        "none": vectors,
        "centre": centred,
        "standardise": centred / repeated.std(0),
        "remove_top": centred - centred @ top.T @ top,
    }[correction]
    np.testing.assert_allclose(
        geometry.pair_cosines(geometry.corrected(vectors, correction, vectors, counts), sides),
        geometry.normalised(plain)[sides].prod(1).sum(1),
        atol=1e-8,
    )


@pytest.mark.parametrize("count", [20, 200])
def test_removing_top_components_equals_doing_so_by_svd(count):
    vectors = np.random.default_rng(0).normal(size=(count, 50)) * np.linspace(5, 1, 50) + 3
    centred = vectors - vectors.mean(0)
    top = np.linalg.svd(centred)[2][:3]
    np.testing.assert_allclose(
        geometry.corrected(vectors, "remove_top", vectors), centred - centred @ top.T @ top, atol=1e-8
    )


def test_a_models_anisotropy_is_the_mean_cosine_between_its_texts_tokens():
    texts = ["When Kevin went to the store", "Laura gave a ring"]
    first, second = (
        torch.nn.functional.normalize(loops.activation("gpt2", loops.encode("gpt2", text), "resid_post", 1)[1:])
        for text in texts
    )
    row = interp.anisotropy(tiny.model(), texts, pairs=2000, correction="none").summary().query("layer == 1").iloc[0]
    assert row["cosine"] == pytest.approx((first @ second.T).mean().item(), abs=0.015)
    written = interp.anisotropy(tiny.model(), WORDS, pairs=100, generate=5, correction="none").summary()
    assert written["n"].iloc[0] == len(interp.read_texts(WORDS)) // 2


def test_a_lemma_with_a_start_is_read_over_the_whole_inflected_word():
    network, tokenizer = tiny.original("gpt2")

    def vector(before, word):
        start, ids = (tokenizer(text, add_special_tokens=False).input_ids for text in (before, f"{before} {word}"))
        with torch.no_grad():
            states = network(torch.tensor([[tokenizer.bos_token_id, *ids]]), output_hidden_states=True).hidden_states
        return states[-1][0, 1 + len(start) :].mean(0)

    row = {"word": "walk", "first": "Dan walked home.", "second": "They walk.", "first_start": 4, "second_start": 5}
    table = interp.similarity(tiny.model(), [row], reading="plain").table
    expected = torch.cosine_similarity(vector("Dan", "walked"), vector("They", "walk"), 0).item()
    assert table.query("readout == 'final'")["cosine"].item() == pytest.approx(expected, abs=1e-4)
