"""Masked models, against plain transformers one masked text at a time."""

from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch

import interp
from interp.engine.route import Route, RunRequest
from interp.engine.trees import Tree
from tests import tiny
from tests.items import PROMPTS, WORDS
from tests.tiny_encoders import MASKED, loaded, original

SENTENCES = [{"clean": "Laura's ring is unbelievable.", "corrupt": "Laura's ring are quite unbelievable."}]


def by_loop(family, text, masking="word"):
    network, tokenizer = original(family)
    found = tokenizer(text, return_tensors="pt")
    ids, words, values = found["input_ids"], found.word_ids(), []
    for position in range(1, ids.shape[1] - 1):
        hidden = [n for n in range(position, len(words)) if words[n] == words[position]][
            : None if masking == "word" else 1
        ]
        logits = network(ids.index_fill(1, torch.tensor(hidden), tokenizer.mask_token_id)).logits
        values.append(logits[0, position].log_softmax(-1)[ids[0, position]].item())
    return np.array(values)


@pytest.mark.parametrize("engine", ["auto", "plain"])
@pytest.mark.parametrize("masking", ["word", "token"])
@pytest.mark.parametrize("family", MASKED)
def test_scores_are_pseudo_log_likelihoods(family, masking, engine):
    model = loaded(family, masking=masking, engine=engine)
    result = interp.score(model, SENTENCES)
    table = result.table.set_index("span")
    for side, text in SENTENCES[0].items():
        expected = by_loop(family, text, masking)
        assert table.loc["full", f"logp_{side}"] == pytest.approx(expected.sum(), abs=1e-4)
        assert table.loc["prefix", f"logp_{side}"] == pytest.approx(
            expected[: table.loc["prefix", "n_clean"]].sum(), abs=1e-4
        )
    assert "pseudo-log-likelihoods" in result.finding()
    foil = interp.score(model, PROMPTS[1:]).table.query("span == 'foil'").iloc[0]
    expected = by_loop(family, f"{PROMPTS[1].clean} {PROMPTS[1].foil}", masking)[-foil["n_clean"] :]
    assert foil["logp_clean"] == pytest.approx(expected.sum(), abs=1e-4)


def test_surprisal_sums_a_words_masked_tokens_and_a_long_text_goes_in_windows():
    text = SENTENCES[0]["clean"]
    table = interp.surprisal(loaded(), text).table
    sums = np.add.reduceat(by_loop("bert", text), table["n_tokens"].cumsum() - table["n_tokens"])
    np.testing.assert_allclose(table["surprisal"], -sums / np.log(2), atol=1e-4)
    assert interp.surprisal(loaded("roberta"), " ".join([text] * 12)).table["surprisal"].notna().sum() == 48
    with pytest.raises(interp.InputError, match="more than the model's context"):
        interp.score(loaded("roberta"), [{"clean": "a " * 125, "corrupt": "a"}])


@pytest.mark.parametrize("family", MASKED)
def test_activations_see_the_whole_text(family):
    network, tokenizer = original(family)
    texts = [pair.clean for pair in PROMPTS]
    found = interp.collect(loaded(family), texts, ["resid_pre", "resid_post", "neuron", "mlp_out", "head"], at=2)
    for row, text in enumerate(texts):
        states = network(tokenizer(text, return_tensors="pt")["input_ids"], output_hidden_states=True).hidden_states
        np.testing.assert_allclose(found["resid_pre", 0][row], states[0][0, 2], atol=1e-5)
        np.testing.assert_allclose(found["resid_post", 1][row], states[2][0, 2], atol=1e-5)
    down = [module for module in network.base_model.modules() if getattr(module, "in_features", 0) == 48][1]
    np.testing.assert_allclose(down(torch.tensor(found["neuron", 1])), found["mlp_out", 1], atol=1e-5)
    assert found["head", 1].shape == (2, 4, 8)


def test_a_word_is_read_with_what_follows_it():
    pair = [{"word": "ring", "first": "The ring was given", "second": "The ring went home"}]
    cosine = interp.similarity(loaded(), pair, reading="plain").table.query("readout == 'final'")["cosine"].item()
    rows = [{"clean": text, "word.clean": "ring"} for text in (pair[0]["first"], pair[0]["second"])]
    first, second = interp.collect(loaded(), rows, at="word", pool="mean")["resid_post", 2]
    assert cosine == pytest.approx(first @ second / np.linalg.norm(first) / np.linalg.norm(second), abs=1e-5)
    assert cosine < 0.99999
    assert "mean cosine" in interp.anisotropy(loaded(), WORDS, pairs=8).finding()


def test_a_folder_loads_resumes_and_needs_its_head(tmp_path):
    network, tokenizer = original("bert")
    for name, saved in (("whole", network), ("headless", network.base_model)):
        saved.save_pretrained(tmp_path / name)
        tokenizer.save_pretrained(tmp_path / name)
    for _ in range(2):
        found = interp.score(interp.load(tmp_path / "whole"), SENTENCES, out=tmp_path / "out")
        pd.testing.assert_frame_equal(found.table, interp.score(loaded(), SENTENCES).table, atol=1e-4)
    with pytest.raises(interp.InputError, match="masking was 'word', not 'token'"):
        interp.score(interp.load(tmp_path / "whole", masking="token"), SENTENCES, out=tmp_path / "out")
    with pytest.raises(interp.InputError, match="no language-model head"):
        interp.load(tmp_path / "headless")


def test_a_users_hook_is_run():
    network, model = original("bert")[0], loaded()
    before = interp.score(model, SENTENCES).table["logp_clean"][0]
    with network.bert.encoder.layer[1].output.dense.register_forward_hook(lambda module, x, out: out * 0):
        expected = by_loop("bert", SENTENCES[0]["clean"]).sum()
        assert interp.score(model, SENTENCES).table["logp_clean"][0] == pytest.approx(expected, abs=1e-4)
    assert abs(before - expected) > 1e-3


@pytest.mark.parametrize("engine", ["auto", "plain"])
@pytest.mark.parametrize("family", ["bert", "llama"])
def test_a_masked_model_and_a_decoder_are_scored_and_read_through_one_protocol(family, engine):
    model = loaded(engine=engine) if family == "bert" else tiny.model(family, engine)
    text = SENTENCES[0]["clean"]
    # The first use of a site runs checks, which would count as calls.
    interp.collect(model, [text], "resid_post")
    model.clear_cache()
    assert model._runner.network.is_causal == (family == "llama")
    for call in (lambda: interp.surprisal(model, text), lambda: interp.collect(model, [text], "resid_post")):
        with mock.patch.object(Route, "run", autospec=True, side_effect=Route.run) as run:
            call()
        assert run.called


@pytest.mark.parametrize("engine", ["auto", "plain"])
def test_a_tap_changes_a_masked_models_logits_as_a_hook_does(engine):
    network, tokenizer = original("bert")
    ids = tokenizer(SENTENCES[0]["clean"])["input_ids"]
    with network.bert.encoder.layer[1].output.dense.register_forward_hook(lambda module, x, out: out * 0):
        expected = network(torch.tensor([ids])).logits[0, [1, 3]]
    route = loaded(engine=engine)._runner.route
    (outputs,) = route.run([RunRequest(Tree.line(ids), [1, 3])], lambda batch: {("mlp_out", 1): [torch.zeros_like]})
    torch.testing.assert_close(route.unembedding.logits(outputs), expected, atol=1e-4, rtol=0)
