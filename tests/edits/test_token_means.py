"""A model that is edited with a mean, and the divergence at all tokens, beside hooks on plain transformers."""

from unittest import mock

import numpy as np
import pytest
import torch

import interp
from tests import loops, tiny
from tests.engine.test_replay import assert_close
from tests.items import PROMPTS

TEXTS = ["Dan went home", "When Kevin and Laura went to the store", "Dan went to the store"]


@pytest.mark.parametrize("engine", ["auto", "plain"])
def test_an_edited_model_takes_the_mean_over_all_tokens_but_each_texts_first(engine):
    def mean(site, layer):
        return torch.cat(
            [loops.activation("gpt2", loops.encode("gpt2", text), site, layer)[1:] for text in TEXTS]
        ).mean(0)

    with mock.patch("interp.edits.token_means.TOKENS_AT_ONCE", 8):
        ablated = tiny.model("gpt2", engine).edited(["head.0.2", "mlp_out.1"], "mean", texts=TEXTS)
    head, mlp = mean("head", 0)[2], mean("mlp_out", 1)
    changes = {
        ("head", 0): lambda x: x.select_scatter(head.expand(len(x), -1), 1, 2),
        ("mlp_out", 1): lambda x: mlp.expand_as(x),
    }
    run = ablated.run("Laura gave a ring")
    assert_close(run.logits, loops.logits("gpt2", run.ids, changes))


def test_a_mean_is_recorded_with_its_values_and_needs_its_texts():
    model = tiny.model()
    first, second = (interp.score(model.edited("mlp_out.1", "mean", texts=[text]), PROMPTS) for text in TEXTS[:2])
    assert "mlp_out.1 was replaced by its mean" in first.describe()
    assert first.meta["edits"] != second.meta["edits"]
    with pytest.raises(interp.InputError, match="A mean needs the texts"):
        model.edited("mlp_out.1", "mean")
    with pytest.warns(interp.InterpWarning, match="texts= does nothing"):
        model.edited("mlp_out.1", "zero", texts=TEXTS)


@pytest.mark.parametrize("engine", ["auto", "plain"])
@pytest.mark.parametrize("answer", [None, "Quentin"])
def test_kl_all_is_the_mean_divergence_of_every_tokens_prediction(engine, answer):
    model = tiny.model("gpt2", engine)
    item = {"clean": TEXTS[1]} | ({"answer": answer, "foil": "Zoë"} if answer else {})
    ids = loops.encode("gpt2", f"{TEXTS[1]} {answer}" if answer else TEXTS[1])
    options = {"at": 2, "replace_with": "zero", "metric": "kl_all"}
    swept = interp.sweep(model, [item], "mlp_out", **options)
    for row in swept.table.itertuples():
        zeroed = {("mlp_out", row.layer): lambda x: x.index_fill(0, torch.tensor(2), 0)}
        clean, edited = (loops.logits("gpt2", ids, changes)[:-1].log_softmax(-1) for changes in ({}, zeroed))
        np.testing.assert_allclose(row.metric_patched, (clean.exp() * (clean - edited)).sum(-1).mean(), atol=1e-6)
    patched = interp.patch(model, [item], "mlp_out.0", **options)
    assert patched.table["effect"].item() == pytest.approx(-swept.table["metric_patched"][0], abs=1e-6)
    assert "The mean divergence is" in patched.finding()


def test_kl_all_refuses_what_it_cannot_measure():
    model, options = tiny.model(), {"metric": "kl_all", "replace_with": "zero"}
    with pytest.raises(interp.InputError, match="they differ in length"):
        interp.patch(model, PROMPTS, "mlp_out.0", metric="kl_all")
    with pytest.raises(interp.InputError, match="none follows the edit"):
        interp.patch(model, TEXTS, "mlp_out.0", at="last", **options)
    with pytest.raises(interp.InputError, match="its gradient is zero and relevance estimates nothing"):
        interp.sweep(model, TEXTS, "mlp_out", method="relevance", **options)
    with (
        mock.patch("interp.edits.patching.MOST_LOGITS", 1100),
        pytest.raises(interp.InputError, match="limit is 2 tokens"),
    ):
        interp.patch(model, TEXTS, "mlp_out.0", **options)


def test_a_mean_warns_where_it_replaces_a_huge_activation_of_the_first_token():
    at_bos = tiny.model().run(TEXTS[0])["mlp_out.1"][0]

    def swell(activation, source):
        return torch.where((activation - at_bos).norm(dim=-1, keepdim=True) < 1e-3, 100 * activation, activation)

    with pytest.warns(interp.InterpWarning, match="At mlp_out.1, the first token's activation is over 10 times"):
        tiny.model().edited("mlp_out.1", swell).edited(["mlp_out.0", "mlp_out.1"], "mean", texts=TEXTS)
