"""Whatever a user has put on a model counts, whenever it was put there."""

import pandas as pd
import pytest
import torch

import interp
from tests import loops, tiny
from tests.items import PROMPTS

TEXT = "When Kevin and Laura went"
pytestmark = pytest.mark.filterwarnings("ignore:Using whole passes")


def own_logits(model, ids):
    with torch.no_grad():
        return model.bridge(torch.tensor([ids]))[0]


def assert_is_the_bridges(model, earlier):
    run = model.run(TEXT)
    torch.testing.assert_close(run.logits, own_logits(model, run.ids), atol=1e-4, rtol=0)
    assert (run.logits - earlier).abs().max() > 1e-2
    return run.logits


def halve(module, inputs, output):
    return (output[0] / 2, *output[1:]) if isinstance(output, tuple) else output / 2


@pytest.mark.parametrize("family", ["gpt2", "llama", "neox"])
def test_a_torch_hook_that_is_added_after_the_first_call_counts_until_it_is_removed(family):
    model = tiny.fresh(family)
    before = model.run(TEXT).logits
    with model.bridge.blocks[1].register_forward_hook(halve):
        assert_is_the_bridges(model, before)
    torch.testing.assert_close(model.run(TEXT).logits, before)
    assert interp.score(model, PROMPTS).meta["engine"] == "replay"


def test_a_hook_counts_inside_the_bridges_block_of_hooks():
    model = tiny.fresh()
    before = model.run(TEXT).logits
    with model.bridge.hooks([("blocks.0.hook_mlp_out", lambda x, hook: x / 2)]):
        assert_is_the_bridges(model, before)
    assert interp.score(model, PROMPTS).meta["engine"] == "replay"


def test_a_hook_whose_closure_changes_never_mixes_old_and_new_passes():
    model, scale = tiny.fresh(), [0.5]
    model.bridge.add_hook("blocks.0.hook_mlp_out", lambda x, hook: scale[0] * x)
    interp.sweep(model, PROMPTS, "attn_out", at="last")
    scale[0] = 3.0
    table = interp.sweep(model, PROMPTS, "attn_out", at="last").table
    for row in table.itertuples():
        pair = PROMPTS.filter(id=row.id)[0]
        expected = [
            loops.difference("gpt2", pair, side, {("mlp_out", 0): lambda x: 3 * x}).item()
            for side in ("clean", "corrupt")
        ]
        assert [row.metric_clean, row.metric_corrupt] == pytest.approx(expected, abs=1e-4)


def test_a_hook_may_count_on_one_text_and_on_its_positions():
    def third_token(x, hook):
        x = x.clone()
        x[0, 2] = 0
        return x

    model = tiny.fresh("llama")
    model.bridge.add_hook("blocks.0.hook_resid_post", third_token)
    change = {("resid_post", 0): lambda x: x.index_fill(0, torch.tensor(2), 0)}
    expected = [loops.difference("llama", pair, "clean", change).item() for pair in PROMPTS]
    table = interp.sweep(model, PROMPTS, "resid_post", at="last").table.query("layer == 2")
    assert table["metric_clean"].tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("gpt2", "transformer.h.1.attn.c_attn"),
        ("gpt2", "transformer.h.1.attn"),
        ("llama", "model.layers.1.self_attn"),
        ("llama", "model.layers.1.mlp.up_proj"),
        ("neox", "gpt_neox.layers.1.attention.query_key_value"),
        ("phi3", "model.layers.1.mlp.gate_up_proj"),
    ],
)
def test_a_hook_on_a_model_in_memory_counts_even_where_the_bridge_would_pass_it_by(family, name):
    network = tiny.random_network(family)
    model = interp.load(network, tokenizer=tiny.original(family)[1])
    before = model.run(TEXT)
    with network.get_submodule(name).register_forward_hook(halve), torch.no_grad():
        found, expected = model.run(TEXT).logits, network(torch.tensor([before.ids])).logits[0]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert (found - before.logits).abs().max() > 1e-2


@pytest.mark.parametrize("family", ["gpt2", "neox"])
def test_an_edit_to_the_bridges_part_of_a_joint_projection_counts(family):
    model = tiny.fresh(family)
    before = model.run(TEXT).logits
    with torch.no_grad():
        model.bridge.blocks[1].attn.v.original_component.weight.mul_(2)
    assert_is_the_bridges(model, before)


def test_a_run_refuses_to_add_activations_of_a_model_that_has_changed_since():
    model = tiny.fresh()
    run = model.run(TEXT)
    kept = run["resid_post", 1]
    model.bridge.add_hook("blocks.0.hook_mlp_out", lambda x, hook: 0 * x)
    assert torch.equal(run["resid_post", 1], kept)
    with pytest.raises(interp.InputError, match="changed since"):
        run["pattern", 1]


def test_paths_are_the_same_on_whole_passes_with_an_empty_cache():
    found, expected = (
        interp.path_patch(interp.load(tiny.folder(), engine=engine, cache_bytes=0), PROMPTS, "q.1.0").table
        for engine in ("plain", "replay")
    )
    pd.testing.assert_frame_equal(found, expected, atol=1e-4, rtol=0)
