"""Every edit, source and `collect` against hooks on plain transformers, on both routes and with unequal lengths."""

from functools import cache

import numpy as np
import pytest
import torch

import interp
from tests import loops, tiny
from tests.items import PROMPTS
from tests.loops import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::interp.InterpWarning")
everywhere = pytest.mark.parametrize(
    ("family", "engine"),
    [
        *((family, "replay") for family in ("gpt2", "llama", "gemma2")),
        ("llama", "plain"),
        *(pytest.param(family, "plain", marks=pytest.mark.slow) for family in ("gpt2", "gemma2")),
    ],
)
RANDOM = torch.Generator().manual_seed(0)
V, BASIS, SMALL = (torch.randn(shape, generator=RANDOM) for shape in ([32], [3, 32], [8]))
SPANS = interp.read_pairs(
    [
        {**pair.record(), "subject.clean": subject, "subject.corrupt": subject}
        for pair, subject in zip(PROMPTS, ("Kevin and", "Dan went"), strict=True)
    ]
)


def model_of(family, engine):
    return tiny.model(family, "plain" if engine == "plain" else "auto")


def without(basis):
    return lambda x: x - x @ torch.linalg.pinv(basis) @ basis


def at(positions, change, unit=slice(None)):
    def hook(x):
        x = x.clone()
        x[list(positions), unit] = change(x[list(positions), unit])
        return x

    return hook


def ids_of(family, pair, side):
    return loops.encode(family, getattr(pair, side))


def subject(family, pair, side):
    text, part = getattr(pair, side), pair.spans["subject"][0]
    start = text.index(part)
    return range(len(loops.encode(family, text[: start - 1])), len(loops.encode(family, text[: start + len(part)])))


# name: (replace_with, the same as a hook, the side that is patched)
FIXED = {
    "add": (interp.Add(V, scale=2), lambda x: x + 2 * V, "corrupt"),
    "remove": (interp.Remove(V.numpy()), without(V[None]), "clean"),
    "remove several": (interp.Remove(BASIS), without(BASIS), "clean"),
    "set": (V.numpy(), lambda x: V.expand_as(x), "corrupt"),
}


@everywhere
@pytest.mark.parametrize("name", FIXED)
def test_fixed_edits_compose_across_layers(family, engine, name):
    edit, hook, side = FIXED[name]
    places = [("resid_pre", 0), ("attn_out", 1), ("resid_mid", 1), ("mlp_out", 2)]
    sites = [interp.Site(*place) for place in places]
    table = interp.patch(model_of(family, engine), PROMPTS, sites, at="prompt", replace_with=edit).table
    expected = [
        loops.difference(family, pair, side, dict.fromkeys(places, at(range(len(ids_of(family, pair, side))), hook)))
        for pair in PROMPTS
    ]
    assert_close(table["metric_patched"], expected)


@everywhere
def test_a_sweep_edits_each_head_by_itself_and_add_adds_in_either_direction(family, engine):
    edits = [(interp.Add(SMALL), lambda x: x + SMALL), (interp.Remove(SMALL), without(SMALL[None]))]
    for edit, hook in edits:
        options = {"at": "prompt:last", "layers": [0, 2], "replace_with": edit, "direction": "necessity"}
        table = interp.sweep(model_of(family, engine), PROMPTS, "head", **options).table
        expected = [
            loops.difference(
                family, pair, "clean", {("head", layer): at([len(ids_of(family, pair, "clean")) - 1], hook, unit)}
            )
            for pair in PROMPTS
            for layer in (0, 2)
            for unit in range(4)
        ]
        assert_close(table["metric_patched"], expected)


def mixing(base, source):
    """Each token's new value depends on all the others."""
    return base.flip(0) / 2 + source.mean(0) + source / 3


@everywhere
@pytest.mark.parametrize("site", ["resid_post", "head"])
def test_a_function_gets_each_cells_own_tokens_whole(family, engine, site):
    table = interp.sweep(model_of(family, engine), PROMPTS, site, at="prompt", layers=[0, 2], replace_with=mixing).table
    expected = []
    for row in table.itertuples():
        pair = PROMPTS.filter(id=row.id)[0]
        clean, corrupt = (ids_of(family, pair, side) for side in ("clean", "corrupt"))
        targets, sources = zip(*sorted(loops.partners(corrupt, clean).items()), strict=True)
        unit = int(row.unit) if site == "head" else slice(None)
        source = loops.activation(family, clean, site, row.layer)[list(sources), unit]
        hook = at(targets, lambda x, source=source: mixing(x, source), unit)
        expected.append(loops.difference(family, pair, "corrupt", {(site, row.layer): hook}))
    assert_close(table["metric_patched"], expected)


@everywhere
def test_a_function_sees_what_an_earlier_edit_has_made(family, engine):
    sites = ["resid_post.0", "mlp_out.1", "resid_post.2"]
    table = interp.patch(
        model_of(family, engine), PROMPTS, sites, at="prompt:last", replace_with=lambda base, _: base * 1.5
    ).table
    expected = []
    for pair in PROMPTS:
        hook = at([len(ids_of(family, pair, "corrupt")) - 1], lambda x: x * 1.5)
        changes = dict.fromkeys([("resid_post", 0), ("mlp_out", 1), ("resid_post", 2)], hook)
        expected.append(loops.difference(family, pair, "corrupt", changes))
    assert_close(table["metric_patched"], expected)


@cache
def twin(family):
    """Other weights with the same tokenizer."""
    return interp.load(tiny.folder(family, seed=1), device="cpu")


@everywhere
def test_a_source_is_another_model_layer_and_place(family, engine):
    source = interp.Source(model=twin(family), layer=2, at="subject:last")
    table = interp.sweep(model_of(family, engine), SPANS, "resid_post", at="prompt:last", source=source).table
    network, expected = tiny.random_network(family, seed=1), []
    for pair in SPANS:
        seen = []
        with (
            loops.blocks(network)[2].register_forward_hook(lambda *call, seen=seen: seen.append(call[2])),
            torch.no_grad(),
        ):
            network.set_attn_implementation("eager")
            network(torch.tensor([ids_of(family, pair, "clean")]))
        value = seen[0][0, subject(family, pair, "clean")[-1]]
        hook = at([len(ids_of(family, pair, "corrupt")) - 1], lambda x, value=value: value)
        expected += [loops.difference(family, pair, "corrupt", {("resid_post", layer): hook}) for layer in range(3)]
    assert_close(table["metric_patched"], expected)


@everywhere
def test_a_source_layer_also_patches_the_shared_start(family, engine):
    table = interp.patch(model_of(family, engine), PROMPTS, "mlp_out.1@prompt", source=interp.Source(layer=0)).table
    expected = []
    for pair in PROMPTS:
        clean, corrupt = (ids_of(family, pair, side) for side in ("clean", "corrupt"))
        hook = loops.putting(loops.activation(family, clean, "mlp_out", 0), loops.partners(corrupt, clean))
        expected.append(loops.difference(family, pair, "corrupt", {("mlp_out", 1): hook}))
    assert_close(table["metric_patched"], expected)


def masked(family, ids, queries, keys):
    """Logits with an attention mask of one's own, so before the softmax, in every layer."""
    network, _ = tiny.original(family)
    allowed = torch.ones(len(ids), len(ids)).tril().bool()
    for query in queries:
        allowed[query, list(keys)] = False
    mask = torch.zeros(1, 1, len(ids), len(ids)).masked_fill(~allowed, -torch.inf)
    return network(torch.tensor([ids]), attention_mask=mask).logits[0]


@pytest.mark.parametrize("engine", ["replay", "plain"])
@pytest.mark.parametrize("family", ["gpt2", "llama", "neox"])
def test_zero_on_keys_is_a_mask_before_the_softmax(family, engine):
    sites = [interp.Site("pattern", layer, at="prompt:last", keys="subject") for layer in range(3)]
    options = {"replace_with": "zero", "metric": lambda logits, pair: logits[0, 7]}
    table = interp.patch(model_of(family, engine), SPANS, sites, **options).table
    expected = [
        masked(family, ids := ids_of(family, pair, "clean"), [len(ids) - 1], subject(family, pair, "clean"))[-1, 7]
        for pair in SPANS
    ]
    assert_close(table["metric_patched"], expected)

    written = interp.generate(model_of(family, engine), SPANS, sites, replace_with="zero", steps="every", max_tokens=5)
    for pair, text in zip(SPANS, written.table["steered"], strict=True):
        ids = ids_of(family, pair, "clean")
        start = len(ids)
        for _ in range(5):
            ids.append(
                int(masked(family, ids, range(start - 1, len(ids)), subject(family, pair, "clean"))[-1].argmax())
            )
        assert text == tiny.original(family)[1].decode(ids[start:], skip_special_tokens=True)


@everywhere
def test_keys_narrow_a_patch_of_one_heads_pattern(family, engine):
    table = interp.patch(model_of(family, engine), SPANS, "pattern.1.2[subject]@prompt:last").table
    expected = []
    for pair in SPANS:
        clean, corrupt = (ids_of(family, pair, side) for side in ("clean", "corrupt"))
        keys = dict(zip(subject(family, pair, "corrupt"), subject(family, pair, "clean"), strict=True))
        hook = loops.putting(loops.activation(family, clean, "pattern", 1), {len(corrupt) - 1: len(clean) - 1}, 2, keys)
        expected.append(loops.difference(family, pair, "corrupt", {("pattern", 1): hook}))
    assert_close(table["metric_patched"], expected)


def test_a_knockout_leaves_an_attention_sink_its_share():
    site = interp.Site("pattern", 1, at="prompt:last", keys="subject")
    table = interp.patch(tiny.model("gpt_oss"), SPANS, site, replace_with="zero").table
    expected = []
    for pair in SPANS:

        def hook(x, pair=pair):
            keys, last = list(subject("gpt_oss", pair, "clean")), len(ids_of("gpt_oss", pair, "clean")) - 1
            x = x.double()
            x[last] /= 1 - x[last][:, keys].sum(-1, keepdim=True)
            x[last, :, keys] = 0
            return x.float()

        expected.append(loops.difference("gpt_oss", pair, "clean", {("pattern", 1): hook}))
    assert_close(table["metric_patched"], expected)


def edited(family, engine):
    """A model that is edited four times, and the same as hooks."""
    model = model_of(family, engine).edited("resid_post", interp.Remove(V), layers=[0, 1])
    model = model.edited(["resid_pre.1", "resid_mid.1", "attn_out.2"], interp.Add(V, 0.3))
    model = model.edited("head.1.2", "zero").edited("mlp_out", lambda base, source: base.tanh())
    hooks = {("resid_post", layer): without(V[None]) for layer in (0, 1)}
    hooks |= dict.fromkeys([("resid_pre", 1), ("resid_mid", 1), ("attn_out", 2)], lambda x: x + 0.3 * V)
    hooks |= {("head", 1): lambda x: x * torch.tensor([1, 1, 0, 1])[:, None]}
    return model, hooks | {("mlp_out", layer): torch.tanh for layer in range(3)}


@everywhere
@pytest.mark.sampled(every=3)
def test_an_edited_model_is_swept_scored_and_read_with_its_edits(family, engine):
    before = interp.score(model_of(family, engine), PROMPTS).table
    model, hooks = edited(family, engine)
    kinds = ["resid_pre", "head", "attn_out", "resid_mid", "mlp_out", "resid_post"]
    result = interp.sweep(model, PROMPTS, kinds, at="prompt", layers=[1, 2])
    assert result.meta["engine"] == engine
    table, expected = result.table[result.table["unit"].fillna(1) == 1], []
    for row in table.itertuples():
        pair, place = PROMPTS.filter(id=row.id)[0], (row.site, row.layer)
        clean, corrupt = (ids_of(family, pair, side) for side in ("clean", "corrupt"))
        standing, seen = hooks.get(place, lambda x: x), []
        loops.logits(
            family,
            clean,
            hooks | {place: lambda x, standing=standing, seen=seen: seen.append(standing(x)) or standing(x)},
        )
        put = loops.putting(seen[0], loops.partners(corrupt, clean), 1 if row.site == "head" else None)
        expected.append(
            loops.difference(family, pair, "corrupt", hooks | {place: lambda x, a=standing, b=put: b(a(x))})
        )
    assert_close(table["metric_patched"], expected)
    ids = ids_of(family, PROMPTS[0], "clean")
    assert_close(model.run(ids).logits, loops.logits(family, ids, hooks))
    assert_close(
        interp.collect(model, [ids], "resid_post.1", at="all")["resid_post", 1] @ V.numpy(), np.zeros(len(ids))
    )
    assert_close(interp.score(model_of(family, engine), PROMPTS).table["logp_clean"], before["logp_clean"])


@everywhere
@pytest.mark.slow
def test_an_edited_model_writes_as_one_with_hooks_does(family, engine):
    model, hooks = edited(family, engine)
    table = interp.generate(model, [pair.clean for pair in PROMPTS], max_tokens=4).table
    assert "unsteered" not in table
    for pair, text in zip(PROMPTS, table["steered"], strict=True):
        ids = ids_of(family, pair, "clean")
        for _ in range(4):
            ids.append(int(loops.logits(family, ids, hooks)[-1].argmax()))
        assert pair.clean + text == tiny.original(family)[1].decode(ids, skip_special_tokens=True)


@everywhere
def test_gradients_estimate_small_edits_also_on_an_edited_model(family, engine):
    model = model_of(family, engine).edited("resid_post.1", interp.Remove(V))
    for edit in (interp.Add(SMALL, 0.01), lambda base, source: base + (source.mean(0) - base) / 100):
        exact, estimated = (
            interp.sweep(model, PROMPTS, "head", at="prompt", replace_with=edit, method=method).table["effect"]
            for method in ("exact", "attribution")
        )
        assert np.linalg.norm(estimated - exact) < 0.05 * np.linalg.norm(exact)
    # Integrated along the way, a layer's heads add up to what hiding the keys from them all does.
    options = {"at": "last", "replace_with": "zero"}
    parts = interp.sweep(model, SPANS, "pattern", layers=1, keys="subject", method="integrated", steps=40, **options)
    whole = interp.patch(model, SPANS, "pattern.1[subject]", **options).table["effect"]
    np.testing.assert_allclose(parts.table.groupby("id", sort=False)["effect"].sum(), whole, atol=1e-4)


@everywhere
def test_collect_reads_every_site(family, engine):
    kinds = ["resid_pre", "q", "k", "v", "head", "attn_out", "resid_mid", "neuron", "mlp_out", "resid_post"]
    model = model_of(family, engine)
    found = interp.collect(model, SPANS, kinds, at="subject", layers=[0, 2], side="corrupt")
    pooled = interp.collect(model, SPANS, kinds, at="subject", layers=0, side="corrupt", pool="mean")
    assert found.table["position"].tolist() == [n for pair in SPANS for n in subject(family, pair, "corrupt")]
    assert [token.strip() for token in pooled.table["token"]] == ["Kevin and", "Dan went"]
    for site in kinds:
        for layer in (2, 0):
            rows = [
                loops.activation(family, ids_of(family, pair, "corrupt"), site, layer)[
                    list(subject(family, pair, "corrupt"))
                ]
                for pair in SPANS
            ]
            assert_close(found[site, layer], torch.cat(rows))
        assert_close(pooled[site, 0], torch.stack([of_item.mean(0) for of_item in rows]))


def test_paths_in_a_model_without_a_head_are_those_of_one_whose_weights_lack_it():
    cut = tiny.fresh("llama")
    with torch.no_grad():
        loops.parts(cut.bridge.original_model, 1)["head"].weight[:, 16:24] = 0
    found, expected = (
        interp.path_patch(model, PROMPTS, "v.2.0").table["effect"]
        for model in (tiny.model("llama").edited("head.1.2", "zero"), cut)
    )
    assert_close(found, expected)
    with pytest.raises(interp.InputError, match="Only these sites may be edited"):
        interp.path_patch(tiny.model("llama").edited("resid_post.0", interp.Remove(V)), PROMPTS)
