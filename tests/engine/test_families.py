"""Many families, none of which the code names, equal hooks on plain transformers at every site that they offer."""

import numpy as np
import pandas as pd
import pytest
import torch

import interp
from tests import loops, tiny, tiny_families
from tests.engine.test_replay import assert_close, by_hooks, site_of
from tests.items import IOI, PROMPTS

SAMPLE = ("gemma3_text", "gpt_oss", "qwen3_moe", "deepseek_v2", "granite", "opt", "qwen3_next", "bloom")
EVERY = [
    pytest.param(family, marks=[] if family in SAMPLE else pytest.mark.slow)
    for family in (*tiny_families.ON_REPLAY, *tiny_families.ON_WHOLE_PASSES)
]
pytestmark = pytest.mark.filterwarnings("ignore:Using whole passes")


@pytest.mark.parametrize("family", EVERY)
def test_every_site_equals_hooks_on_transformers(family):
    model = tiny.model(family)
    sites = tiny.offered(model)
    assert {"resid_pre", "head", "attn_out", "mlp_out", "resid_post"} <= set(sites)
    assert {"neuron", "router"} & set(sites)
    result = interp.sweep(model, PROMPTS, sites, at="all")
    assert result.meta["engine"] == ("replay" if family in tiny_families.ON_REPLAY else "plain")
    table = result.table
    # In each layer the cell of largest effect, so that a patch that does nothing cannot pass.
    largest = table.loc[table["effect"].abs().groupby([table["site"], table["layer"]]).idxmax()]
    # Only the tokens that differ have other embeddings, and with attention in chunks those may be out of sight.
    assert (largest["effect"].abs().groupby(largest["site"]).max().drop("embed", errors="ignore") > 1e-6).all()
    for row in largest.itertuples():
        expected = by_hooks(family, PROMPTS.filter(id=row.id)[0], "corrupt", [site_of(row)])
        assert_close([row.metric_clean, row.metric_corrupt, row.metric_patched], expected)


@pytest.mark.parametrize("family", EVERY)
def test_decoding_gives_the_likeliest_tokens_of_transformers(family):
    model, texts = tiny.model(family), ["When Kevin and Laura went", "Dan went"]
    written = interp.generate(model, PROMPTS, "mlp_out.1", on=texts, max_tokens=8).table["unsteered"]
    for text, found in zip(texts, written, strict=True):
        ids = prompt = loops.encode(family, text)
        while len(ids) < len(prompt) + 8 and ids[-1] not in model._runner.tokenizer.end_markers:
            ids = [*ids, loops.logits(family, ids)[-1].argmax().item()]
        new = [token for token in ids[len(prompt) :] if token not in model._runner.tokenizer.end_markers]
        assert found == model._runner.tokenizer.decode_after(new)
    assert model._runner.routing.whole.can_cache


EQUAL = interp.read_pairs(
    [
        {"clean": f"When {a} went to", "corrupt": f"When {b} went to", "answer": "Quentin", "foil": "a"}
        for a, b in (("a", "the"), ("to", "and"), ("the", "to"), ("and", "a"))
    ]
)


@pytest.mark.filterwarnings("ignore:The mean gap")
@pytest.mark.parametrize("family", [*EVERY, "gemma2", "olmo2", "qwen3_5"])
@pytest.mark.slow
def test_all_edges_give_the_clean_run_and_none_the_corrupt_one(family):
    model = tiny.model(family)
    # Between this Qwen3.5's embeddings, a change in their last digit moves a score by 4e-4.
    options = {"edges": 20, "steps": 1 if family == "qwen3_5" else 2, "controls": 0}
    found = interp.circuit(model, EQUAL, **options)
    table = found.table
    assert (table["metric_clean"] - table["metric_corrupt"]).abs().max() > 1e-4
    assert_close(table["metric_empty"], table["metric_corrupt"])
    assert_close(*table[table["edges"] == table["edges"].max()][["metric_circuit", "metric_clean"]].T.to_numpy())
    plain = interp.circuit(interp.load(model.bridge, engine="plain"), EQUAL, **options)
    both = found.edges().merge(plain.edges(), on=["sender", "receiver"])
    assert_close(both["estimated_effect_x"], both["estimated_effect_y"])


@pytest.mark.parametrize("family", [*EVERY, "gemma2", "olmo2", "qwen3_5"])
def test_a_direct_path_to_the_logits_equals_moving_the_last_stream(family):
    pair, layer = EQUAL[0], 1
    ids = {side: loops.encode(family, getattr(pair, side)) for side in ("clean", "corrupt")}
    clean = loops.activation(family, ids["clean"], "head", layer)
    every = {position: position for position in range(len(clean))}
    table = interp.path_patch(tiny.model(family), pair, at="prompt").table.query("layer == @layer")
    for row in table.itertuples():
        patched = {("head", layer): loops.putting(clean, every, row.unit)}
        change = loops.activation(family, ids["corrupt"], "attn_out", layer, patched) - loops.activation(
            family, ids["corrupt"], "attn_out", layer
        )
        moved = {("resid_post", 2): lambda x, change=change: torch.cat([x[: len(change)] + change, x[len(change) :]])}
        assert row.metric_patched == pytest.approx(loops.difference(family, pair, "corrupt", moved).item(), abs=1e-4)


@pytest.mark.parametrize("family", ["gemma3_text", "olmo2", "qwen3_moe", "qwen3_5", "granite", "cohere", "lfm2"])
def test_direct_attributions_and_the_embedding_add_up_to_the_logit_difference(family):
    """These have no biases, and the embedding's part follows from the stream's own."""
    pair = interp.read_pairs([{"clean": "When Kevin went", "corrupt": "When Dan went", "answer": "to", "foil": "a"}])[0]
    table = interp.logit_attribution(tiny.model(family), pair).table
    ids = loops.encode(family, pair.clean)
    first, last = (loops.activation(family, ids, *place)[-1] for place in (("resid_pre", 0), ("resid_post", 2)))
    if family == "cohere":
        first, last = first - first.mean(), last - last.mean()
    alone = {("resid_post", 2): lambda x: first.expand_as(x)}
    embedding = loops.difference(family, pair, "clean", alone) * first.norm() / last.norm()
    expected = loops.difference(family, pair, "clean").item()
    assert table["metric_clean"][0] == pytest.approx(expected, abs=1e-4)
    assert table["logit_clean"].sum() + embedding.item() == pytest.approx(expected, abs=2e-3)


def test_the_experts_add_up_to_the_mlp_and_only_the_chosen_give_anything():
    run = tiny.model("qwen3_moe").run("When Kevin and Laura went")
    assert_close(run["expert", 1].sum(1), run["mlp_out", 1])
    chosen = torch.zeros(len(run.ids), 4, dtype=torch.bool).scatter(1, run["router", 1].topk(2).indices, True)
    assert torch.equal(run["expert", 1].abs().sum(-1) > 0, chosen)


@pytest.mark.parametrize("method", ["exact", "attribution"])
def test_a_mixtures_sites_agree_between_the_routes(method):
    found = [
        interp.sweep(tiny.model("gpt_oss", engine), PROMPTS, ["router", "expert"], method=method).table
        for engine in ("auto", "plain")
    ]
    assert (found[0].groupby("site")["effect"].max() > 1e-3).all()
    pd.testing.assert_frame_equal(*found, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "site", "message"),
    [
        ("qwen3_moe", "neuron.1", "no neuron, as it is a mixture of experts"),
        ("llama", "expert.1", "no mixture of experts"),
        ("deepseek_v2", "k.1", "no one projection gives it"),
        ("gptj", "pattern.1", '"pattern" cannot be used.*no effect'),
        ("gpt_neo", "pattern.1", '"pattern" cannot be used.*no effect'),
    ],
)
def test_a_site_that_is_not_what_its_name_says_is_refused_by_name(family, site, message):
    with pytest.raises(interp.InputError, match=message):
        interp.patch(tiny.model(family), PROMPTS, site)


def test_a_site_whose_hook_point_does_nothing_is_offered_on_replay_alone():
    assert "pattern" in tiny.offered(tiny.model("opt"))
    with pytest.raises(interp.InputError, match="no effect"):
        interp.patch(tiny.model("opt", "plain"), PROMPTS, "pattern.1")


def test_latent_attention_has_its_own_number_of_heads():
    assert tiny.model("deepseek_v2").run("Dan went")["head", 1].shape[1:] == (4, 6)


def test_rotary_positions_that_depend_on_the_length_are_replayed_only_where_they_do_not():
    rope = tiny_families.LONGROPE | {"original_max_position_embeddings": 16}
    network = tiny.random_network("phi3", rope_parameters=rope, original_max_position_embeddings=16)
    model = interp.load(network, tokenizer=tiny.original("phi3")[1])
    for text, engine in (("Dan went", "replay"), (IOI[0].clean + IOI[1].clean, "plain")):
        result = interp.score(model, [{"clean": text, "corrupt": "Dan gave"}])
        ids = torch.tensor(loops.encode("phi3", text))
        expected = network(ids[None]).logits[0, :-1].log_softmax(-1)[range(len(ids) - 1), ids[1:]].sum()
        assert (result.meta["engine"], result.table["logp_clean"][0]) == (
            engine,
            pytest.approx(expected.item(), abs=1e-4),
        )


def test_a_window_that_only_the_mask_knows_of_holds_beyond_the_trial_text():
    network = tiny.random_network("llama4_text", attention_chunk_size=14)
    run = interp.load(network, tokenizer=tiny.original("llama4_text")[1], engine="replay").run(IOI[0].clean * 2)
    assert len(run.ids) > 28
    np.testing.assert_allclose(run.logits, network(torch.tensor([run.ids])).logits[0].detach(), atol=1e-4)


def test_a_figure_of_experts_says_so():
    figure = interp.sweep(tiny.model("qwen3_moe"), PROMPTS, "router", at="last").figure()
    assert figure.layout.xaxis.title.text == "expert"
