from unittest import mock

import pytest
import torch

import interp
from interp.backend import stack
from interp.backend.attention import TreeAttention
from interp.backend.sites import SITES
from interp.engine.replay import Replay
from tests import loops, tiny
from tests.items import IOI, PROMPTS

TEXT = "When Kevin and Laura went"


def test_a_run_gives_tokens_logprobs_sites_and_any_hook():
    model = tiny.model("llama")
    run = model.run(TEXT)
    assert "".join(run.tokens) == "<s>" + TEXT
    assert run.logprobs[0].isnan()
    assert run.logprobs[1:].sum().item() == pytest.approx(
        loops.logprob("llama", run.ids[:1], run.ids[1:]).item(), abs=1e-4
    )
    _, cache = model.bridge.run_with_cache(torch.tensor([run.ids]))
    torch.testing.assert_close(run["blocks.1.ln1.hook_out"], cache["blocks.1.ln1.hook_out"][0])
    torch.testing.assert_close(run["pattern", 2], cache["blocks.2.attn.hook_pattern"][0])
    torch.testing.assert_close(run["neuron", 1], loops.activation("llama", run.ids, "neuron", 1))
    torch.testing.assert_close(run["head.2.1"], run["head", 2][:, 1])
    torch.testing.assert_close(run["resid_post.1"], run["resid_post", 1])
    with pytest.raises(interp.InputError, match="is not a site"):
        run["head.two"]
    with pytest.raises(interp.InputError, match="no hook"):
        run["blocks.1.nothing"]


def test_changing_what_a_run_returned_leaves_the_cache_alone():
    tiny.model().run(TEXT)["resid_post", 1].zero_()
    assert tiny.model().run(TEXT)["resid_post", 1].abs().max() > 0


def test_a_sweep_after_a_score_makes_no_pass_again():
    model = tiny.fresh()
    interp.score(model, PROMPTS)
    interp.check(model)
    with mock.patch.object(Replay, "_forward", side_effect=AssertionError("a new pass")):
        assert len(interp.sweep(model, PROMPTS, ["resid_pre", "head", "mlp_out"], at="all").table) == 2 * 3 * 6
        model.clear_cache()
        with pytest.raises(AssertionError, match="a new pass"):
            interp.sweep(model, PROMPTS)


def test_the_cache_keeps_only_what_is_needed_detached_and_within_its_budget():
    model = tiny.fresh(cache_bytes=100_000)
    cache, sizes = model._runner.cache, []
    interp.sweep(model, IOI, "resid_post", at="last", progress=lambda *_: sizes.append(cache.passes.currsize))
    assert 50_000 < max(sizes) <= 100_000
    for kept in cache.passes.values():
        assert set(kept.activations) == {"resid_pre", "resid_post", "keys", "values", "final"}
        assert kept.nbytes == len(kept.tree) * 32 * 4 * (4 + 3 + 3 + 1)
        assert not kept.final.requires_grad


@pytest.mark.parametrize("engine", ["auto", "plain"])
def test_a_bridge_in_training_mode_gives_no_effect_between_equal_texts_and_is_left_as_it_was(engine):
    bridge = tiny.fresh().bridge.train()
    with pytest.warns(interp.InterpWarning):
        same = interp.read_pairs([{"clean": TEXT, "corrupt": TEXT, "answer": "to"}])
    table = interp.sweep(interp.load(bridge, engine=engine), same, ["attn_out", "resid_post"], at="all").table
    assert (table["effect"] == 0).all()
    assert (table["metric_clean"] == table["metric_corrupt"]).all()
    interp.sweep(interp.load(bridge, engine=engine), PROMPTS, "head", method="attribution")
    assert all(module.training for module in bridge.original_model.modules())
    assert not any(point.fwd_hooks for point in bridge.hook_dict.values())
    assert all(weight.requires_grad and weight.grad is None for weight in bridge.original_model.parameters())


def test_a_hook_that_does_not_fire_raises():
    model = tiny.fresh(engine="plain")
    block = model.bridge.blocks[1]
    with (
        mock.patch.object(type(block.attn), "forward", lambda _, x, **__: (x, None)),
        pytest.raises(interp.InputError, match="never ran"),
    ):
        interp.patch(model, PROMPTS, "head.1.0")


@pytest.mark.parametrize("engine", ["auto", "plain"])
def test_a_large_edit_at_each_site_moves_the_output(engine):
    for name in (site for site in SITES if site not in ("router", "expert")):
        assert (
            interp.patch(
                tiny.model("olmo2", engine), PROMPTS[0], name if name == "embed" else f"{name}.1", replace_with="zero"
            )
            .table["effect"]
            .abs()[0]
            > 1e-3
        )


def test_on_a_mismatch_the_plain_path_runs_and_says_so():
    bridge, attend = tiny.model().bridge, TreeAttention.__call__
    with mock.patch.object(TreeAttention, "__call__", lambda *arguments: 1.01 * attend(*arguments)):
        with pytest.warns(interp.InterpWarning, match="disagree"):
            assert interp.score(interp.load(bridge), PROMPTS).meta["engine"] == "plain"
        with pytest.raises(interp.InputError, match="cannot be replayed"):
            interp.score(interp.load(bridge, engine="replay"), PROMPTS)


def test_edited_weights_and_added_hooks_are_noticed():
    model = tiny.fresh()

    def assert_follows_the_bridge(earlier):
        run = model.run(TEXT)
        torch.testing.assert_close(run.logits, model.bridge(torch.tensor([run.ids]))[0], atol=1e-4, rtol=0)
        assert (run.logits - earlier).abs().max() > 1e-2
        return run.logits

    logits, weight = model.run(TEXT).logits, model.bridge.blocks[1].mlp.out.original_component.weight
    with torch.no_grad():
        weight *= 2
    logits = assert_follows_the_bridge(logits)
    weight.data[3] = 0
    logits = assert_follows_the_bridge(logits)
    model.bridge.add_hook("blocks.0.hook_mlp_out", lambda x, hook: 0 * x)
    with pytest.warns(interp.InterpWarning, match="hooks of its own"):
        assert_follows_the_bridge(logits)


def test_half_precision_reports_its_noise_floor():
    half = tiny.fresh("llama", dtype="bfloat16")
    result = interp.sweep(half, PROMPTS, "resid_post")
    exact = interp.sweep(tiny.model("llama"), PROMPTS, "resid_post").table
    assert (result.meta["engine"], result.meta["dtype"]) == ("replay", "bfloat16")
    assert (result.table.query("span == 'prefix'")["effect"] == 0).all()
    assert (result.table["effect"] - exact["effect"]).abs().max() < 0.1
    assert result.table["noise_floor"].between(0, 0.1).all()
    assert "noise_floor" not in exact
    assert "Rounding alone" in result.finding()


@pytest.mark.parametrize("engine", ["auto", "plain"])
def test_the_noise_floor_is_about_the_distance_from_float32(engine):
    half = tiny.fresh("llama", dtype="bfloat16", engine=engine)
    same_weights = interp.load(tiny.fresh("llama", dtype="bfloat16").bridge.to(torch.float32))
    found, exact = (interp.sweep(model, IOI[:8], "attn_out", at="all").table for model in (half, same_weights))
    errors = (found["effect"] - exact["effect"]).abs().groupby(found["id"]).max()
    assert 1 / 3 < found["noise_floor"].mean() / errors.mean() < 3


def test_a_device_map_gives_the_same_scores():
    spread = interp.load(tiny.folder("llama"), device_map={"": "cpu"})
    assert interp.score(spread, PROMPTS).table["delta_sum"].tolist() == pytest.approx(
        interp.score(tiny.model("llama"), PROMPTS).table["delta_sum"].tolist(), abs=1e-4
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "int8"}, "float32, bfloat16"),
        ({"device": "tpu"}, "cuda, mps, cpu"),
        ({"engine": "fast"}, "auto, replay"),
        ({"chat": True}, "no chat template"),
    ],
)
def test_a_wrong_option_lists_the_right_ones(options, message):
    with pytest.raises(interp.InputError, match=message):
        interp.load(tiny.folder(), **options)


def test_an_unknown_or_gated_model_gets_one_message():
    gated = OSError("You are trying to access a gated repo.\nMore lines.")
    with (
        mock.patch("transformers.AutoConfig.from_pretrained", side_effect=gated),
        pytest.raises(interp.InputError, match=r"(?s)gated repo.*hf auth login"),
    ):
        interp.load("someone/gated")
    with pytest.raises(interp.InputError, match="Cannot load the model"):
        interp.load("not a model/at/all")


def test_pickled_weights_are_refused(tmp_path):
    (tmp_path / "config.json").write_text((tiny.folder() / "config.json").read_text())
    torch.save(tiny.original()[0].state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(interp.InputError, match="safetensors"):
        interp.load(tmp_path)


def test_a_tokenizer_is_taken_by_name_and_given_back():
    model = interp.load(tiny.random_network("llama"), tokenizer=str(tiny.folder("llama")))
    ids = model.tokenizer(TEXT, add_special_tokens=False)["input_ids"]
    assert model.run(TEXT).ids[1:] == ids == tiny.original("llama")[1](TEXT)["input_ids"]
    with pytest.raises(interp.InputError, match="no folder"):
        interp.load(tiny.folder("llama"), tokenizer="./nowhere/at/all")


def test_sites_that_are_tried_together_are_not_blamed_for_one_that_fails():
    model, tap = interp.load(tiny.model().bridge), stack._tap_input

    def fail_at_the_neurons(site, shape, forward, *arguments, **named):
        if site == "neuron" and stack._STATE.get().has_taps(site):
            raise ValueError("no neurons here")
        return tap(site, shape, forward, *arguments, **named)

    with mock.patch.object(stack, "_tap_input", fail_at_the_neurons):
        routing = model._runner.routing
        routing.try_together(["head", "neuron", "k"])
        assert [routing.verdict(site).replay for site in ("head", "neuron", "k")] == [None, "no neurons here", None]
