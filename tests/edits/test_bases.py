"""Edits of subspaces and of real SAELens features, against hooks on plain transformers."""

from functools import cache

import numpy as np
import pytest
import torch

import interp
from tests import loops, tiny
from tests.items import IOI, PROMPTS, WORDS
from tests.loops import assert_close

sae_lens = pytest.importorskip("sae_lens")
pytestmark = pytest.mark.filterwarnings("ignore::interp.InterpWarning")
ROWS = torch.randn(3, 32, generator=torch.Generator().manual_seed(0))
SHAPE = {"d_in": 32, "d_sae": 48}
KINDS = {
    "standard": lambda: sae_lens.StandardSAE(sae_lens.StandardSAEConfig(**SHAPE)),
    "scaled": lambda: sae_lens.StandardSAE(sae_lens.StandardSAEConfig(**SHAPE, normalize_activations="layer_norm")),
    "top-k": lambda: sae_lens.TopKSAE(sae_lens.TopKSAEConfig(**SHAPE, k=5)),
    "jump": lambda: sae_lens.JumpReLUSAE(sae_lens.JumpReLUSAEConfig(**SHAPE)),
    "transcoder": lambda: sae_lens.Transcoder(sae_lens.TranscoderConfig(**SHAPE, d_out=32, apply_b_dec_to_input=False)),
}


@cache
def coder(kind):
    torch.manual_seed(0)
    made = KINDS[kind]()
    for weight in made.requires_grad_(False).parameters():
        offset = torch.rand_like(weight) / 10
        weight.copy_(weight / 3 + offset if weight.ndim == 1 else weight / 3)
    return made.requires_grad_(True)


def sides(family, pair):
    return [loops.encode(family, text) for text in (pair.clean, pair.corrupt)]


@torch.no_grad()
def by_hooks(family, pair, kind, units, at="prompt", layers=(1,)):
    """The corrupt run's metric with these features from the clean run. "error" stands for what is left out."""
    sae, (clean, corrupt) = coder(kind), sides(family, pair)
    site, partners, seen = "mlp_out" if kind == "transcoder" else "resid_post", loops.partners(corrupt, clean), {}
    partners = {len(corrupt) - 1: len(clean) - 1} if at == "prompt:last" else partners
    targets, sources = list(partners), list(partners.values())
    mlps = [loops.blocks(tiny.original(family)[0])[layer].mlp for layer in layers]
    handles = [mlp.register_forward_pre_hook(lambda _, x: seen.update(input=x[0][0].clone())) for mlp in mlps]

    def read(x):
        return seen["input"] if kind == "transcoder" else x

    def hook(x, given):
        inputs, old = read(x)[targets], sae.encode(read(x)[targets])
        rebuilt, new = sae.decode(old), old.clone()
        if units == "error":
            return x.index_put((torch.tensor(targets),), rebuilt + given["error"])
        new[:, units] = given["features"][:, units]
        sae.encode(inputs)
        return x.index_put((torch.tensor(targets),), x[targets] + sae.decode(new) - rebuilt)

    def noting(given):
        def note(x):
            given["features"] = sae.encode(read(x)[sources])
            given["error"] = x[sources] - sae.decode(given["features"])
            return x

        return note

    givens = {layer: {} for layer in layers}
    loops.logits(family, clean, {(site, layer): noting(given) for layer, given in givens.items()})
    hooks = {(site, layer): lambda x, given=given: hook(x, given) for layer, given in givens.items()}
    found = loops.difference(family, pair, "corrupt", hooks)
    for handle in handles:
        handle.remove()
    return found


@pytest.mark.parametrize("engine", ["auto", "plain"])
@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2"])
@pytest.mark.sampled(every=3)
def test_a_subspace_is_interchanged_and_one_of_full_rank_is_the_whole_site(family, engine):
    model = tiny.model(family, engine)
    table = interp.patch(model, PROMPTS, interp.Site("resid_post", 1, basis=ROWS.numpy()), at="prompt").table
    expected = []
    for pair in PROMPTS:
        clean, corrupt = sides(family, pair)
        put = loops.putting(loops.activation(family, clean, "resid_post", 1), loops.partners(corrupt, clean))
        hooks = {("resid_post", 1): lambda x, put=put: x + (put(x) - x) @ torch.linalg.pinv(ROWS) @ ROWS}
        expected.append(loops.difference(family, pair, "corrupt", hooks))
    assert_close(table["metric_patched"], expected)
    full = torch.linalg.qr(torch.randn(32, 32, generator=torch.Generator().manual_seed(1)))[0]
    for options in ({}, {"replace_with": "zero"}, {"replace_with": "mean"}, {"replace_with": "resample"}):
        # Of heads that are all zeroed, a basis leaves only rounding, which a norm after attention blows up.
        sites = ["mlp_out.1"] if options.get("replace_with") == "zero" else ["head.0", "mlp_out.1"]
        assert_close(
            *(interp.patch(model, PROMPTS, sites, basis=basis, **options).table["effect"] for basis in (full, None))
        )
    assert_close(
        *(
            interp.sweep(model, PROMPTS, "neuron", at="last", layers=1, basis=basis).table["effect"]
            for basis in (np.eye(48), None)
        )
    )


@pytest.mark.parametrize("engine", ["auto", "plain"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sampled(every=3)
def test_features_are_patched_together_and_across_layers(kind, engine):
    name, units = "mlp_out" if kind == "transcoder" else "resid_post", list(range(0, 48, 2))
    sites = [interp.Site(name, layer, unit, basis=coder(kind)) for layer in (0, 1) for unit in units]
    result = interp.patch(tiny.model("llama", engine), PROMPTS, sites, at="prompt")
    assert result.table["effect"].abs().min() > 1e-3
    assert_close(
        result.table["metric_patched"], [by_hooks("llama", pair, kind, units, layers=(0, 1)) for pair in PROMPTS]
    )
    errors = result.table["metric_corrupt"] + result.table["error_effect"]
    assert_close(errors, [by_hooks("llama", pair, kind, "error", layers=(0, 1)) for pair in PROMPTS])


@pytest.mark.parametrize("at", ["prompt:last", "prompt"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sampled(every=3)
def test_a_sweep_visits_the_active_features_and_counts_the_others_as_no_effect(kind, at):
    model, name = tiny.model("gpt2"), "mlp_out" if kind == "transcoder" else "resid_post"
    options = {"at": at, "basis": {1: coder(kind)}}
    result = interp.sweep(model, PROMPTS, name, **options)
    for pair in PROMPTS:
        rows = result.table[result.table["id"] == pair.id]
        assert_close(
            rows["metric_patched"][::5], [by_hooks("gpt2", pair, kind, [unit], at) for unit in rows["unit"][::5]]
        )
        assert_close(
            by_hooks("gpt2", pair, kind, sorted(set(range(48)) - set(rows["unit"])), at), rows["metric_corrupt"].iloc[0]
        )
        if at == "prompt:last":
            found = [interp.collect(model, pair, name, side=side, **options)[name, 1] for side in ("clean", "corrupt")]
            assert set(rows["unit"]) == set(np.flatnonzero(np.any(found, axis=(0, 1))))
    summary = result.summary().set_index("unit")
    assert set(summary["n"]) == {2}
    assert_close(summary["effect"].sort_index(), result.table.groupby("unit")["effect"].sum() / 2)
    estimated = interp.sweep(model, PROMPTS, name, method="attribution", verify=4, **options)
    assert np.corrcoef(estimated.table["effect"], result.table["effect"])[0, 1] > 0.9
    checked = estimated.verification()
    assert len(checked) == 4
    assert_close(checked["exact_effect"], summary["effect"][checked["unit"]])


def test_each_tokens_features_are_swept_and_verified():
    options = {"layers": 1, "basis": coder("top-k")}
    exact = interp.sweep(tiny.model(), PROMPTS, "resid_post", **options)
    last = interp.sweep(tiny.model(), PROMPTS, "resid_post", at="last", **options).summary().set_index("unit")["effect"]
    assert_close(exact.summary().query("anchor == 'last'").set_index("unit")["effect"][last.index], last)
    checked = interp.sweep(tiny.model(), PROMPTS, "resid_post", method="integrated", verify=3, **options).verification()
    assert_close(checked["exact_effect"], checked[["anchor", "unit"]].merge(exact.summary())["effect"])
    assert exact.figure().data


def test_a_result_says_what_its_autoencoder_explains_and_what_its_features_are(tmp_path):
    sae, model = coder("standard"), tiny.model()
    with pytest.warns(interp.InterpWarning, match="explains only"):
        result = interp.sweep(model, PROMPTS, "resid_post", at="last", basis={1: sae}, out=tmp_path)
    texts = [text for pair in PROMPTS for text in (pair.clean, pair.corrupt)]
    x = torch.cat([loops.activation("gpt2", loops.encode("gpt2", text), "resid_post", 1)[1:] for text in texts])
    explained = 1 - (x - sae(x)).square().sum() / (x - x.mean(0)).square().sum()
    assert result.meta["variance_explained"] == {"resid_post.1": pytest.approx(explained.item(), abs=1e-3)}
    assert f"explains {explained:.0%} of the variance" in interp.open_result(tmp_path).finding()
    top = result.features.iloc[0]
    tokens = [token for text in texts for token in model.run(text).tokens[1:]]
    assert top["unit"] == result._leading_row["unit"]
    assert top["strongest"][0].endswith(f"«{tokens[sae.encode(x)[:, top['unit']].argmax()]}»")
    network, tokenizer = tiny.original("gpt2")
    direction = (sae.W_dec[top["unit"]] - sae.W_dec[top["unit"]].mean()) * network.transformer.ln_f.weight
    assert top["promotes"][0] == tokenizer.decode((network.lm_head.weight @ direction).argmax())
    with pytest.raises(interp.InputError, match="the basis changed"):
        interp.sweep(model, PROMPTS, "resid_post", at="last", basis={1: coder("jump")}, out=tmp_path)


def test_an_autoencoder_is_loaded_and_used_as_its_config_says(tmp_path):
    metadata = sae_lens.saes.sae.SAEMetadata(hook_name="blocks.1.hook_resid_pre", prepend_bos=False)
    sae = sae_lens.StandardSAE(sae_lens.StandardSAEConfig(**SHAPE, metadata=metadata))
    sae.cfg.metadata.model_from_pretrained_kwargs = {"center_writing_weights": True}
    sae.save_model(tmp_path)
    with pytest.warns(UserWarning) as caught:
        found = interp.collect(tiny.model(), ["Dan went"], "resid_post", basis=str(tmp_path))
    assert {"trained on blocks.1.hook_resid_pre", "trained without a BOS"} == {
        text
        for text in ("trained on blocks.1.hook_resid_pre", "trained without a BOS")
        for warning in caught
        if text in str(warning.message)
    }
    x = tiny.model().run("Dan went")["resid_post", 1][-1:]
    assert_close(found["resid_post", 1], sae.encode(x - x.mean()).detach())


def test_features_are_localised_transferred_steered_and_ablated_for_good():
    model, sae = tiny.model(), coder("top-k")
    found = interp.localize(model, IOI[:8], "resid_post", k=2, controls=1, basis={1: sae})
    row = found.table.iloc[0]
    expected = interp.patch(model, IOI[:1], row["sites"], at="last", direction="necessity", basis=sae).table
    assert_close(row[["effect", "error_effect"]], expected[["effect", "error_effect"]].iloc[0])
    assert_close(
        interp.transfer(model, {"a": found}, {"b": IOI[:8]}, basis={1: sae}).table["effect"], found.table["effect"]
    )
    with pytest.raises(interp.InputError, match="not the basis"):
        interp.transfer(model, {"a": found}, {"b": IOI[:8]}, basis={1: coder("jump")})

    site = interp.Site("resid_post", 1, 7, basis=sae)
    steered = interp.steer(model, IOI[:2], site, replace_with=interp.Add(3.0), steps="every").table
    plain = interp.steer(model, IOI[:2], "resid_post.1", replace_with=interp.Add(sae.W_dec[7], 3), steps="every").table
    assert_close(steered["effect"], plain["effect"])
    whole = interp.Site("resid_post", 1, basis=sae)
    shift = interp.steer(model, IOI[:2], whole).shift[whole]
    means = [interp.collect(model, IOI[:2], whole, side=side)[whole].mean(0) for side in ("clean", "corrupt")]
    assert_close(shift, means[0] - means[1])
    ids = loops.encode("gpt2", "Dan went to")
    hooks = {("resid_post", 1): lambda x: x - (sae.encode(x) @ sae.W_dec).detach()}
    assert_close(model.edited(whole, "zero").run(ids).logits, loops.logits("gpt2", ids, hooks))


@pytest.mark.parametrize("part", ["mean", "first", "last"])
def test_similarity_reads_a_words_features_at_any_of_its_tokens(part):
    model, sae, pair = tiny.model(), coder("top-k"), WORDS[0]
    row = interp.similarity(model, WORDS[:4], reading="plain", basis={1: sae}, multi_token=part).table.iloc[0]
    vectors = []
    for text, span in ((pair.first, pair.first_span), (pair.second, pair.second_span)):
        items = [{"clean": text, "word.clean": text[slice(*span)]}]
        at = "word" if part == "mean" else f"word:{part}"
        vectors.append(interp.collect(model, items, at=at, pool="mean", basis={1: sae})["resid_post", 1][0])
    assert row["cosine"] == pytest.approx(vectors[0] @ vectors[1] / np.linalg.norm(vectors, axis=1).prod(), abs=1e-4)
    assert row["overlap"] == pytest.approx(np.min(vectors, 0).sum() / np.max(vectors, 0).sum(), abs=1e-4)


@pytest.mark.parametrize(
    ("site", "basis", "message"),
    [
        ("resid_post.1", ROWS[:, :8], r"resid_post.1 takes a basis of shape \[rank, 32\]"),
        ("resid_post.1.3", ROWS, "the basis has units 0 to 2"),
        ("neuron.1", "standard", "neuron.1 has the width 48"),
        ("resid_post.1", "transcoder", "Use mlp_out"),
        ("resid_post.1", {2: ROWS}, "no basis for layer 1"),
    ],
)
def test_a_basis_that_does_not_fit_is_refused(site, basis, message):
    with pytest.raises(interp.InputError, match=message):
        interp.patch(tiny.model(), PROMPTS, site, basis=coder(basis) if isinstance(basis, str) else basis)
