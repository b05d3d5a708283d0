"""Directions between two sets of collected activations, and heads' outputs in the residual stream."""

import numpy as np
import pytest
import torch

import interp
from tests import loops, tiny

ITEMS = [
    {"text": "Dan went to the store", "label": "a", "n": 1},
    {"text": "Laura gave", "label": "b", "n": 0},
    {"text": "When Kevin went", "label": "a", "n": 1},
    {"text": "The big ring", "label": "c", "n": 2},
]


def last_activations(family, site, layer):
    return torch.stack([loops.activation(family, loops.encode(family, row["text"]), site, layer)[-1] for row in ITEMS])


def test_a_direction_is_the_first_mean_less_the_second_and_needs_no_model(tmp_path):
    interp.collect(tiny.model(), ITEMS, ["resid_post.1", "neuron.0.3"], out=tmp_path)
    found, vectors = interp.open_result(tmp_path), last_activations("gpt2", "resid_post", 1)
    direction = found.direction("label", "a", "b")
    assert direction["resid_post", 1].dtype == np.float32
    np.testing.assert_allclose(direction["resid_post.1"], vectors[[0, 2]].mean(0) - vectors[1], atol=1e-4)
    neuron = last_activations("gpt2", "neuron", 0)[:, 3].numpy()
    assert direction["neuron.0.3"] == pytest.approx(neuron[[0, 2]].mean() - neuron[1], abs=1e-4)
    # "n" is a name of the summary's, so the table has the column under another.
    several = found.direction("n", [0, 2.0], 1)["resid_post.1"]
    np.testing.assert_allclose(several, vectors[[1, 3]].mean(0) - vectors[[0, 2]].mean(0), atol=1e-4)


@pytest.mark.parametrize("site", ["resid_post.1", "head.1", "head.1.2"])
@pytest.mark.slow
def test_add_and_remove_take_a_direction_as_it_is(site):
    model = tiny.model()
    direction = interp.collect(model, ITEMS, ["resid_post.1", "head.1"]).direction("label", "a", "b")
    vector = direction["head.1"][2] if site == "head.1.2" else direction[site]
    before = model.run("Dan went")[site].numpy()
    added = model.edited(site, interp.Add(direction)).run("Dan went")[site]
    np.testing.assert_allclose(added, before + vector, atol=1e-5)
    removed = model.edited(site, interp.Remove(direction)).run("Dan went")[site].flatten(1)
    rows, unit = before.reshape(len(before), -1), vector.ravel() / np.linalg.norm(vector)
    np.testing.assert_allclose(removed, rows - np.outer(rows @ unit, unit), atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("mood", "a", "b"), 'no column "mood"'),
        (("label", "a", "z"), 'Its values are: "a", "b", "c"'),
        (("label", ["a", "b"], "b"), "Both sets"),
    ],
)
def test_sets_that_are_missing_or_overlap_are_refused(arguments, message):
    with pytest.raises(interp.InputError, match=message):
        interp.collect(tiny.model(), ITEMS, "resid_post.1").direction(*arguments)


@pytest.mark.parametrize(("family", "engine"), [("gpt2", "plain"), ("llama", "auto"), ("gemma2", "auto")])
def test_heads_in_the_stream_add_up_to_what_attention_adds(family, engine):
    found = interp.collect(tiny.model(family, engine), ITEMS, ["head.1", "head.2.3"], in_stream=True)
    projection = loops.parts(tiny.original(family)[0], 1)["head"]
    bias = 0 if projection.bias is None else projection.bias
    np.testing.assert_allclose(found["head.1"].sum(1), last_activations(family, "attn_out", 1) - bias, atol=1e-4)
    assert found["head.2.3"].shape == (len(ITEMS), 32)
    assert "adds to the residual stream" in found.describe()
    if family != "gemma2":
        alone = last_activations(family, "head", 1) * (torch.arange(4) == 2)[:, None]
        np.testing.assert_allclose(found["head.1.2"], projection(alone.flatten(1)) - bias, atol=1e-4)


def test_in_stream_without_heads_is_warned_of():
    with pytest.warns(interp.InterpWarning, match="in_stream= does nothing"):
        interp.collect(tiny.model(), ITEMS, "resid_post.1", in_stream=True)
