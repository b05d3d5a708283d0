"""Edits, single texts and probes of one's own, as users meet them: their results, folders and refusals."""

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.numpy import load_file

import interp
from tests import loops, tiny
from tests.items import DIALOGUES, IOI, PROMPTS

pytestmark = pytest.mark.filterwarnings("ignore::interp.InterpWarning")
V = np.random.default_rng(0).normal(size=32)
SINGLES = interp.read_pairs([{"clean": pair.clean, "answer": pair.answer, "foil": pair.foil} for pair in IOI[:4]])


@pytest.fixture
def model():
    return tiny.model()


@pytest.mark.parametrize("probe", [interp.patch, interp.steer, interp.sweep])
def test_a_list_of_scales_gives_the_rows_of_each(model, probe):
    sites = "resid_post" if probe is interp.sweep else "resid_post.1"
    result = probe(model, SINGLES, sites, at="last", replace_with=interp.Add(V, [-1, 0, 2]))
    for scale, rows in result.table.groupby("scale"):
        alone = probe(model, SINGLES, sites, at="last", replace_with=interp.Add(V, scale)).table
        np.testing.assert_allclose(rows["effect"], alone["effect"], atol=1e-5)
    assert set(result.summary()["scale"]) == {-1, 0, 2}
    lines = [list(trace.x) for trace in result.figure().data if trace.mode == "lines+markers"]
    assert lines == ([[0, 1, 2]] * 3 if probe is interp.sweep else [[-1, 0, 2]])


def test_a_shift_is_a_vector_that_gives_the_same_result_again(model, tmp_path):
    sites = ["resid_post.1", "head.0.2"]
    steered = interp.steer(model, IOI[:4], sites, scale=2, out=tmp_path)
    sides = [interp.collect(model, IOI[:4], sites, side=side) for side in ("clean", "corrupt")]
    for site in (interp.Site("resid_post", 1), "head.0.2"):
        np.testing.assert_allclose(steered.shift[site], (sides[0][site] - sides[1][site]).mean(0), atol=1e-5)
    for vectors in (interp.open_result(tmp_path).shift, tmp_path / "vectors.safetensors"):
        again = interp.patch(model, IOI[:4], sites, at="last", replace_with=interp.Add(vectors, 2))
        np.testing.assert_allclose(again.table["effect"], steered.table["effect"], atol=1e-5)


def test_sites_found_with_an_edit_are_tried_with_it(model):
    edit = interp.Remove(V)
    found = interp.localize(model, IOI[:6], "attn_out", k=1, replace_with=edit)
    with pytest.raises(interp.InputError, match="Pass it again as replace_with="):
        interp.transfer(model, {"a": found}, {"b": IOI[:6]})
    tried = interp.transfer(model, {"a": found}, {"b": IOI[:6]}, replace_with=edit)
    np.testing.assert_allclose(tried.table["effect"], found.table["effect"], atol=1e-5)


@pytest.mark.parametrize(
    ("site", "edit", "message"),
    [
        ("resid_post.1", interp.Add(V[:31]), r"resid_post.1 takes a vector of shape \[32\], not \[31\]"),
        ("head.1.0", V, r"head.1.0 takes a vector of shape \[8\] or \[4, 8\], not \[32\]"),
        ("head.1", V[:8], r"head.1 takes a vector of shape \[4, 8\]"),
        ("mlp_out.0", interp.Remove(np.ones((32, 2))), r"mlp_out.0 .* \[32\] or \[rank, 32\]"),
        ("mlp_out.0", interp.Add(V * np.inf), r"mlp_out.0 takes finite numbers of shape \[32\]"),
        ("mlp_out.0", interp.Remove(V * 0), "is zero"),
        ("neuron.0.3", interp.Remove([1.0]), "no direction"),
        ("pattern.0", interp.Add(V), "no fixed size"),
        ("mlp_out.0", interp.Add({"mlp_out.1": V}), "no vector for mlp_out.0, only for mlp_out.1"),
        ("mlp_out.0", lambda base, source: base[:, :3], r"mlp_out.0 .* shape \[\d+, 32\], not \[\d+, 3\]"),
    ],
)
def test_a_wrong_edit_is_refused_by_its_site_and_shape(model, site, edit, message):
    with pytest.raises(interp.InputError, match=message):
        interp.patch(model, PROMPTS, site, replace_with=edit)
    with pytest.raises(interp.InputError, match=message):
        model.edited(site, edit)


def test_a_function_is_refused_where_it_could_not_be_right(model):
    with pytest.raises(interp.InputError, match=r"\(id longer\): at mlp_out.0 .* not finite"):
        interp.patch(model, PROMPTS, "mlp_out.0", replace_with=lambda base, source: base / 0)
    with pytest.raises(interp.InputError, match="a single text has none"):
        interp.patch(model, SINGLES, "mlp_out.0", replace_with=lambda base, source: source)
    with pytest.raises(interp.InputError, match="cannot use `source`"):
        model.edited("mlp_out", lambda base, source: source)
    with pytest.raises(interp.InputError, match="each token by itself"):
        model.edited("mlp_out", lambda base, source: base - base.mean(0))


def test_a_source_with_other_tokens_or_shapes_is_refused(model):
    with pytest.raises(interp.InputError, match="must read the same tokens"):
        interp.patch(model, PROMPTS, "mlp_out.0", source=interp.Source(tiny.model("mistral")))
    with pytest.raises(interp.InputError, match=r"shape \[4, 8\], but the source has \[2, 8\]"):
        interp.patch(model, PROMPTS, "k.0", source=interp.Source(tiny.model("llama")))
    with pytest.raises(interp.InputError, match="In the source: Layer 7"):
        interp.patch(model, PROMPTS, "k.0", source=interp.Source(layer=7))
    with pytest.raises(interp.InputError, match="takes none"):
        interp.patch(model, PROMPTS, "k.0", source=interp.Source(layer=1), replace_with="zero")


def scaled_by(factors):
    return lambda base, source: base * factors


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (interp.Add(V), interp.Add(V + 1e-3 * np.eye(32)[5])),
        (interp.Add(V), interp.Add(V, 2)),
        (interp.Remove(V), V),
        (lambda base, source: base / 2, lambda base, source: base / 3),
        (scaled_by(torch.ones(32)), scaled_by(torch.linspace(0, 1, 32))),
    ],
)
@pytest.mark.sampled(every=3)
def test_a_changed_vector_or_function_is_refused_in_the_same_folder(model, tmp_path, first, second):
    calls = [
        lambda edit: interp.sweep(model, PROMPTS, "mlp_out", at="last", replace_with=edit, out=tmp_path / "sweep"),
        lambda edit: interp.score(model.edited("mlp_out", edit), PROMPTS, out=tmp_path / "score"),
    ]
    for call in calls:
        pd.testing.assert_frame_equal(call(first).table, call(first).table)
        with pytest.raises(interp.InputError, match="holds a different job"):
            call(second)


@pytest.mark.parametrize(
    "call",
    [
        lambda model: interp.sweep(model, SINGLES),
        lambda model: interp.patch(model, SINGLES, "head.0.0"),
        lambda model: interp.localize(model, SINGLES),
        lambda model: interp.steer(model, SINGLES, "head.0.0"),
        lambda model: interp.generate(model, ["Dan went"], "head.0.0"),
        lambda model: interp.path_patch(model, SINGLES),
        lambda model: interp.circuit(model, SINGLES),
        lambda model: interp.collect(model, SINGLES, side="corrupt"),
        lambda model: interp.sample(model, [{"clean": "Hello", "context": ""}]),
    ],
)
def test_whatever_needs_the_other_side_refuses_single_texts(model, call):
    with pytest.raises(interp.InputError, match="no corrupt text"):
        call(model)


def test_a_score_of_single_prompts_has_no_difference_and_not_one_of_zero(model):
    table = interp.score(model, SINGLES).table
    assert table[["logp_corrupt", "delta", "delta_sum"]].isna().all(axis=None)
    both = interp.score(model, IOI[:4]).table
    np.testing.assert_allclose(*(rows[rows["span"] == "foil"]["logp_clean"] for rows in (table, both)), atol=1e-5)


def test_token_ids_are_used_as_they_are(model):
    row = {"clean_ids": [9, 70, 33, 9], "corrupt_ids": "9 71 9", "answer_ids": [70, 12], "foil_ids": [[40, 41]]}
    found = interp.patch(model, [row], "mlp_out.0").table.iloc[0]
    for side, ids in (("clean", [9, 70, 33, 9]), ("corrupt", [9, 71, 9])):
        answer = torch.logaddexp(*(loops.logprob("gpt2", ids, [token]) for token in (70, 12)))
        expected = answer - loops.logprob("gpt2", ids, [40, 41])
        assert found[f"metric_{side}"] == pytest.approx(expected.item(), abs=1e-4)
    assert model.run(torch.tensor([9, 70])).ids == [9, 70]
    with pytest.raises(interp.InputError, match=r"row 1.*there is no token 99,999"):
        interp.collect(model, [[3, 99_999]])


def test_a_file_of_texts_with_the_answers_ids_reads_by_mapping_them(model, tmp_path):
    pairs = PROMPTS[:1]
    answer, foil = (loops.encode("gpt2", f" {word}")[1] for word in (pairs[0].answer, pairs[0].foil))
    row = {"clean": pairs[0].clean, "corrupted": pairs[0].corrupt, "correct_idx": answer, "incorrect_idx": foil}
    pd.DataFrame([row]).to_csv(tmp_path / "task.csv")
    read = interp.read_pairs(tmp_path / "task.csv", columns={"answer_ids": "correct_idx", "foil_ids": "incorrect_idx"})
    np.testing.assert_allclose(*(interp.sweep(model, items).table["effect"] for items in (read, pairs)), atol=1e-6)


def test_collected_vectors_are_saved_as_safetensors_and_resume(model, tmp_path, monkeypatch):
    monkeypatch.setattr("interp.methods.reading.jobs.CHUNK_TOKENS", 40)
    texts = [pair.clean for pair in (*IOI[:6], *DIALOGUES[:3])]
    expected = interp.collect(model, texts, ["resid_post", "head"], at="all")

    def stop(done, total):
        if done >= 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interp.collect(model, texts, ["resid_post", "head"], at="all", out=tmp_path, progress=stop)
    partial = interp.open_result(tmp_path)
    assert partial.partial
    np.testing.assert_array_equal(partial["head", 1], expected["head", 1][: len(partial.table)])
    results = [interp.collect(model, texts, ["resid_post", "head"], at="all", out=tmp_path) for _ in range(2)]
    for result in (*results, interp.open_result(tmp_path), interp.open_result(expected.save(tmp_path / "copy"))):
        pd.testing.assert_frame_equal(result.table, expected.table)
        np.testing.assert_array_equal(result["head", 2], expected["head", 2])
        np.testing.assert_array_equal(result["head.2.3"], expected["head", 2][:, 3])
    np.testing.assert_array_equal(
        load_file(tmp_path / "vectors.safetensors")["resid_post.0"], expected["resid_post", 0]
    )
    with pytest.raises(interp.InputError, match=r"mlp_out\.0 was not collected"):
        expected["mlp_out", 0]


def lengths(model, chunk):
    for item in chunk:
        run = model.run(item.clean)
        for layer in range(model.n_layers):
            norm = run["resid_post", layer][-1].norm()
            yield {"id": item.id, "layer": layer, "norm": norm, "long": norm > 9}


def test_a_probe_of_ones_own_resumes_and_opens_without_its_code(model, tmp_path):
    calls = []

    def stop(done, total):
        calls.append(done)
        if len(calls) == 3:
            raise KeyboardInterrupt

    options = {"values": ["norm", "long"], "by": "layer", "chunk_size": 2, "out": tmp_path, "progress": stop}
    with pytest.raises(KeyboardInterrupt):
        interp.run_probe(lengths, model, DIALOGUES[:7], **options)
    interp.run_probe(lengths, model, DIALOGUES[:7], **options)
    assert calls == [0, 2, 4, 4, 6, 7]
    opened = interp.open_result(tmp_path)
    expected = [model.run(pair.clean)["resid_post", 1][-1].norm() for pair in DIALOGUES[:7]]
    np.testing.assert_allclose(opened.table.query("layer == 1")["norm"], expected, atol=1e-5)
    assert opened.summary()["layer"].tolist() == [0, 1, 2]
    assert "word" in opened.summary(by="word")
    assert "lengths" in interp.report(tmp_path).read_text()
    with pytest.raises(interp.InputError, match="the function changed"):
        interp.run_probe(lambda model, chunk: lengths(model, chunk), model, DIALOGUES[:7], **options)


def test_a_probe_of_ones_own_may_call_ours_also_in_a_dry_run(model):
    def effects(model, chunk):
        return interp.patch(model, chunk, "mlp_out.1").table

    found = interp.run_probe(effects, model, DIALOGUES[:4], values="effect", chunk_size=3)
    pd.testing.assert_frame_equal(found.table, effects(model, DIALOGUES[:4]), atol=1e-5)
    assert interp.estimate(interp.run_probe, effects, model, DIALOGUES[:4], values="effect", chunk_size=1).cells == 4


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"x": 1}], 'no column "id"'),
        ([{"id": "longer", "y": 1}], 'no column "x"'),
        ([{"id": "other", "x": 1}], 'the id "other"'),
        ([{"id": "longer", "x": np.nan}], r"\(id longer\): the function gave nan"),
        ([{"id": "longer", "x": "1"}], "not a finite number"),
        ([{"id": "longer", "x": 1, "held": object()}], "cannot be saved"),
        (3.0, "a list of dicts"),
    ],
)
def test_rows_that_cannot_be_summarised_are_refused(model, rows, message):
    with pytest.raises(interp.InputError, match=message):
        interp.run_probe(lambda model, chunk: rows, model, PROMPTS, values="x")


def test_an_edited_model_names_only_the_edits_that_it_can_make(model):
    for word in ("resample", "nought"):
        with pytest.raises(interp.InputError, match=f'"{word}" is no edit that a model can make alone. Use Add'):
            model.edited("resid_post.0", word)


@pytest.mark.parametrize("basis", [None, np.eye(32)[:3]])
@pytest.mark.parametrize("kind", ["set", "add", "remove", "zero", "function"])
def test_a_patch_steering_and_an_edited_model_make_the_same_edit(model, kind, basis):
    vector = V if basis is None else V[:3]
    edit = {
        "set": vector,
        "add": interp.Add(vector, 2),
        "remove": interp.Remove(vector),
        "zero": "zero",
        "function": lambda activation, source: activation.tanh(),
    }[kind]
    site = interp.Site("mlp_out", 0, basis=basis)
    patched = interp.patch(model, SINGLES, site, at="all", replace_with=edit).table
    steered = interp.steer(model, SINGLES, site, at="prompt", steps="every", replace_with=edit).table
    edited = interp.patch(model.edited(site, edit), SINGLES, "resid_post.1", replace_with=interp.Add(V, 0)).table
    assert patched["effect"].abs().max() > 1e-3
    np.testing.assert_allclose(steered["metric_patched"], patched["metric_patched"], atol=1e-4)
    np.testing.assert_allclose(edited["metric_clean"], patched["metric_patched"], atol=1e-4)
