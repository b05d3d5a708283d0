"""`divergence` against the logits of plain transformers."""

import numpy as np
import pandas as pd
import pytest
import torch

import interp
from interp.backend.unembedding import Unembedding
from interp.methods.reading import divergence
from tests import loops, tiny
from tests.items import DIALOGUES, one_pair

TEXTS = ["Dan went to the store", "Dan went home", "When Zoë and Laura went to the big store, Kevin gave"]
VALUES = ["kl", "logp_first", "logp_second"]
ZEROED = {("mlp_out", 1): torch.zeros_like}
pytestmark = pytest.mark.filterwarnings("ignore:Plain text starts with the BOS")


def by_hand(ids, first_logits, second_logits):
    """Give the values for each token after the first."""
    first, second = (logits[:-1].double().log_softmax(-1) for logits in (first_logits, second_logits))
    picks = range(len(ids) - 1), ids[1:]
    return torch.stack([(first.exp() * (first - second)).sum(-1), first[picks], second[picks]], dim=1).numpy()


def under_the_edit(family, ids):
    return by_hand(ids, loops.logits(family, ids), loops.logits(family, ids, ZEROED))


def with_the_edit(family, texts, engine="auto", **options):
    model = tiny.model(family, engine)
    return interp.divergence(model, model.edited("mlp_out.1", "zero"), texts, **options)


@pytest.mark.parametrize("engine", ["auto", "plain"])
@pytest.mark.parametrize("family", ["gpt2", "gemma2", "qwen3"])
def test_an_edited_model_diverges_as_in_plain_transformers(family, engine):
    table = with_the_edit(family, TEXTS, engine).table
    for text, (_, rows) in zip(TEXTS, table.groupby("id"), strict=True):
        ids = loops.encode(family, text)
        assert rows["position"].tolist() == list(range(1, len(ids)))
        assert rows["token"].tolist() == tiny.model(family).run(text).tokens[1:]
        np.testing.assert_allclose(rows[VALUES], under_the_edit(family, ids), atol=1e-4)


@pytest.mark.slow
def test_two_families_on_two_routes_and_a_model_against_itself():
    ids = loops.encode("llama", TEXTS[2])
    found = interp.divergence(tiny.model("llama"), tiny.model("olmo2", "plain"), TEXTS[2:])
    np.testing.assert_allclose(
        found.table[VALUES], by_hand(ids, loops.logits("llama", ids), loops.logits("olmo2", ids)), atol=1e-4
    )
    assert f"A second model, {tiny.model('olmo2', 'plain').name}," in found.describe()
    assert interp.divergence(tiny.model(), tiny.model(), TEXTS).table["kl"].max() == 0


@pytest.mark.slow
def test_a_dialogue_is_read_in_its_template_and_at_chooses_the_predicted_tokens():
    pair, (_, tokenizer) = DIALOGUES[0], tiny.original("llama")
    roles = ["assistant", "user"] * len(pair.context)
    turns = [*zip(roles[: len(pair.context)][::-1], pair.context, strict=True), ("user", pair.clean)]
    messages = [{"role": role, "content": text} for role, text in [*turns, ("assistant", pair.followup)]]
    ids = tokenizer.encode(tokenizer.apply_chat_template(messages, tokenize=False), add_special_tokens=False)
    whole = with_the_edit("llama", pair).table
    np.testing.assert_allclose(whole[VALUES], under_the_edit("llama", ids), atol=1e-4)
    reply = with_the_edit("llama", pair, at="followup").table
    assert "".join(reply["token"]).strip() == pair.followup
    pd.testing.assert_frame_equal(reply, whole.iloc[reply["position"] - 1].reset_index(drop=True), atol=1e-4)
    pd.testing.assert_frame_equal(with_the_edit("llama", pair, at="last").table, reply[:1], atol=1e-4)


@pytest.mark.slow
def test_last_is_the_prediction_past_the_end_of_a_text():
    found, ids = with_the_edit("gpt2", TEXTS[:1], at="last"), loops.encode("gpt2", TEXTS[0])
    (row,) = found.table.itertuples()
    assert (row.position, row.token, np.isnan(row.logp_first)) == (len(ids), "", True)
    assert row.kl == pytest.approx(under_the_edit("gpt2", [*ids, 0])[-1, 0], abs=1e-4)
    assert "nan" not in repr(found)


@pytest.mark.slow
def test_a_prompt_is_followed_by_its_answer_as_in_the_metric_of_a_patch():
    prompt = one_pair(clean="Dan gave", answer="Quentin", foil="a")
    found = with_the_edit("gpt2", prompt)
    assert "".join(found.table["token"]) == "Dan gave Quentin"
    patched = interp.patch(tiny.model(), prompt, "mlp_out.1", replace_with="zero", metric="kl_all")
    assert found.summary()["kl"][0] == pytest.approx(abs(patched.table["effect"][0]), abs=1e-4)


@pytest.mark.parametrize("engine", ["auto", "plain"])
@pytest.mark.slow
def test_only_a_few_rows_of_logits_exist_at_once(engine, monkeypatch):
    model, expected, sizes = tiny.model("gpt2", engine), with_the_edit("gpt2", TEXTS).table, []
    n_tokens = len(model.tokenizer)
    monkeypatch.setattr(divergence, "MOST_OUTPUTS", 5 * n_tokens)
    monkeypatch.setattr(divergence, "MOST_LOGITS", 3 * n_tokens)
    route = model._runner.route
    owner, name = (Unembedding, "logits") if engine == "auto" else (route, "_forward")
    original = getattr(owner, name)

    def watched(*arguments):
        logits = original(*arguments)
        sizes.append(len(logits))
        return logits

    edited = model.edited("mlp_out.1", "zero")
    edited.run("The checks of a first use are not counted.")
    watched.is_thread_safe = False
    monkeypatch.setattr(owner, name, watched)
    pd.testing.assert_frame_equal(interp.divergence(model, edited, TEXTS).table, expected, atol=1e-4)
    assert max(sizes) <= (3 if engine == "auto" else 5)


@pytest.mark.slow
def test_the_summaries_and_figures_go_by_position_token_and_text():
    found = with_the_edit("gpt2", TEXTS)
    by_position = found.table.groupby("position")["kl"].mean()
    np.testing.assert_allclose(found.summary(by="position")["kl"], by_position)
    np.testing.assert_allclose(found.figure().data[1].y, by_position)
    assert found.summary(by="token").set_index("token")["n"][" went"] == 3
    assert found.finding().startswith("The predictions of the edited model diverge")
    assert "second model, mlp_out.1 was" in found.describe()
    assert "text 2" in found.text_figure(2).layout.title.text
    with pytest.raises(interp.InputError, match="The ids are: 1, 2, 3"):
        found.text_figure(4)


@pytest.mark.slow
def test_models_with_other_tokens_are_refused_and_another_bos_is_warned_of():
    with pytest.raises(interp.InputError, match="tokens differ: the id"):
        interp.divergence(tiny.model("gpt2"), tiny.model("gemma2"), TEXTS)
    with pytest.warns(interp.InterpWarning, match="another BOS or chat template"):
        interp.divergence(tiny.model("gpt2"), tiny.model("qwen3"), TEXTS)
    with pytest.raises(interp.InputError, match="which nothing predicts"):
        with_the_edit("gpt2", TEXTS, at=0)


@pytest.mark.slow
def test_a_folder_is_refused_for_another_second_model(tmp_path):
    model = tiny.model()
    with_the_edit("gpt2", TEXTS, out=tmp_path)
    with pytest.raises(interp.InputError, match="different job"):
        interp.divergence(model, model.edited("mlp_out.2", "zero"), TEXTS, out=tmp_path)


@pytest.mark.parametrize(
    ("columns", "at"),
    [
        ({}, "last"),
        ({"prefill": "Dan went"}, "prefill"),
        ({"answer": "Dan"}, "answer"),
        ({"followup": "No"}, "followup"),
    ],
)
def test_the_finding_on_chats_names_an_at_that_they_have(columns, at):
    chats = interp.chat([{"clean": "Who went?", **columns}])
    assert with_the_edit("llama", chats).finding().endswith(f'use at="{at}".')
    assert len(with_the_edit("llama", chats, at=at).table)


def test_two_divergences_are_compared_text_by_text():
    model = tiny.model()
    first, second = (interp.divergence(model, model.edited(site, "zero"), TEXTS) for site in ("head.0.1", "mlp_out.1"))
    compared = interp.compare(first, second)
    expected = (second.table["kl"] - first.table["kl"]).groupby(first.table["id"]).mean()
    np.testing.assert_allclose(compared.table["difference"], expected)
    assert compared.finding().endswith("The two runs differ in the second model.")
    assert "head.0.1 was zeroed" in compared.describe()
    assert compared.figure().data


def test_an_edited_first_model_is_told_from_an_unedited_second():
    found = interp.divergence(tiny.model().edited("mlp_out.1", "zero"), tiny.model(), TEXTS)
    assert found.finding().startswith("The predictions of the unedited model")
    assert "It had none of the first model's edits." in found.describe()
