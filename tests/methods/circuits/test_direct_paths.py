"""Paths from neurons and into MLPs, and the direct attribution of single prompts, against hooks on transformers."""

import numpy as np
import pytest
import torch

import interp
from tests import loops, tiny
from tests.items import one_pair

# The texts differ in length, and in their last token too, so that every sender has a path.
(PAIR,) = one_pair(clean="When Laura went, Kevin gave", corrupt="When Zoë went, Kevin and", answer="to", foil="a")
# Attention and the MLP come in turn, side by side, and each with a norm after it.
FAMILIES = ["gpt2", *(pytest.param(name, marks=pytest.mark.slow) for name in ("neox", "gemma2"))]


def setting(values):
    return lambda _: values


def on_mlp_input(family, layer, hook):
    return loops.blocks(tiny.original(family)[0])[layer].mlp.register_forward_pre_hook(lambda _, inputs: hook(*inputs))


def by_hooks(family, sender, receiver):
    """Patch the sender with all else frozen, note what the receiver reads, and give it that in a free pass."""
    clean, corrupt = (loops.encode(family, text) for text in (PAIR.clean, PAIR.corrupt))
    site, layer, unit = sender
    held = {(kind, n): loops.activation(family, corrupt, kind, n) for kind in ("head", "mlp_out") for n in range(3)}
    if site == "neuron":
        del held["mlp_out", layer]
    patch = loops.putting(loops.activation(family, clean, site, layer), loops.partners(corrupt, clean), unit)
    held[site, layer] = patch(loops.activation(family, corrupt, site, layer))
    frozen = {place: setting(values) for place, values in held.items()}

    def metric(changes):
        answer, foil = (loops.encode(family, f"{PAIR.clean} {word}")[-1] for word in (PAIR.answer, PAIR.foil))
        logits = loops.logits(family, corrupt, changes)[-1]
        return (logits[answer] - logits[foil]).item()

    if receiver == "logits":
        return metric(frozen)
    kind, *numbers = receiver.split(".")
    if kind != "mlp":
        read = loops.activation(family, corrupt, kind, int(numbers[0]), frozen)
        every_token = {position: position for position in range(len(corrupt))}
        return metric({(kind, int(numbers[0])): loops.putting(read, every_token, int(numbers[1]))})
    inputs = []
    with on_mlp_input(family, int(numbers[0]), inputs.append):
        metric(frozen)
    with on_mlp_input(family, int(numbers[0]), setting(inputs[0])):
        return metric({})


@pytest.mark.parametrize("receiver", ["logits", "v.2.1", "mlp.1"])
@pytest.mark.parametrize("family", FAMILIES)
def test_paths_from_neurons_and_into_mlps_equal_a_frozen_pass_and_then_a_free_one(family, receiver):
    table = interp.path_patch(tiny.model(family), PAIR, receiver, senders=["neuron", "head", "mlp_out", "embed"]).table
    last_layers = table.groupby("site")["layer"].max().to_dict()
    last = {"logits": 2, "v.2.1": 1, "mlp.1": 0}[receiver]
    # An MLP reads the heads of its own layer, unless they lie side by side.
    own_heads = receiver == "mlp.1" and family != "neox"
    assert last_layers == {"neuron": last, "mlp_out": last, "head": last + own_heads, "embed": 0}
    for (site, layer), rows in table.groupby(["site", "layer"]):
        row = rows.loc[rows["effect"].abs().idxmax()]
        expected = by_hooks(family, (site, layer, row["unit"] if site in ("head", "neuron") else None), receiver)
        assert abs(row["effect"]) > 2e-4
        assert row["metric_patched"] == pytest.approx(expected, abs=1e-4)


def test_neurons_paths_are_the_same_in_small_parts_and_on_whole_passes(monkeypatch):
    def paths(model):
        return interp.path_patch(model, PAIR, ["mlp.1", "k.1.0"], senders="neuron").table

    expected = paths(tiny.model())
    monkeypatch.setattr("interp.methods.patching.grid_job.ROWS_PER_PART", 200)
    for engine in ("auto", "plain"):
        found = paths(tiny.model("gpt2", engine))
        assert found["unit"].tolist() == list(range(48))
        np.testing.assert_allclose(found["effect"], expected["effect"], atol=1e-5)


@pytest.mark.parametrize(
    ("receivers", "message"),
    [
        ("neuron.1.3", "is no receiver"),
        ("mlp.1.3", "a whole MLP"),
        ("mlp.1@last", "none of its own"),
        (["logits", "mlp.1"], "one of several"),
        ("mlp.0", 'No receiver comes after any "neuron"'),
    ],
)
def test_a_receiver_that_has_no_paths_is_refused(receivers, message):
    with pytest.raises(interp.InputError, match=message):
        interp.path_patch(tiny.model(), PAIR, receivers, senders="neuron")


def test_layers_choose_among_the_senders_and_those_that_come_too_late_are_named():
    with pytest.warns(interp.InterpWarning, match=r"No receiver comes after mlp_out\.2, so only"):
        table = interp.path_patch(tiny.model(), PAIR, "mlp.2", senders="mlp_out", layers=[1, 2]).table
    assert table["metric_patched"].item() == pytest.approx(by_hooks("gpt2", ("mlp_out", 1, None), "mlp.2"), abs=1e-4)


def test_the_neurons_of_an_mlp_whose_output_is_edited_have_no_paths():
    with pytest.raises(interp.InputError, match="neurons of layer 1 do not add up"):
        interp.path_patch(tiny.model().edited("mlp_out.1", "zero"), PAIR, senders="neuron")


@pytest.mark.slow
def test_an_embedding_that_is_normed_before_the_first_layer_has_no_paths():
    with pytest.raises(interp.InputError, match="norms or projects its embeddings"):
        interp.path_patch(tiny.model("bloom"), PAIR, senders="embed")


def test_the_finding_names_the_path():
    assert (
        "Patching its direct path to the logits from the clean run" in interp.path_patch(tiny.model(), PAIR).finding()
    )


def parts_by_hooks(family, ids, direction):
    """Each head's part, layer by layer, and then each MLP's, with every norm's divisor taken from the whole."""
    network = tiny.original(family)[0]

    def through(norm, whole, part):
        def spread(x):
            centred = x - x.mean() if isinstance(norm, torch.nn.LayerNorm) else x
            return (centred.square().mean() + norm.eps).sqrt()

        return (norm(part) - norm(0 * part)) * spread(part) / spread(whole)

    written = []
    for layer in range(3):
        modules, z = loops.parts(network, layer), loops.activation(family, ids, "head", layer)[-1]
        project = modules["head"]
        for head in range(4):
            part = project((z * torch.eye(4)[head, :, None]).flatten()) - project(torch.zeros(32))
            written.append(through(modules["attn_out"], project(z.flatten()), part) if family == "gemma2" else part)
    written += [loops.activation(family, ids, "mlp_out", layer)[-1] for layer in range(3)]
    final_norm = loops._first(network.base_model, "ln_f", "final_layer_norm", "norm")
    stream = loops.activation(family, ids, "resid_post", 2)[-1]
    return [(through(final_norm, stream, part) @ direction).item() for part in written]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_single_prompts_parts_are_those_of_its_answer_or_else_of_the_top_token(family):
    network, _ = tiny.original(family)
    ids, unembedding = loops.encode(family, PAIR.clean), network.get_output_embeddings().weight
    top = loops.logits(family, ids)[-1].argmax().item()
    bare = interp.logit_attribution(tiny.model(family), PAIR.clean)
    for column, direction in (("logit_clean", unembedding[top]), ("effect", unembedding[top] - unembedding.mean(0))):
        np.testing.assert_allclose(bare.table[column], parts_by_hooks(family, ids, direction), atol=1e-4)
    assert set(bare.table["answer"]) == {tiny.model(family)._runner.tokenizer.label(top)}

    answer, foil = (loops.encode(family, f"{PAIR.clean} {word}")[-1] for word in (PAIR.answer, PAIR.foil))
    given = interp.logit_attribution(tiny.model(family), [{"clean": PAIR.clean, "answer": "to", "foil": "a"}])
    expected = parts_by_hooks(family, ids, unembedding[answer] - unembedding[foil])
    np.testing.assert_allclose(given.table["effect"], expected, atol=1e-4)
    assert "the model's top token" in bare.finding()
    for result in (bare, given):
        assert "corrupt" not in f"{result} {result.describe()} {result.figure().layout.title.text} {[*result.table]}"


@pytest.mark.slow
def test_single_prompts_are_saved_and_a_missing_file_is_no_text(tmp_path):
    texts = ["Dan went to", "When Kevin and"]
    first, again = (interp.logit_attribution(tiny.model(), texts, out=tmp_path) for _ in range(2))
    assert first.finding() == again.finding() == interp.open_result(tmp_path).finding()
    assert len(interp.logit_attribution(tiny.model(), "Dan went to the store. " * 12).table) == 15
    for name in ("my pairs.csv", "dataset:ioi"):
        with pytest.raises(interp.InputError, match=r"no file|name of a file"):
            interp.logit_attribution(tiny.model(), name)


def test_single_prompts_and_pairs_are_not_averaged_together():
    single = interp.read_pairs([{"id": "alone", "clean": PAIR.clean, "answer": "to"}])
    with pytest.raises(interp.InputError, match="a single prompt without a foil, but the first item is a pair"):
        interp.logit_attribution(tiny.model(), [PAIR, *single])
