"""`top_examples` against every activation of plain transformers, sorted."""

from functools import cache
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.numpy import save_file

import interp
from interp.methods.reading import top_examples
from tests import loops, tiny, tiny_encoders
from tests.items import DIALOGUES, one_pair
from tests.jobs.small_jobs import stopped

TEXTS = [
    *("Dan went to the store", "Laura gave a ring to Kevin", "When it rained", "Zoë", "The big store went"),
    *("Kevin and Laura", "A dog", "Only one went home"),
]
pytestmark = pytest.mark.filterwarnings("ignore:Plain text starts with the BOS")


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(top_examples, "CHUNK_TOKENS", 24)
    monkeypatch.setattr(top_examples, "TEXTS_AT_ONCE", 5)


@cache
def activations(family, site, layer):
    return [loops.activation(family, loops.encode(family, text), site, layer) for text in TEXTS]


def assert_are_the_best(rows, by_text, k, first=1):
    """`by_text` has one unit's activation at each token of each text."""
    peaks = [(values[first:].max().item(), first + values[first:].argmax().item()) for values in by_text]
    best = sorted((n for n in range(len(peaks)) if peaks[n][0] != 0), key=lambda n: -peaks[n][0])[:k]
    assert rows["rank"].tolist() == list(range(1, len(best) + 1))
    assert list(zip(rows["id"], rows["position"], strict=True)) == [(str(n + 1), peaks[n][1]) for n in best]
    np.testing.assert_allclose(rows["activation"], [peaks[n][0] for n in best], atol=1e-4)


@pytest.mark.parametrize("engine", ["auto", "plain"])
@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen3"])
def test_every_unit_gets_each_texts_strongest_token_after_the_bos(family, engine):
    table = interp.top_examples(tiny.model(family, engine), TEXTS, ["neuron.1", "head.0.2"], k=3).table
    # Qwen has no BOS, so its first token counts.
    first = 0 if family == "qwen3" else 1
    assert len(table) == 3 * (activations(family, "neuron", 1)[0].shape[1] + 1)
    for unit, rows in table[table["site"] == "neuron"].groupby("unit"):
        assert_are_the_best(rows, [values[:, unit] for values in activations(family, "neuron", 1)], 3, first)
    lengths = [values[:, 2].norm(dim=1) for values in activations(family, "head", 0)]
    assert_are_the_best(table[table["site"] == "head"], lengths, 3, first)


@pytest.mark.slow
def test_an_example_has_its_context_with_the_activations_there():
    model = tiny.model()
    found = interp.top_examples(model, TEXTS, "neuron.1.7", k=len(TEXTS), context=1)
    for row, shaded in zip(found.table.itertuples(), found.in_context(found.table), strict=True):
        around = slice(max(row.position - 1, 1), row.position + 2)
        tokens = model.run(TEXTS[int(row.id) - 1]).tokens
        assert (row.token, row.text) == (tokens[row.position], "".join(tokens[around]).replace("⋯", ""))
        assert shaded.tokens[shaded.lead] == row.token
        np.testing.assert_allclose(
            shaded.values, activations("gpt2", "neuron", 1)[int(row.id) - 1][around, 7], atol=1e-4
        )
    assert found.figure("neuron.1.7").data
    with pytest.raises(interp.InputError, match=r"only of neuron\.1\.7"):
        found.figure("neuron.1.8")


class Autoencoder:
    """Its second feature is on at few tokens, and its third at none."""

    def __init__(self):
        self.weights = torch.randn(3, 32, generator=torch.Generator().manual_seed(0))
        peaks = [(values[1:] @ self.weights[1]).max() for values in activations("llama", "resid_post", 1)]
        self.thresholds = torch.tensor([-100, sorted(peaks)[-3] + 1e-3, 1e9])

    def encode(self, rows):
        return (rows @ self.weights.T - self.thresholds).relu()

    def decode(self, features):
        return features @ self.weights


def raised_most(family, direction):
    network, tokenizer = tiny.original(family)
    norm = getattr(network.base_model, "ln_f", None) or network.base_model.norm
    logits = network.lm_head(norm(100 * direction)) - network.lm_head(norm(-100 * direction))
    return [tokenizer.decode([token]) for token in logits.topk(5).indices]


@pytest.mark.filterwarnings("ignore:.*the autoencoder explains only")
def test_a_feature_has_examples_only_where_it_is_on():
    coder = Autoencoder()
    with pytest.warns(interp.InterpWarning, match=r"no example of resid_post\.1\.2:"):
        found = interp.top_examples(tiny.model("llama"), TEXTS, "resid_post.1", basis=coder, k=4)
    assert found.summary()["n"].tolist() == [4, 2]
    for unit, rows in found.table.groupby("unit"):
        assert_are_the_best(rows, [coder.encode(x)[:, unit] for x in activations("llama", "resid_post", 1)], 4)
    assert found.summary()["promotes"].tolist() == [raised_most("llama", row) for row in coder.weights[:2]]


@pytest.mark.slow
def test_a_direction_of_collected_activations_is_taken_as_it_is():
    model = tiny.model()
    direction = interp.collect(model, TEXTS, "resid_post.1").direction("id", [1, 2], 3)
    vector = torch.as_tensor(direction["resid_post.1"])
    weights = [values @ vector / vector.square().sum() for values in activations("gpt2", "resid_post", 1)]
    assert_are_the_best(interp.top_examples(model, TEXTS, basis=direction, k=3).table, weights, 3)


@pytest.mark.parametrize(("family", "engine"), [("gpt2", "auto"), ("llama", "plain")])
@pytest.mark.slow
def test_a_neuron_promotes_what_its_output_weights_raise(family, engine):
    found = interp.top_examples(tiny.model(family, engine), TEXTS[:2], ["neuron.1.3", "neuron.1.9", "head.1.0"])
    weight = loops.parts(tiny.original(family)[0], 1)["neuron"].weight
    columns = weight[[3, 9]] if family == "gpt2" else weight.T[[3, 9]]
    assert found.summary()["promotes"].tolist() == [[], *(raised_most(family, column) for column in columns)]


@pytest.mark.parametrize("engine", ["auto", "plain"])
@pytest.mark.slow
def test_no_layer_above_the_site_is_run(engine):
    calls = []
    model = tiny.model("llama", engine).edited("head.1", lambda x, source: calls.append(len(x)) or x)
    for layer, is_run in ((0, False), (1, True)):
        calls.clear()
        interp.top_examples(model, TEXTS, f"neuron.{layer}.0")
        assert bool(calls) == is_run


@pytest.mark.slow
def test_at_narrows_the_search_to_a_span():
    model = tiny.model("llama")
    table = interp.top_examples(model, DIALOGUES[:3], "neuron.1.0", at="followup").table
    every = interp.collect(model, DIALOGUES[:3], "neuron.1.0", at="followup")
    peaks = every.table.assign(activation=every["neuron.1.0"]).groupby("id")["activation"].max()
    np.testing.assert_allclose(table["activation"], peaks[table["id"]], atol=1e-4)
    assert table["word"].tolist() == [DIALOGUES.filter(id=name)[0].extra["word"] for name in table["id"]]


@pytest.mark.slow
def test_a_stopped_job_saves_only_the_best_so_far_and_goes_on_from_there(tmp_path):
    def job(**options):
        return interp.top_examples(tiny.model(), TEXTS, "neuron.0", k=1, **options)

    def stop_late(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    whole = job()
    stopped(job, out=tmp_path)
    with pytest.raises(KeyboardInterrupt):
        job(out=tmp_path, progress=stop_late)
    partial, progress = interp.open_result(tmp_path), mock.Mock()
    assert len(list(tmp_path.glob("parts/*"))) == 1
    assert (len(partial.table), partial.partial) == (len(whole.table), True)
    assert partial.figure().data
    assert "Partial result" in partial.finding()
    resumed = job(out=tmp_path, progress=progress)
    assert progress.call_args_list[0].args[0] == len(partial.tables["peaks"]) > len(TEXTS) / 2
    for name, table in whole.tables.items():
        pd.testing.assert_frame_equal(resumed.tables[name], table)


@pytest.mark.slow
def test_a_stopped_job_is_refused_once_the_model_computes_something_else(tmp_path):
    factor = np.ones(1)
    model = tiny.model().edited("mlp_out.0", lambda x, source: x * factor.item())
    stopped(interp.top_examples, model, TEXTS, "neuron.1.0", out=tmp_path)
    factor[0] = 2
    with pytest.raises(interp.InputError, match="different job"):
        interp.top_examples(model, TEXTS, "neuron.1.0", out=tmp_path)


@pytest.mark.slow
def test_a_neuron_that_is_always_zero_gives_an_empty_result(tmp_path):
    with pytest.warns(interp.InterpWarning, match="no example of neuron.1.0"):
        found = interp.top_examples(tiny.model().edited("neuron.1.0", "zero"), TEXTS, "neuron.1.0", out=tmp_path)
    assert interp.open_result(tmp_path).finding() == found.finding() == "The result has no rows."


@pytest.mark.slow
def test_a_masked_model_is_read_between_its_special_tokens():
    model = tiny_encoders.loaded()
    table = interp.top_examples(model, TEXTS, "neuron.1.4", k=3).table
    every = interp.collect(model, TEXTS, "neuron.1.4", at="all")
    by_text = [torch.tensor(every["neuron.1.4"][rows]) for rows in every.table.groupby("id").indices.values()]
    assert_are_the_best(table, by_text, 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sites": "resid_post.1"}, "has no units"),
        ({"sites": "pattern.1"}, "head_scores"),
        ({"sites": "neuron.1.0@last"}, "Use at="),
        ({}, "sites= is missing"),
        ({"sites": "neuron.1.0", "at": 0}, "no token but the BOS"),
        ({"sites": "neuron.1", "k": 100}, "more than the limit"),
    ],
)
def test_what_has_no_examples_is_refused(options, message, monkeypatch):
    monkeypatch.setattr(top_examples, "MOST_KEPT_TOKENS", 100)
    with pytest.raises(interp.InputError, match=message):
        interp.top_examples(tiny.model(), one_pair(clean="Dan went"), **options)


def test_directions_are_read_from_a_file_by_site_and_are_called_directions(tmp_path):
    vectors = {f"resid_post.{layer}": np.sin(np.arange(32, dtype="float32") + layer) for layer in (0, 2)}
    save_file(vectors, tmp_path / "mood.safetensors")
    found, expected = (
        interp.top_examples(tiny.model(), TEXTS, basis=basis) for basis in (str(tmp_path / "mood.safetensors"), vectors)
    )
    pd.testing.assert_frame_equal(found.table, expected.table)
    assert "the direction in resid_post." in found.finding()
    assert "the multiple of it that is nearest" in found.describe()
    with pytest.raises(interp.InputError, match=r"head\.1\.2 is one unit\. Give one of head\.1\."):
        interp.top_examples(tiny.model(), TEXTS, basis={"head.1.2": np.ones(8)})


def test_examples_in_the_start_that_all_chats_share_are_pointed_out():
    model, chats = tiny.model("llama").edited("head.0.1", "zero"), interp.chat(TEXTS[:3])
    in_template, in_request = (interp.top_examples(model, chats, "neuron.1.7", at=at) for at in (2, "utterance"))
    assert "probably one example" in in_template.finding()
    assert "probably one example" not in in_request.finding()
    assert "Nothing else was edited." in in_request.describe()
