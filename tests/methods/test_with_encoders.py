"""The probes on masked models and encoder-decoders, each against hooks on plain transformers."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
import transformers as hf

import interp
from tests import loops as decoder_loops
from tests import tiny, tiny_encoders
from tests.docs.examples import run_commands
from tests.encoder_loops import loops
from tests.every_probe import probes_with_encoder
from tests.items import BLANKS, IOI, PROMPTS
from tests.loops import assert_close
from tests.tiny_encoders import MASKED, model

BOTH = ["bert", "flan_t5"]
SENSES = interp.read_word_pairs(
    [
        {"word": "ring", "first": "Dan gave a ring to Laura", "second": "Kevin lost a ring to Laura"},
        {"word": "store", "first": "Dan went to the store", "second": "Laura went to the store"},
    ]
)
pytestmark = pytest.mark.filterwarnings("ignore::interp.InterpWarning")


def stack_and_pair(family):
    """The prefix of the sites that read the text, and a pair whose answer has several tokens."""
    return ("", BLANKS[1]) if family in MASKED else ("encoder.", PROMPTS[1])


def under(family, pair, site, layer, change):
    return loops(family).difference(pair, "clean", lambda target, source: {(site, layer): change})


@pytest.mark.parametrize("family", BOTH)
def test_edits_and_edited_models_equal_hooks(family):
    prefix, pair = stack_and_pair(family)
    # A function is applied only at tokens that have a partner.
    pair, vector = replace(pair, corrupt=pair.clean), torch.arange(32) / 32
    direction = vector / vector.norm()
    edits = [
        ("zero", torch.zeros_like),
        (interp.Add(vector, 2), lambda x: x + 2 * vector),
        (interp.Remove(vector), lambda x: x - (x @ direction)[:, None] * direction),
        (lambda base, source: base / 2, lambda x: x / 2),
    ]
    for edit, change in edits:
        expected = under(family, pair, f"{prefix}mlp_out", 1, change)
        found = interp.patch(model(family), pair, f"{prefix}mlp_out.1", replace_with=edit, direction="necessity")
        assert_close(found.table["metric_patched"], [expected])
        edited = model(family).edited(f"{prefix}mlp_out.1", edit)
        assert_close(interp.patch(edited, pair, "attn_out.0").table["metric_clean"], [expected])


@pytest.mark.parametrize("engine", ["replay", "plain"])
@pytest.mark.parametrize("family", BOTH)
def test_attribution_is_the_slope_of_the_metric_along_the_patch(family, engine):
    (prefix, pair), reference = stack_and_pair(family), loops(family)
    site, share = f"{prefix}mlp_out", torch.zeros((), requires_grad=True)

    def changes_of(target, source):
        put = decoder_loops.putting(reference.activation(*source, site, 0), reference.places(site, target, source))
        return {(site, 0): lambda x: x + share * (put(x) - x)}

    (slope,) = torch.autograd.grad(reference.difference(pair, "corrupt", changes_of), share)
    found = interp.sweep(model(family, engine), pair, site, at="all", layers=0, method="attribution")
    assert abs(slope) > 1e-3
    assert_close(found.table["effect"], [slope])


@pytest.mark.parametrize("family", ["bert", "flan_t5", "gpt2"])
def test_a_sweep_of_word_pairs_moves_the_words_vector_as_a_hook_does(family):
    pair, site = SENSES[0], "encoder.resid_pre" if family == "flan_t5" else "resid_pre"

    def final_and_stream(text, changes):
        """Give the last layer's output at the word, and the input of layer 1."""
        if family == "gpt2":
            (network, tokenizer), ids = tiny.original(family), decoder_loops.encode(family, text)
            last, stream = network.transformer.ln_f, decoder_loops.activation(family, ids, site, 1)
            run = lambda: decoder_loops.logits(family, ids, changes)  # noqa: E731
        else:
            reference = loops(family)
            network, tokenizer, ids = reference.network, reference.tokenizer, reference.tokenizer.encode(text)
            last = network.get_encoder() if family == "flan_t5" else network.base_model
            stream, run = reference.activation(ids, [], site, 1), lambda: reference.logits(ids, [], changes)
        outputs = []
        with last.register_forward_hook(lambda module, inputs, out: outputs.append(out[0].reshape(len(ids), -1))):
            run()
        start = next(n for n in range(len(ids)) if tokenizer.decode(ids[: n + 1]).endswith(" a")) + 1
        stop = next(n for n in range(len(ids)) if tokenizer.decode(ids[: n + 1]).endswith(" ring")) + 1
        return outputs[0][start:stop].mean(0), stream, ids

    result = interp.sweep(tiny.model() if family == "gpt2" else model(family), SENSES[:1], site, layers=1)
    (first, values, clean), (_, _, corrupt) = (final_and_stream(text, {}) for text in (pair.first, pair.second))
    partners, table = decoder_loops.partners(corrupt, clean), result.table
    table = table[table["paired_by"] == "position"] if "paired_by" in table else table
    assert len(table) >= 4
    for row in table.itertuples():
        put = decoder_loops.putting(values, {row.position: partners[row.position]})
        assert_close(
            row.metric_patched, torch.cosine_similarity(first, final_and_stream(pair.second, {(site, 1): put})[0], 0)
        )
    context = table[table["span"] != "word"]
    leading = context.loc[context["effect"].abs().idxmax()]
    assert f"outside the word itself is that of {site}.1 at" in result.finding()
    assert f"(position {leading['position']})" in result.finding()


@pytest.mark.parametrize(
    ("family", "site"), [("modernbert", "pattern"), ("bart", "cross_pattern"), ("t5", "encoder.pattern")]
)
def test_attention_and_head_scores_read_the_models_own_weights(family, site):
    pair, reference = (BLANKS if family in MASKED else PROMPTS)[0], loops(family)
    ids, answered, tokens = reference.steps(pair.clean, pair.answer)[0]
    pattern = reference.activation(ids, answered, site, 1)
    table = interp.attention(model(family), pair, 1, site=site).table.query(f"query < {len(pattern)}")
    assert len(table) == pattern.numel()
    assert_close(table["weight"], pattern[table["query"].tolist(), table["unit"].tolist(), table["key"].tolist()])
    last = len(ids) - 2 if site == "encoder.pattern" else next(iter(tokens))
    scores = interp.head_scores(model(family), [pair], keys=2, at="last", layers=1, site=site).table
    assert_close(scores["attention"], pattern[last, :, 2])


@pytest.mark.parametrize("family", BOTH)
def test_run_collect_top_examples_and_the_lens_read_the_models_own_values(family):
    (prefix, _), reference = stack_and_pair(family), loops(family)
    text = "Dan went [MASK] the store" if family in MASKED else "Dan went to the store"
    ids = reference.tokenizer.encode(text)
    neurons = reference.activation(ids, [], f"{prefix}neuron", 1)
    assert_close(model(family).run(text)[f"{prefix}neuron", 1], neurons)
    assert_close(
        interp.collect(model(family), [text], f"{prefix}neuron", at=2, layers=1)[f"{prefix}neuron", 1], neurons[2:3]
    )
    top = interp.top_examples(model(family), [text], f"{prefix}neuron.1.7").table
    assert_close(top["activation"], [neurons[top["position"][0], 7]])

    stream, last_layer = reference.activation(ids, [], "resid_post", 0), 2 if family in MASKED else 1
    early = reference.logits(ids, [], {("resid_post", last_layer): lambda x: stream}).softmax(-1)
    assert_close(interp.logit_lens(model(family), text).table.query("layer == 0")["probability"], early.amax(-1))


@pytest.mark.parametrize("engine", ["replay", "plain"])
@pytest.mark.parametrize(
    ("family", "sender", "receiver", "end"),
    [
        ("modernbert", "head", "mlp.1", ("neuron", 1)),
        ("modernbert", "mlp_out", "logits", ("resid_post", 2)),
        ("t5", "cross_head", "mlp.1", ("neuron", 1)),
        ("flan_t5", "cross_head", "logits", ("resid_post", 1)),
        ("t5", "encoder.head", "encoder.k.2", ("encoder.k", 2)),
        ("flan_t5", "encoder.mlp_out", "decoder", ("encoder.resid_post", 2)),
    ],
)
def test_a_direct_path_equals_a_patch_with_all_between_frozen(family, sender, receiver, end, engine):
    pair, reference = stack_and_pair(family)[1], loops(family)
    prefix, unit = "encoder." if sender.startswith("encoder.") else "", 2 if sender.endswith("head") else None
    outputs = ["head", "mlp_out", *(["cross_head"] if sender == "cross_head" else [])]

    def changes_of(target, source):
        frozen = {}
        for place in [(prefix + site, layer) for site in outputs for layer in range(end[1] + 1)]:
            frozen[place] = lambda x, values=reference.activation(*target, *place): values  # noqa: B008
        put = decoder_loops.putting(
            reference.activation(*source, sender, 0), reference.places(sender, target, source), unit
        )
        frozen[sender, 0] = lambda x, values=frozen[sender, 0]: put(values(x))
        seen = []
        reference.logits(*target, frozen | {end: lambda x: seen.append(x) or x})
        return {end: lambda x: seen[0]}

    table = interp.path_patch(model(family, engine), pair, receiver, senders=sender, layers=0).table
    row = table.iloc[unit or 0]
    assert abs(row["effect"]) > 1e-3
    assert_close(row["metric_patched"], reference.difference(pair, "corrupt", changes_of))


@pytest.mark.parametrize("family", ["t5", "flan_t5"])
def test_direct_attribution_adds_up_to_the_logit_difference_with_the_embedding(family):
    pair, reference = PROMPTS[0], loops(family)
    table = interp.logit_attribution(model(family), [pair]).table
    assert set(table["site"]) == {"head", "cross_head", "mlp_out"}
    assert_close(table["metric_clean"][0], reference.difference(pair, "clean"))
    ids = reference.tokenizer.encode(pair.clean)
    first, last = reference.activation(ids, [], "resid_pre", 0), reference.activation(ids, [], "resid_post", 1)
    # T5's norm only scales, so a part that is as long as the whole passes it at the same scale.
    share = first.norm() / last.norm()
    of_embedding = share * under(family, pair, "resid_post", 1, lambda x: first / share)
    assert_close(table["logit_clean"].sum() + of_embedding, table["metric_clean"][0])


@pytest.mark.parametrize("engine", ["replay", "plain"])
def test_a_circuit_of_a_masked_model_equals_patching_all_that_it_leaves_out(engine):
    kept = ["head.0.1", "mlp.0", "head.2.3", "mlp.1"]
    found = interp.check_circuit(model("modernbert", engine), BLANKS, kept, checks=["faithful"], controls=0)
    reference, left_out = (
        loops("modernbert"),
        {("head", 0): [0, 2, 3], ("head", 1): [0, 1, 2, 3], ("head", 2): [0, 1, 2]},
    )

    def changes_of(target, source):
        places, changes = reference.places("head", target, source), {}
        for place, units in (left_out | {("mlp_out", 2): None}).items():
            changes[place] = decoder_loops.putting(reference.activation(*source, *place), places, units)
        return changes

    lost = [reference.difference(pair, "clean") - reference.difference(pair, "clean", changes_of) for pair in BLANKS]
    assert_close(found.table["gap"] - found.table["effect"], lost)


def test_an_explanation_of_a_blank_has_nodes_and_edges_from_both_sides_of_it():
    pair = interp.read_pairs(
        [{"clean": "___ went with Dan", "corrupt": "___ went with Laura", "answer": "to", "foil": "a"}]
    )[0]
    graph, reference = interp.explain(model("modernbert"), pair, nodes=12, edges=20), loops("modernbert")
    clean = reference.difference(pair, "clean")
    assert graph.nodes["position"].max() > 1
    for node in graph.nodes.itertuples():
        site = node.site, node.layer, None if pd.isna(node.unit) else node.unit
        assert_close(
            node.effect, clean - reference.patched(pair, "clean", [site], lambda at, _, node=node: at == node.position)
        )
    backwards = graph.edges[graph.edges["receiver"].str.match("[kv]") & graph.edges["target"].str.endswith("@1")]
    edge = backwards[~backwards["sender"].str.endswith("@1") & ~backwards["sender"].str.startswith("embed")].iloc[0]
    (sender, at), receiver = edge["sender"].split("@"), edge["receiver"].partition("@")[0]
    kind, layer, *unit = sender.split(".")
    path = interp.path_patch(
        model("modernbert"), pair, receiver, senders=kind, layers=int(layer), at=int(at), direction="necessity"
    )
    assert_close(edge["effect"], path.table["effect"][int(unit[0]) if unit else 0])
    with pytest.raises(interp.InputError, match="of one token each"):
        interp.explain(model("modernbert"), BLANKS[1])


def test_a_sweep_keeps_the_inputs_and_the_answers_positions_apart():
    for pairs, input_axis in ((IOI[:1], "input token (position)"), (PROMPTS, "input token, by its place in the text")):
        result = interp.sweep(model("bart"), pairs, ["encoder.resid_post", "resid_post"], layers=0)
        figure = result.figure()
        titles = [axis.title.text for axis in figure.select_xaxes()]
        assert titles == [input_axis, input_axis.replace("input", "answer")]
    summary = interp.sweep(model("bart"), IOI[:1], ["encoder.resid_post", "resid_post"], layers=0).summary()
    tokens = summary.groupby("site")["token"].agg(lambda tokens: "".join(tokens).strip())
    assert tokens["resid_post"] == "[SEP] [CLS]"
    assert tokens["encoder.resid_post"].startswith("[CLS] when kevin")


@pytest.mark.parametrize("family", [*BOTH, "modernbert", "bart"])
@pytest.mark.slow
def test_every_probe_gives_one_table_on_both_routes_and_its_saved_result_opens(family, tmp_path):
    for name, probe in probes_with_encoder(family).items():
        found = probe(model(family, "replay"), out=tmp_path / name)
        pd.testing.assert_frame_equal(found.table, probe(model(family, "plain")).table, atol=2e-4, rtol=0, obj=name)
        opened = interp.open_result(tmp_path / name)
        assert opened.finding() == found.finding()
        assert ("masked model" if family in MASKED else "encoder-decoder") in opened.paragraph()
        assert opened.figure().data


@pytest.mark.parametrize(
    ("family", "call", "reason"),
    [
        ("bert", lambda model: interp.path_patch(model, BLANKS), "Path patching .* no plain sum"),
        ("bart", lambda model: interp.circuit(model, IOI[:4]), "Finding a circuit .* no plain sum"),
        ("bert", lambda model: interp.explain(model, BLANKS[0]), "Explaining .* no plain sum"),
        ("modernbert", lambda model: interp.logit_attribution(model, BLANKS[:1]), "head with a further layer"),
        ("t5", lambda model: interp.explain(model, PROMPTS[0]), "this model has two"),
        ("t5", lambda model: interp.path_patch(model, PROMPTS, senders="encoder.head"), "stays in one stream"),
        ("t5", lambda model: interp.patch(model, PROMPTS, "resid_post.0", at="edit"), "lies in the input"),
        ("t5", lambda model: interp.sweep(model, SENSES), "no site of the decoder can change"),
        ("bert", lambda model: interp.generate(model, BLANKS, "mlp_out.1"), "writes no text"),
        ("bert", lambda model: interp.sweep(model, [{"clean": "Dan is in", "corrupt": "Dan are in"}]), "to_blanks"),
        ("bert", lambda model: interp.sweep(model, BLANKS, "cross_head"), "cross_head"),
        ("bert", lambda model: interp.rate(model, SENSES), "needs a decoder-only model"),
        ("t5", lambda model: interp.sample(model, interp.datasets.dialogues()), "needs a decoder-only model"),
    ],
)
def test_what_a_model_cannot_do_is_refused_with_the_reason(family, call, reason):
    with pytest.raises(interp.InputError, match=reason):
        call(model(family))


@pytest.mark.parametrize(
    ("family", "site", "token"),
    [
        ("bert", "head", "the blank's first mask"),
        ("t5", "encoder.head", "the input's last token"),
        ("t5", "cross_head", "the token that predicts the answer"),
    ],
)
def test_a_finding_says_which_token_is_last(family, site, token):
    result = interp.sweep(model(family), stack_and_pair(family)[1], site, at="last", layers=0)
    assert f"at {token}." in result.finding()
    assert token in result.figure().layout.title.text


def test_the_lens_gives_a_prompt_the_blank_that_its_score_has():
    lens = interp.logit_lens(model("bert"), "Dan went", answer="to").summary().iloc[-1]
    score = interp.score(model("bert"), [{"clean": "Dan went", "answer": "to"}]).table.set_index("span")
    assert_close(np.log(lens["answer_probability"]), score.loc["answer", "logp_clean"])


@pytest.mark.parametrize("loaded", [model, tiny.model])
def test_last_is_the_words_last_token_in_a_word_pair(loaded):
    at_last, at_word = (interp.sweep(loaded(), SENSES[:1], "mlp_out", at=at).table for at in ("last", "word:last"))
    assert at_word["effect"].any()
    assert_close(at_last["effect"], at_word["effect"])


def test_a_heatmap_of_blanks_names_the_blank_and_what_follows_it():
    rows = [{"clean": text, "answer": "to"} for text in ("Dan went ___ the store", "Laura and Dan went ___ Kevin")]
    columns = interp.sweep(model("bert"), rows, "mlp_out", replace_with="zero").figure().data[0].x
    assert list(columns) == ["prefix:middle", "blank:first", "after the blank", "closing:last"]


@pytest.mark.parametrize(
    ("row", "warning"),
    [
        ({"clean": "Dan went home.", "answer": "went"}, "has no blank"),
        ({"clean": "Dan went ___ Kevin", "answer": "To", "foil": "to"}, "an answer and a foil are typed differently"),
    ],
)
def test_an_item_that_cannot_mean_what_it_says_gets_a_warning(row, warning):
    with pytest.warns(interp.InterpWarning, match=warning):
        interp.score(model("bert"), [row])


def test_top_examples_tells_a_single_unit_of_an_encoder_from_a_whole_site():
    for site, is_whole in (("encoder.neuron.1.7", False), ("encoder.head.1", True)):
        described = interp.top_examples(model("t5"), ["Dan went to the store"], site, k=1).paragraph()
        assert (f"each unit of {site}" in described) == is_whole


def test_a_run_of_an_encoder_decoder_has_the_answers_tokens_and_logits():
    reference, run = loops("t5"), model("t5").run("Dan went", answer="to Laura")
    assert "".join(run.answer_tokens).strip() == "[PAD] to laura"
    answer = reference.tokenizer.encode("to Laura", add_special_tokens=False)
    assert_close(run.logits, reference.logits(reference.tokenizer.encode("Dan went"), answer))


def test_check_says_what_each_model_offers():
    assert "no plain sum" in interp.check(model("bert")).circuits
    assert "paths and circuits are available" in interp.check(model("modernbert")).circuits
    assert "paths and direct attribution are available" in interp.check(model("t5")).circuits


@pytest.mark.parametrize(("config", "medium"), [(hf.WhisperConfig, "a speech"), (hf.ViTConfig, "an image")])
def test_speech_and_image_models_are_refused_before_their_weights_are_read(config, medium, tmp_path):
    config().save_pretrained(tmp_path)
    with pytest.raises(interp.InputError, match=f"is {medium} model"):
        interp.load(tmp_path)


def test_a_command_makes_blanks_of_sentence_pairs_and_an_encoder_decoder_loads_from_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for family in BOTH:
        for part in tiny_encoders.original(family):
            part.save_pretrained(family)
    sentences = interp.read_pairs([{"clean": "Dan went to the store", "corrupt": "Dan went a the store"}])
    sentences.save("sentences.csv")
    PROMPTS.save("prompts.csv")
    run_commands("interp sweep sentences.csv --model bert --to-blanks --site mlp_out --replace-with zero --out a")
    run_commands("interp sweep prompts.csv --model flan_t5 --site cross_head --at all --out b")
    expected = interp.sweep(model("bert"), sentences.to_blanks(), "mlp_out", replace_with="zero")
    assert_close(interp.open_result("a").table["effect"], expected.table["effect"])
    expected = interp.sweep(model("flan_t5"), PROMPTS, "cross_head", at="all")
    assert_close(interp.open_result("b").table["effect"], expected.table["effect"])
