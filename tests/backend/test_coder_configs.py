"""An autoencoder gets the input that its config names, as plain transformers computes it, or it is refused."""

import json

import numpy as np
import pytest
import torch

import interp
from tests import loops, tiny
from tests.items import PROMPTS

sae_lens = pytest.importorskip("sae_lens")
sparsify = pytest.importorskip("sparsify")
# The autoencoders are random, so they explain little. Any other warning would be false.
pytestmark = pytest.mark.filterwarnings("error::interp.InterpWarning", "ignore:At .* the autoencoder explains only")
TEXT = "When Dan went to the store and"
SHAPE = {"d_in": 32, "d_sae": 48}


def autoencoder(hook, d_in=32, processing=None, **said):
    torch.manual_seed(0)
    metadata = sae_lens.saes.sae.SAEMetadata(hook_name=hook, model_from_pretrained_kwargs=processing, **said)
    return sae_lens.StandardSAE(sae_lens.StandardSAEConfig(d_in=d_in, d_sae=48, metadata=metadata))


def transcoder(hook, writes="blocks.1.hook_mlp_out", processing=None):
    torch.manual_seed(0)
    metadata = sae_lens.saes.sae.SAEMetadata(
        hook_name=hook, hook_name_out=writes, model_from_pretrained_kwargs=processing
    )
    config = sae_lens.TranscoderConfig(**SHAPE, d_out=32, apply_b_dec_to_input=False, metadata=metadata)
    return sae_lens.Transcoder(config)


def close(found, expected):
    np.testing.assert_allclose(np.asarray(found), torch.as_tensor(expected).detach(), atol=2e-4, rtol=1e-4)


def features(family, site, coder):
    return interp.collect(tiny.model(family), [TEXT], site, at="all", basis=coder)[site]


def activation(family, site):
    return loops.activation(family, loops.encode(family, TEXT), site, 1)


def block_of(family):
    return loops.blocks(tiny.original(family)[0])[1]


def around_the_mlps_norm(family, ids, changes=None):
    """Give the norm's input, that input after its scaling but before its gain, and its output."""
    norm = loops._first(block_of(family), "pre_feedforward_layernorm", "ln_2", "post_attention_layernorm")
    seen = []
    with norm.register_forward_hook(lambda _, inputs, output: seen.extend([inputs[0][0], output[0]])):
        loops.logits(family, ids, changes)
    stream, output = seen
    if isinstance(norm, torch.nn.LayerNorm):
        scaled = torch.nn.functional.layer_norm(stream, (32,), eps=norm.eps)
    else:
        scaled = torch.nn.functional.rms_norm(stream, (32,), eps=1e-6)
    return {"stream": stream, "scaled": scaled, "output": output}


@pytest.mark.parametrize("family", ["gpt2", "neox", "llama", "gemma2"])
@pytest.mark.parametrize(
    ("hook", "processing", "read"),
    [
        ("ln2.hook_normalized", None, "scaled"),
        ("hook_resid_mid", None, "stream"),
        ("hook_mlp_in", None, "stream"),
        ("mlp.hook_in", None, "output"),
        ("ln2.hook_out", {"fold_ln": True}, "scaled"),
    ],
)
def test_a_transcoder_reads_the_hook_that_its_config_names(family, hook, processing, read):
    coder = transcoder(f"blocks.1.{hook}", processing=processing)
    if (family, hook) == ("neox", "hook_resid_mid"):
        with pytest.raises(interp.InputError, match="no resid_mid"):
            features(family, "mlp_out.1", coder)
    else:
        expected = coder.encode(around_the_mlps_norm(family, loops.encode(family, TEXT))[read])
        close(features(family, "mlp_out.1", coder), expected)


@pytest.mark.parametrize("engine", ["auto", "plain"])
@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
@pytest.mark.parametrize(("hook", "read"), [("ln2.hook_normalized", "scaled"), ("hook_resid_mid", "stream")])
@torch.no_grad()
def test_a_transcoder_is_patched_from_the_hook_that_its_config_names(family, engine, hook, read):
    coder, pair = transcoder(f"blocks.1.{hook}"), PROMPTS[0]
    clean, corrupt = (
        coder.encode(around_the_mlps_norm(family, loops.encode(family, text))[read][-1])
        for text in (pair.clean, pair.corrupt)
    )
    last = torch.tensor([len(loops.encode(family, pair.corrupt)) - 1])
    change = {("mlp_out", 1): lambda x: x.index_add(0, last, ((clean - corrupt) @ coder.W_dec)[None])}
    with torch.enable_grad():
        found = interp.patch(tiny.model(family, engine), pair, "mlp_out.1", at="last", basis=coder)
    close(found.table["metric_patched"], [loops.difference(family, pair, "corrupt", change)])


@pytest.mark.parametrize("fold_ln", [False, True])
def test_heads_lack_the_value_bias_where_the_config_folded_it(fold_ln):
    block = block_of("gpt2")
    bias = block.attn.c_attn.bias[64:]
    if fold_ln:
        bias = bias + block.ln_1.bias @ block.attn.c_attn.weight[:, 64:]
    coder = autoencoder("blocks.1.attn.hook_z", processing={"fold_value_biases": True, "fold_ln": fold_ln})
    close(features("gpt2", "head.1", coder), coder.encode(activation("gpt2", "head").flatten(1) - bias))


def test_heads_that_share_their_values_share_their_value_bias():
    bias = block_of("qwen2").self_attn.v_proj.bias.view(2, 8)[[0, 0, 1, 1]]
    coder = autoencoder("blocks.1.attn.hook_z", processing={"fold_value_biases": True})
    close(features("qwen2", "head.1", coder), coder.encode((activation("qwen2", "head") - bias).flatten(1)))


@pytest.mark.parametrize(("family", "is_centred"), [("gpt2", True), ("llama", False)])
def test_the_stream_is_centred_only_where_transformer_lens_centres_it(family, is_centred):
    coder = autoencoder("blocks.1.hook_resid_mid", processing={"center_writing_weights": True})
    stream = activation(family, "resid_mid")
    if is_centred:
        stream = stream - stream.mean(1, keepdim=True)
    close(features(family, "resid_mid.1", coder), coder.encode(stream))


@pytest.mark.parametrize(
    ("hook", "site"),
    [
        ("blocks.1.hook_out", "resid_post"),
        ("blocks.1.hook_in", "resid_pre"),
        ("blocks.1.hook_resid_mid", "resid_mid"),
        ("blocks.1.attn.hook_out", "attn_out"),
        ("blocks.1.mlp.hook_out", "mlp_out"),
        ("model.layers.1", "resid_post"),
        ("model.layers.1.mlp", "mlp_out"),
    ],
)
def test_collect_goes_to_the_site_that_the_config_names_without_a_warning(hook, site):
    coder = autoencoder(hook)
    found = interp.collect(tiny.model("llama"), [TEXT], at="all", basis=coder)
    close(found[site, 1], coder.encode(activation("llama", site)))


def test_a_model_without_a_bos_is_not_told_to_use_one():
    coder = autoencoder("blocks.1.hook_resid_post", prepend_bos=True)
    close(features("qwen2", "resid_post.1", coder), coder.encode(activation("qwen2", "resid_post")))


@pytest.mark.parametrize(
    ("make", "site", "message"),
    [
        (lambda: autoencoder("blocks.1.ln2.hook_normalized"), "resid_post.1", "Use resid_mid"),
        (lambda: autoencoder("blocks.1.hook_mlp_out"), "attn_out.1", "Use mlp_out"),
        (lambda: autoencoder("blocks.1.hook_unheard_of"), "resid_post.1", "none of this model's sites"),
        (lambda: autoencoder("ln_final.hook_normalized"), "resid_post.1", "not in a block"),
        (lambda: autoencoder("blocks.1.hook_resid_post", processing={"whiten": True}), "resid_post.1", '"whiten"'),
        (lambda: autoencoder("blocks.1.attn.hook_z", hook_head_index=2), "head.1", "one head"),
        (lambda: transcoder("blocks.1.hook_resid_mid", "blocks.2.hook_mlp_out"), "mlp_out.1", "writes blocks.2"),
        (lambda: transcoder("blocks.1.attn.hook_z"), "mlp_out.1", "reads an MLP's input"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(make, site, message):
    with pytest.raises(interp.InputError, match=message):
        features("gpt2", site, make())


def test_an_autoencoder_of_a_norms_output_is_read_from_the_stream_before_it():
    coder = autoencoder("blocks.1.ln2.hook_normalized")
    expected = coder.encode(around_the_mlps_norm("gpt2", loops.encode("gpt2", TEXT))["scaled"])
    close(features("gpt2", "resid_mid.1", coder), expected)


def test_a_batch_top_k_autoencoder_is_refused_and_its_inference_form_works(tmp_path):
    coder = sae_lens.BatchTopKTrainingSAE(sae_lens.BatchTopKTrainingSAEConfig(**SHAPE, k=8))
    with pytest.raises(interp.InputError, match=r"depend on the batch.*save_inference_model"):
        features("gpt2", "resid_post.1", coder)
    coder.save_inference_model(tmp_path)
    expected = sae_lens.SAE.load_from_disk(tmp_path).encode(activation("gpt2", "resid_post"))
    close(features("gpt2", "resid_post.1", tmp_path), expected)


def test_sparse_activations_give_what_dense_ones_give():
    tables = []
    for is_sparse in (True, False):
        torch.manual_seed(0)
        config = sae_lens.TopKTrainingSAEConfig(**SHAPE, k=5, use_sparse_activations=is_sparse)
        options = {"at": "last", "basis": {1: sae_lens.TopKTrainingSAE(config)}, "method": "attribution"}
        tables.append(interp.sweep(tiny.model(), PROMPTS, "resid_post", **options).table)
    assert tables[0]["effect"].abs().max() > 1e-3
    close(tables[0]["effect"], tables[1]["effect"].tolist())


def of_sparsify(**options):
    torch.manual_seed(0)
    coder = sparsify.SparseCoder(32, sparsify.SparseCoderConfig(num_latents=48, k=6, **options)).requires_grad_(False)
    for weight in coder.parameters():
        weight += torch.randn_like(weight) / 10
    return coder


@pytest.mark.parametrize("as_folder", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"activation": "groupmax"}, {"transcode": True}, {"transcode": True, "skip_connection": True}]
)
def test_a_coder_of_sparsify_gives_its_own_features_and_error(options, as_folder, tmp_path):
    coder, ids = of_sparsify(**options), loops.encode("llama", TEXT)
    coder.save_to_disk(tmp_path / "layers.1.mlp")
    output = activation("llama", "mlp_out")
    read = around_the_mlps_norm("llama", ids)["output"] if "transcode" in options else output
    top = coder.encode(read)
    expected = torch.zeros(len(ids), 48).scatter(1, top.top_indices, top.top_acts)
    rebuilt = expected @ coder.W_dec + coder.b_dec
    if coder.W_skip is not None:
        rebuilt += read @ coder.W_skip.T
    basis = tmp_path / "layers.1.mlp" if as_folder else coder
    found = interp.collect(tiny.model("llama"), [TEXT], "mlp_out.1", at="all", basis=basis)
    close(found["mlp_out.1"], expected)
    explained = 1 - (output - rebuilt)[1:].square().sum() / (output[1:] - output[1:].mean(0)).square().sum()
    assert found.meta["variance_explained"]["mlp_out.1"] == pytest.approx(explained.item(), abs=1e-3)


def test_a_feature_of_sparsify_that_is_not_active_can_be_added():
    coder = of_sparsify()
    site = interp.Site("resid_post", 1, 7, basis=coder)
    found = interp.patch(tiny.model(), PROMPTS, site, replace_with=interp.Add(3.0))
    plain = interp.patch(tiny.model(), PROMPTS, "resid_post.1", replace_with=interp.Add(coder.W_dec[7], 3))
    close(found.table["effect"], plain.table["effect"].tolist())


def test_a_folder_of_sparsify_that_cannot_be_followed_is_refused(tmp_path):
    folder = tmp_path / "layers.1"
    of_sparsify().save_to_disk(folder)
    with pytest.raises(interp.InputError, match="a folder for each autoencoder"):
        features("llama", "resid_post.1", tmp_path)
    config = json.loads((folder / "cfg.json").read_text())
    (folder / "cfg.json").write_text(json.dumps(config | {"signed": True}))
    with pytest.raises(interp.InputError, match="signed=True is not known"):
        features("llama", "resid_post.1", folder)


@pytest.mark.parametrize(("other", "message"), [(np.eye(32)[2:4], "two bases"), (None, "a basis and without one")])
def test_a_collected_site_cannot_have_two_meanings(other, message):
    sites = [interp.Site("resid_post", 1, basis=basis) for basis in (np.eye(32)[:2], other)]
    with pytest.raises(interp.InputError, match=f"resid_post.1 is given with {message}"):
        interp.collect(tiny.model(), PROMPTS, sites)


def test_two_bases_of_one_site_are_both_patched_and_both_recorded():
    first, second, joined = (interp.Site("resid_post", 1, basis=np.eye(32)[rows]) for rows in ([0], [1], [0, 1]))
    found = interp.patch(tiny.model(), PROMPTS, [first, second])
    close(found.table["effect"], interp.patch(tiny.model(), PROMPTS, joined).table["effect"].tolist())
    assert len(set(found.meta["bases"].values())) == 2


@pytest.mark.parametrize("engine", ["auto", "plain"])
@pytest.mark.parametrize("family", ["gpt2", "neox"])
def test_a_transcoder_reads_what_an_earlier_edit_of_its_layer_left(family, engine):
    coder, model, ids = (
        transcoder("blocks.1.ln2.hook_normalized"),
        tiny.model(family, engine),
        loops.encode(family, TEXT),
    )
    earlier = {("resid_pre", 1): lambda x: x.flip(1), ("attn_out", 1): torch.zeros_like}
    read = coder.encode(around_the_mlps_norm(family, ids, earlier)["scaled"]).detach()
    expected = loops.logits(family, ids, earlier | {("mlp_out", 1): lambda x: x - read @ coder.W_dec.detach()})
    edited = model.edited("resid_pre.1", lambda x, _: x.flip(-1))
    sites = ["attn_out.1", interp.Site("mlp_out", 1, basis=coder)]
    found = interp.patch(edited, [{"clean_ids": ids, "answer_ids": 5}], sites, replace_with="zero")
    close(found.table["metric_patched"], expected[-1:].log_softmax(-1)[:, 5])


def test_an_autoencoder_that_takes_heads_apart_gets_them_so():
    coder = autoencoder("blocks.1.attn.hook_z")
    coder.turn_on_forward_pass_hook_z_reshaping()
    close(features("gpt2", "head.1", coder), coder.encode(activation("gpt2", "head")))
