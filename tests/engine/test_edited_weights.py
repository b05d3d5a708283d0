"""However a weight is edited, it counts at the next call. Looking for that costs one pass over the weights."""

from contextlib import contextmanager
from copy import deepcopy
from unittest import mock

import pandas as pd
import pytest
import torch
import transformers as hf
from torch.nn.utils import prune

import interp
from interp.backend import linear, modules, weights
from interp.loading import Recipe
from tests import tiny
from tests.backend.test_loading import TEXT
from tests.backend.test_model_folders import assert_is
from tests.every_probe import PROBES
from tests.items import IOI, PROMPTS
from tests.tiny_encoders import original as masked_original

pytestmark = pytest.mark.filterwarnings("ignore::interp.InterpWarning")


def swap_rows(weight):
    weight.data[[1, 2]] = weight.data[[2, 1]]


def swap_corners(weight):
    """With values `a b` over `b a`, this keeps the sum of every row and of every column."""
    weight.data[:2, :2] = weight.data[:2, :2].flip(0)


def next_float(weight):
    weight.data[3, 5] = torch.nextafter(weight.data[3, 5], torch.tensor(9.0))


EDITS = {
    "zero": lambda weight: weight.data[3].zero_(),
    "negate": lambda weight: weight.data.neg_(),
    "numpy": lambda weight: weight.detach().numpy().__setitem__((3, 5), 4.0),
    "rows": swap_rows,
    "corners": swap_corners,
}


def with_corners(weight):
    weight.data[:2, :2] = torch.tensor([[1.0, -1.0], [-1.0, 1.0]])
    return weight


def handed_over(network, family="gpt2", **options):
    return interp.load(network, tokenizer=tiny.original(family)[1], **options)


@pytest.fixture(scope="module")
def held_model():
    return handed_over(tiny.random_network())


@contextmanager
def counting_bytes():
    """Gives a function that says how many bytes of weights have been read in this block."""
    with mock.patch.object(weights, "_bytes_of", wraps=weights._bytes_of) as reading:
        yield lambda: sum(call.args[0].nbytes for call in reading.call_args_list)


@pytest.mark.parametrize("engine", ["auto", "plain"])
def test_every_kind_of_edit_counts_at_the_next_call(engine):
    network = tiny.random_network()
    weight = with_corners(network.transformer.h[1].mlp.c_proj.weight)
    model = handed_over(network, engine=engine)
    for edit in EDITS.values():
        before = model.run(TEXT)
        edit(weight)
        assert_is(model, network)
        assert (model.run(TEXT).logits - before.logits).abs().max() > 1e-3


@pytest.mark.parametrize("digest", [lambda x: weights.digests_of([x]), lambda x: weights.weighted_sums(x).tolist()])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_digests_of_a_cpu_and_of_an_accelerator_miss_no_edit(digest, dtype, monkeypatch):
    monkeypatch.setattr(weights, "ROWS_AT_ONCE", 1)
    weight = with_corners(torch.randn(1 + 64 * 130).to(dtype)[1:].view(64, 130).T)
    for edit in [*EDITS.values(), *([next_float] if dtype == torch.float32 else [])]:
        before = digest(weight)
        assert digest(weight) == before
        edit(weight)
        assert digest(weight) != before


def test_threads_give_the_same_digests(monkeypatch):
    tensors = list(tiny.original()[0].parameters())
    with mock.patch("torch.get_num_threads", return_value=1):
        alone = weights.digests_of(tensors)
    monkeypatch.setattr(weights, "FEWEST_SHARED_BYTES", 0)
    with mock.patch("torch.get_num_threads", return_value=2):
        assert weights.digests_of(tensors) == alone


@pytest.mark.parametrize("family", ["gpt2", "neox", "llama"])
@pytest.mark.parametrize("by_name", [True, False])
@pytest.mark.sampled(every=5)
def test_an_edit_of_any_weight_counts_in_paths_circuits_and_edited_models(family, by_name):
    def results(model, ablated):
        return [
            interp.path_patch(model, PROMPTS, ["q.1.0", "k.1.1", "v.2.0"]).table,
            interp.circuit(model, IOI[:4], edges=10, controls=0, steps=1).edges(),
            interp.score(ablated, PROMPTS).table,
        ]

    network = tiny.random_network(family)
    model = tiny.fresh(family) if by_name else handed_over(network, family)
    ablated = model.edited("head.0.1", "zero")
    results(model, ablated)
    expected = tiny.random_network(family)
    if by_name:
        # The bridge's copies of q, k and v are left out: they have no place in the model's own modules.
        network = modules.copied(model.bridge.original_model, {})
    for name, weight in expected.named_parameters():
        weight.data[1] *= -2
        network.get_parameter(name).data[1] *= -2
    assert_is(model, expected)
    assert interp.score(model, PROMPTS).meta["engine"] == "replay"
    anew = handed_over(expected, family)
    for found, wanted in zip(results(model, ablated), results(anew, anew.edited("head.0.1", "zero")), strict=True):
        pd.testing.assert_frame_equal(found, wanted, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["gpt2", "neox"])
@pytest.mark.parametrize("by_name", [True, False])
def test_an_edit_of_a_heads_values_through_the_bridge_counts(family, by_name):
    model = tiny.fresh(family) if by_name else handed_over(tiny.random_network(family), family)
    model.run(TEXT)
    attention = model.bridge.blocks[1].attn
    attention.W_V.data[2] = 0
    attention.b_V.data[2] = 0
    expected = tiny.random_network(family)
    if family == "gpt2":
        expected.transformer.h[1].attn.c_proj.weight.data[16:24] = 0
    else:
        expected.gpt_neox.layers[1].attention.dense.weight.data[:, 16:24] = 0
    assert_is(model, expected)


def test_edits_to_a_joint_projection_and_to_its_copy_that_differ_are_refused():
    model = tiny.fresh("neox")
    attention = model.bridge.blocks[1].attn
    attention.W_V.data[2] = 0
    model._runner.network.layers[1].joints[0].module.weight.data[0] = 0
    with pytest.raises(interp.InputError, match="make all its edits in one of them"):
        model.run(TEXT)


def test_an_edit_counts_between_the_calls_of_ones_own_probe(monkeypatch):
    monkeypatch.setattr(linear, "USES_BEFORE_PACKING", 0)
    expected = tiny.random_network()

    def distances(model, chunk):
        for pair in chunk:
            for weight in (model.bridge.blocks[1].mlp.W_out, expected.transformer.h[1].mlp.c_proj.weight):
                weight.data[3] += 1
            assert_is(model, expected)
            yield {"id": pair.id, "checked": 1}

    assert len(interp.run_probe(distances, tiny.fresh(), IOI[:3], values="checked").table) == 3


def test_pruning_counts_and_so_does_an_edit_after_it_is_made_permanent():
    model = handed_over(network := tiny.random_network())
    projection = network.transformer.h[1].attn.c_attn
    assert_is(model, network)
    prune.l1_unstructured(projection, "weight", amount=0.5)
    assert_is(model, network)
    loaded_while_pruned = handed_over(network)
    prune.remove(projection, "weight")
    projection.weight.data[3] = 1
    assert_is(model, network)
    assert_is(loaded_while_pruned, network)


def test_a_change_of_precision_counts():
    model = handed_over(network := tiny.random_network())
    assert_is(model, network)
    network.to(torch.bfloat16)
    assert torch.equal(model.run(TEXT).logits, handed_over(network).run(TEXT).logits)
    assert_is(model, network.float())


def test_an_edit_of_a_masked_model_counts():
    network, tokenizer = deepcopy(masked_original("bert"))
    model, sentences = interp.load(network, tokenizer=tokenizer), [{"clean": "a ring", "corrupt": "a quiz"}]
    before = interp.score(model, sentences)
    network.bert.encoder.layer[1].output.dense.weight.data[3] = 1
    found, expected = (interp.score(each, sentences) for each in (model, interp.load(network, tokenizer=tokenizer)))
    pd.testing.assert_frame_equal(found.table, expected.table)
    assert found.meta["weights"] == expected.meta["weights"] != before.meta["weights"]


def test_an_edit_of_a_source_model_counts():
    def patched(source):
        return interp.patch(tiny.model(), PROMPTS, "resid_post.1", source=interp.Source(source)).table["effect"]

    source = handed_over(network := tiny.random_network(seed=1))
    before = patched(source)
    network.transformer.h[0].mlp.c_proj.weight.data[3] = 1
    assert patched(source).tolist() == pytest.approx(patched(handed_over(network)).tolist(), abs=1e-5)
    assert (patched(source) - before).abs().max() > 1e-3


def test_a_run_never_joins_its_activations_to_a_later_unembedding():
    model = tiny.fresh("llama")
    run = model.run(TEXT)
    before = run.logits
    model.bridge.blocks[0].mlp.out.original_component.weight.data[3] = 0
    model.run(TEXT)
    torch.testing.assert_close(run.logits, before)
    model.bridge.unembed.original_component.weight.data[3] = 0
    with pytest.raises(interp.InputError, match="changed since this run"):
        _ = run.logits


@pytest.mark.parametrize("edit", [next_float, swap_corners])
@pytest.mark.parametrize("edited", ["model", "source"])
@pytest.mark.sampled(every=3)
def test_a_folder_is_refused_after_the_smallest_edit_and_returned_once_that_is_undone(edited, edit, tmp_path):
    networks = {"model": tiny.random_network(), "source": tiny.random_network(seed=1)}
    weight = with_corners(networks[edited].transformer.h[0].mlp.c_proj.weight)
    model, source = map(handed_over, networks.values())

    def patched():
        return interp.patch(model, PROMPTS, "resid_post.1", source=interp.Source(source), out=tmp_path).table

    first, before = patched(), weight.data.clone()
    edit(weight)
    with pytest.raises(interp.InputError, match="different job"):
        patched()
    weight.data[:] = before
    pd.testing.assert_frame_equal(patched(), first)


def test_the_checksum_tells_a_matrix_from_its_transpose():
    matrix = torch.randn(4, 4)
    assert weights.Weights().checksum([matrix]) != weights.Weights().checksum([matrix.T])


def test_a_folder_is_refused_when_a_hook_of_the_source_changes_one_item(tmp_path):
    source = handed_over(network := tiny.random_network(seed=1))
    items = [
        {"clean": text, "answer": "a"} for text in ("Dan", "Dan went to the shop", "Kevin", "a", "a ring", "Laura")
    ]
    longest, scale = len(source.run(items[1]["clean"]).ids), [1.0]
    network.transformer.h[0].mlp.register_forward_hook(
        lambda module, inputs, out: out * scale[0] if out.shape[1] >= longest else out
    )

    def patched():
        return interp.patch(tiny.model(), items, "resid_post.1", source=interp.Source(source), out=tmp_path).table

    pd.testing.assert_frame_equal(patched(), patched())
    scale[0] = 0.0
    with pytest.raises(interp.InputError, match="different job"):
        patched()


@pytest.mark.parametrize("change", ["weight", "setting", "module"])
def test_workers_never_run_a_model_without_its_changes(change):
    model = tiny.fresh()
    mlp = model.bridge.blocks[1].mlp.original_component
    assert_is(model, tiny.original()[0])
    assert_is(interp.Model(Recipe.for_runner(model._runner).load()), tiny.original()[0])
    if change == "weight":
        next_float(model.bridge.blocks[1].mlp.out.original_component.weight)
    elif change == "setting":
        model.bridge.ln_final.original_component.eps = 0.1
    else:
        mlp.act = torch.nn.ReLU()
    model.run(TEXT)
    with pytest.raises(interp.InputError, match="Use one process"):
        Recipe.for_runner(model._runner).load()


@pytest.mark.parametrize("probe", [name for name in PROBES if name not in ("agreement", "combine", "compare")])
def test_a_call_reads_the_weights_of_a_model_that_was_handed_over_once(probe, held_model):
    # One's own probe makes a call for each item, and the transfer builds on another probe.
    calls = {"run_probe": 1 + len(PROMPTS), "transfer": 2}.get(probe, 1)
    with mock.patch.object(weights.Weights, "read", autospec=True, side_effect=weights.Weights.read) as reading:
        PROBES[probe](held_model)
    assert reading.call_count == calls


def test_that_reading_is_one_pass_and_a_model_that_nobody_holds_is_not_read(tmp_path):
    model = tiny.fresh()
    with counting_bytes() as bytes_read:
        interp.sweep(model.edited("head.0.1", "zero"), PROMPTS)
        assert model.run(TEXT).logits.isfinite().all()
        assert bytes_read() == 0
    assert model.bridge is not None
    # The bridge gives the unembedding a bias of zeros.
    size = sum(weight.nbytes for weight in tiny.original()[0].parameters()) + 4 * model.bridge.cfg.d_vocab
    with counting_bytes() as bytes_read:
        ablated = model.edited("head.0.1", "zero")
        assert bytes_read() == size
        interp.patch(model, PROMPTS, "resid_post.1", source=interp.Source(ablated), out=tmp_path)
        assert bytes_read() == 2 * size


@pytest.mark.slow
def test_zeroing_an_mlp_of_distilgpt2_gives_what_transformers_does():
    network = hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    model = interp.load(network)
    pair = [{"clean": "The capital of France is", "corrupt": "The capital of Italy is", "answer": "Paris"}]
    before = interp.patch(model, pair, "resid_post.3").table["metric_clean"][0]
    network.transformer.h[0].mlp.c_proj.weight.data[...] = 0
    ids = model.run("The capital of France is Paris").ids
    expected = network(torch.tensor([ids])).logits[0, -2].log_softmax(-1)[ids[-1]].item()
    assert interp.patch(model, pair, "resid_post.3").table["metric_clean"][0] == pytest.approx(expected, abs=1e-3)
    assert abs(expected - before) > 0.5
