"""Replay, whole passes and hooks on plain transformers give the same numbers."""

from functools import cache
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

import interp
from interp import Site
from interp.backend.sites import SITES
from tests import loops, tiny
from tests.items import DIALOGUES, IOI, PROMPTS
from tests.loops import assert_close

METRICS = ["metric_clean", "metric_corrupt", "metric_patched"]


def sites_of(family):
    return [site for site in SITES if site not in ("router", "expert") and (family, site) != ("neox", "resid_mid")]


@cache
def unpatched(family, clean, corrupt, answer, foil):
    pair = SimpleNamespace(clean=clean, corrupt=corrupt, answer=answer, foil=foil)
    return [loops.difference(family, pair, side) for side in ("clean", "corrupt")]


def by_hooks(family, pair, into, sites, position=None):
    """The three metrics, with the sites patched at one position, or else in the prompt, the answer and the foil."""
    source = "clean" if into == "corrupt" else "corrupt"
    ids = {side: loops.encode(family, getattr(pair, side)) for side in (into, source)}
    scores = []
    for word in (pair.answer, pair.foil):
        ending = loops.encode(family, f"{getattr(pair, into)} {word}")[len(ids[into]) :]
        aligned = loops.partners(ids[into], ids[source])
        aligned |= {len(ids[into]) + n: len(ids[source]) + n for n in range(len(ending))}
        places = aligned if position is None else {position: aligned[position]}
        changes = {
            (s.name, s.layer): loops.putting(
                loops.activation(family, ids[source] + ending, s.name, s.layer),
                places,
                s.unit,
                aligned if s.name == "pattern" else None,
            )
            for s in sites
        }
        scores.append(loops.logprob(family, ids[into], ending, changes))
    return [*unpatched(family, pair.clean, pair.corrupt, pair.answer, pair.foil), scores[0] - scores[1]]


def site_of(row):
    return Site(row.site, row.layer, None if pd.isna(row.unit) else row.unit)


@pytest.mark.parametrize("family", tiny.EVERY_FAMILY)
def test_each_takes_replay(family):
    assert interp.score(tiny.model(family), PROMPTS).meta["engine"] == "replay"


@pytest.mark.parametrize("family", tiny.EVERY_FAMILY)
def test_every_site_equals_hooks_on_transformers_on_both_paths(family):
    """One cell for each site and layer; its unit, its pair and the direction vary with them."""
    for number, name in enumerate(sites_of(family)):
        for layer in [1] if family == "qwen3_5" and name in ("q", "k", "v", "pattern", "head") else range(3):
            if name == "embed" and layer > 0:
                continue
            site = Site(name, layer, {"q": 3, "k": 1, "v": 1, "pattern": 2, "head": 3, "neuron": 17}.get(name))
            pair, into = PROMPTS[(number + layer) % 2], ("corrupt", "clean")[number // 2 % 2]
            direction = "sufficiency" if into == "corrupt" else "necessity"
            expected = by_hooks(family, pair, into, [site])
            for engine in ("auto", "plain") if layer == 1 or name == "embed" else ("auto",):
                assert_close(
                    interp.patch(tiny.model(family, engine), pair, site, direction=direction).table[METRICS].iloc[0],
                    expected,
                )


@pytest.mark.parametrize("family", tiny.EVERY_FAMILY)
@pytest.mark.slow
def test_a_whole_sweep_in_one_batch_equals_hooks_on_transformers(family):
    table = interp.sweep(tiny.model(family), PROMPTS, sites_of(family), at="each").table
    table = table[table["paired_by"] == "position"] if "paired_by" in table else table
    moved = table[table["effect"].abs() > 1e-3]
    assert set(moved["site"]) == set(sites_of(family))
    two_of_each_site = moved.sample(frac=1, random_state=0).groupby("site").head(2)
    for row in pd.concat([two_of_each_site, table.sample(4, random_state=0)]).itertuples():
        expected = by_hooks(family, PROMPTS.filter(id=row.id)[0], "corrupt", [site_of(row)], row.position)
        assert_close([row.metric_clean, row.metric_corrupt, row.metric_patched], expected)


@pytest.mark.parametrize("family", tiny.EVERY_FAMILY)
def test_sites_patched_together_equal_hooks_on_transformers(family):
    sites = [Site("attn_out", 0), Site("head", 1, 2), Site("k", 1, 0), Site("neuron", 1, 5), Site("mlp_out", 2)]
    for engine in ("auto", "plain"):
        table = interp.patch(tiny.model(family, engine), PROMPTS, sites).table
        assert_close(table[METRICS], [by_hooks(family, pair, "corrupt", sites) for pair in PROMPTS])


@pytest.mark.parametrize("family", tiny.EVERY_FAMILY)
def test_dialogue_sweeps_agree_between_the_paths(family):
    options = {"sites": ["attn_out", "resid_post"], "at": "utterance:last", "direction": "necessity"}
    replay, plain = (
        interp.sweep(tiny.model(family, engine), DIALOGUES[:2], **options).table for engine in ("auto", "plain")
    )
    assert replay["effect"].abs().max() > 1e-4
    assert_close(replay[METRICS], plain[METRICS])


@pytest.mark.parametrize("family", tiny.EVERY_FAMILY)
def test_ablations_equal_hooks_on_transformers(family):
    pairs = interp.read_pairs(
        [
            {"clean": f"When {a} went to", "corrupt": f"When {b} went to", "answer": "the", "foil": "a"}
            for a, b in (("a", "the"), ("to", "and"))
        ]
    )
    corrupt = [loops.encode(family, pair.corrupt) for pair in pairs]
    for site in (Site("head", 1, 1), Site("mlp_out", 0), Site("pattern", 1, 0)):
        donors = [loops.activation(family, ids, site.name, site.layer) for ids in corrupt]
        every = {position: position for position in range(len(corrupt[0]))}
        # With two groups, resampling can only take the other one.
        for kind, values in (
            ("zero", [0 * donors[0]] * 2),
            ("mean", [sum(donors) / 2] * 2),
            ("resample", donors[::-1]),
        ):
            changes = [
                {
                    (site.name, site.layer): loops.putting(
                        replacement, every, site.unit, every if site.name == "pattern" else None
                    )
                }
                for replacement in values
            ]
            table = interp.patch(tiny.model(family), pairs, site, replace_with=kind).table
            assert_close(
                table["metric_patched"],
                [loops.difference(family, pair, "clean", hooks) for pair, hooks in zip(pairs, changes, strict=True)],
            )
            assert_close(table["effect"], table["metric_clean"] - table["metric_patched"])


def test_the_mean_at_the_last_token_is_over_texts_of_any_length():
    mean = sum(loops.activation("gpt2", loops.encode("gpt2", pair.corrupt), "attn_out", 1)[-1:] for pair in PROMPTS) / 2
    table = interp.patch(tiny.model(), PROMPTS, Site("attn_out", 1), at="prompt:last", replace_with="mean").table
    places = [{len(loops.encode("gpt2", pair.clean)) - 1: 0} for pair in PROMPTS]
    expected = [
        loops.difference("gpt2", pair, "clean", {("attn_out", 1): loops.putting(mean, at_last)})
        for pair, at_last in zip(PROMPTS, places, strict=True)
    ]
    assert_close(table["metric_patched"], expected)


@pytest.mark.parametrize("metric", ["prob", "prob_diff", "kl", lambda logits, pair: logits[:, len(pair.id)].sum()])
def test_every_metric_agrees_between_the_paths_beyond_the_soft_cap(metric):
    replay, plain = (
        interp.sweep(tiny.model("gemma2", engine), PROMPTS, "attn_out", at="last", metric=metric).table
        for engine in ("auto", "plain")
    )
    assert replay["effect"].abs().max() > 0
    np.testing.assert_allclose(replay[METRICS], plain[METRICS], rtol=1e-4, atol=1e-6)
    network, _ = tiny.original("gemma2")
    final = network.model(torch.tensor([loops.encode("gemma2", PROMPTS[0].clean)])).last_hidden_state
    assert network.lm_head(final).abs().max() > network.config.final_logit_softcapping


def test_metrics_are_what_their_names_say():
    pair = PROMPTS[0]
    clean, corrupt = (
        loops.logits("llama", loops.encode("llama", text))[-1].softmax(-1) for text in (pair.clean, pair.corrupt)
    )
    answer, foil = (loops.encode("llama", f"{pair.clean} {word}")[-1] for word in (pair.answer, pair.foil))
    expected = {
        "prob": corrupt[answer],
        "prob_diff": corrupt[answer] - corrupt[foil],
        "kl": (clean * (clean / corrupt).log()).sum(),
    }
    for metric, value in expected.items():
        table = interp.patch(tiny.model("llama"), pair, Site("mlp_out", 0), metric=metric).table
        assert table["metric_corrupt"][0] == pytest.approx(value.item(), rel=1e-3)


@pytest.mark.parametrize("engine", ["auto", "plain"])
@pytest.mark.parametrize("family", tiny.EVERY_FAMILY)
def test_patching_a_residual_site_everywhere_gives_the_donor(family, engine):
    pair = interp.read_pairs([{"clean": "When a went to", "corrupt": "When the went to", "answer": "the", "foil": "a"}])
    sites = [site for site in sites_of(family) if site.startswith("resid")]
    table = interp.sweep(tiny.model(family, engine), pair, sites, at="all").table
    assert abs(table["metric_clean"][0] - table["metric_corrupt"][0]) > 1e-3
    assert_close(table["metric_patched"], table["metric_clean"])


@pytest.mark.parametrize("family", tiny.EVERY_FAMILY)
def test_the_stream_is_the_sum_of_what_is_added_to_it(family):
    run = tiny.model(family).run("When Kevin and Laura went to the store")
    assert_close(run.logits, loops.logits(family, run.ids))
    for layer in range(3):
        assert_close(run["resid_pre", layer] + run["attn_out", layer] + run["mlp_out", layer], run["resid_post", layer])


def test_a_pair_gives_the_same_alone_and_among_others_of_other_lengths():
    model, pairs = tiny.model("llama"), interp.Pairs([*PROMPTS, *IOI[:3]])
    assert model.bridge.tokenizer.pad_token == model.bridge.tokenizer.bos_token
    for probe, columns in ((interp.score, ["logp_clean", "logp_corrupt"]), (interp.sweep, METRICS)):
        model.clear_cache()
        together = probe(model, pairs).table[columns]
        alone = [model.clear_cache() or probe(model, pair).table[columns] for pair in pairs]
        assert_close(together, pd.concat(alone))


def test_small_batches_change_nothing():
    model = tiny.fresh("mistral")
    whole = interp.sweep(model, PROMPTS, ["resid_pre", "head"]).table
    while model._runner.route.rows > 3:
        model._runner.shrink()
    assert_close(interp.sweep(model, PROMPTS, ["resid_pre", "head"]).table[METRICS], whole[METRICS])


def test_grouped_queries_give_keys_and_values_fewer_units():
    table = interp.sweep(tiny.model("llama"), PROMPTS[:1], ["q", "k", "v"], at="all").table
    assert table.groupby("site")["unit"].nunique().to_dict() == {"q": 4, "k": 2, "v": 2}


def test_a_parallel_block_says_why_it_has_no_resid_mid():
    with pytest.raises(interp.InputError, match="in parallel"):
        interp.sweep(tiny.model("neox"), PROMPTS, "resid_mid")


def test_a_linear_attention_layer_says_why_it_has_no_heads():
    assert set(interp.sweep(tiny.model("qwen3_5"), PROMPTS[:1], "head", at="last").table["layer"]) == {1}
    with pytest.raises(interp.InputError, match=r"linear attention.*\[1\]"):
        interp.patch(tiny.model("qwen3_5"), PROMPTS, "head.0.1")


def test_more_cells_bring_no_more_reads_of_values_on_the_host(monkeypatch):
    """On a GPU, each of these calls would wait for it."""
    model, calls, counts = tiny.model("llama"), [], []
    # A site is tried at its first use.
    interp.sweep(model, IOI[2:3], ["mlp_out", "neuron"], at="last")
    for name in ("item", "tolist", "cpu", "numpy", "__bool__", "__float__", "__int__", "__index__"):
        original = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda *a, call=original, **k: calls.append(call) or call(*a, **k))
    for site in ("mlp_out", "neuron"):
        calls.clear()
        counts.append((len(interp.sweep(model, IOI[:2], site, at="last").table), len(calls)))
    (few_cells, few), (many_cells, many) = counts
    assert many_cells > 20 * few_cells
    assert 0 < many <= few


def test_embed_is_the_token_without_its_position_and_joins_a_batch_with_later_sites():
    model = tiny.model()
    run = model.run("Dan went home")
    assert_close(run["embed"], tiny.original()[0].get_input_embeddings().weight[run.ids])
    assert_close(interp.collect(model, ["Dan went home"], "embed", at="last")["embed", 0][0], run["embed.0"][-1])
    table = interp.sweep(model, PROMPTS[:1], ["embed", "resid_pre"], layers=0, replace_with="zero").table
    for row in table[table["position"].isin([0, 3])].itertuples():
        zeroed = {(row.site, 0): lambda x, row=row: x.index_fill(0, torch.tensor(row.position), 0)}
        assert_close(row.metric_patched, loops.difference("gpt2", PROMPTS[0], "clean", zeroed))
    with pytest.raises(interp.InputError, match="Layer 1 has no embed"):
        interp.patch(model, PROMPTS, "embed.1")
    with pytest.raises(interp.InputError, match='The noise is added after "embed"'):
        interp.trace(model, interp.datasets.facts()[:1], "embed")
