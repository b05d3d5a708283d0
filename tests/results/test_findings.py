"""A sentence is true of the row that its table leads with, and that the figure marks."""

import re
import shutil

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import interp
from interp.methods.patching.grouping import by_position
from interp.results.text import number
from interp.results.upgrade import upgraded
from tests import tiny
from tests.every_probe import PROBES, RATED, shared_result
from tests.items import DIALOGUES, IOI, PROMPTS

pytestmark = pytest.mark.filterwarnings("ignore::interp.InterpWarning")


def swapped(pairs, first="clean", second="corrupt"):
    names = {first: second, second: first}
    return [
        {".".join(names.get(part, part) for part in name.split(".")): cell for name, cell in pair.record().items()}
        for pair in pairs
    ]


def with_no_gap(pairs):
    return [pair.record() for pair in pairs] + [
        row | {"id": f"other {row['id']}", "group": f"other {row['id']}"} for row in swapped(pairs)
    ]


def leading(result):
    """The first row of the table as it is printed, which must be a row of the summary."""
    row = result.overview().astype(object).iloc[0]
    assert (
        repr(result).split("\n\n")[-1].splitlines()[1].split()[:1]
        == interp.to_markdown(result.overview()[:1]).splitlines()[2].replace("\\", "").split()[1:2]
    )
    pd.testing.assert_series_equal(result.summary().astype(object).loc[row.name, row.index], row)
    return row


def assert_quotes(result, row, value):
    finding = result.finding()
    assert not re.search(r"\bnan\b|<NA>|None|-0%|–", finding), finding
    low, high = row.get(f"{value}_low"), row.get(f"{value}_high")
    stated = re.escape(number(row[value])) + r"[a-zA-Z ]*"
    stated += "" if pd.isna(low) else re.escape(f"(95% interval {number(low)} to {number(high)})")
    assert re.search(stated, finding), finding
    # An explanation is of one item, so it has no sample to state.
    if value == "effect" and result.meta["probe"] != "explain":
        assert re.search(stated + rf", over {row['n']} (item|group)", finding), finding
        assert "chance" in finding or not low <= 0 <= high, finding


def as_stated(row, options):
    """A divergence is stated as a positive number."""
    quoted = row.copy()
    is_divergence = options["metric"] == "kl" and options["direction"] == "necessity"
    if is_divergence or (options["metric"] == "kl" and row["effect"] < 0):
        negated = -row[["effect", "effect_high", "effect_low"]].to_numpy(float)
        # Rounding can take a divergence that is zero just below it.
        quoted[["effect", "effect_low", "effect_high"]] = np.maximum(negated, 0) if is_divergence else negated
    return quoted


PATCHING = {
    "heads": lambda model, pairs, **options: interp.sweep(model, pairs, "head", at="all", **options),
    "tokens": lambda model, pairs, **options: interp.sweep(model, pairs, "resid_post", layers=[0, 1], **options),
    "layers": lambda model, pairs, **options: interp.sweep(model, pairs, ["attn_out", "mlp_out"], at="last", **options),
    "paths": lambda model, pairs, **options: interp.path_patch(model, pairs, at="last", **options),
    "patch": lambda model, pairs, **options: interp.patch(model, pairs, "head.1.2", **options),
    "steer": lambda model, pairs, **options: interp.steer(model, pairs, "resid_post.1", **options),
}
STIMULI = st.builds(
    lambda pairs, count, arrange: arrange(pairs[:count]),
    st.sampled_from([IOI, PROMPTS, DIALOGUES]),
    st.sampled_from([1, 2, 5]),
    st.sampled_from([lambda pairs: pairs, swapped, with_no_gap]),
)
OPTIONS = st.fixed_dictionaries(
    {"metric": st.sampled_from([None, "kl"]), "direction": st.sampled_from(["sufficiency", "necessity"])}
)


@pytest.mark.parametrize("name", PATCHING)
@settings(max_examples=10)
@given(family=st.sampled_from(["gpt2", "llama"]), pairs=STIMULI, options=OPTIONS)
@pytest.mark.sampled(every=4)
def test_a_patchs_sentence_names_and_quotes_the_leading_row(name, family, pairs, options):
    result = PATCHING[name](tiny.model(family), pairs, **options)
    row, summary, finding = leading(result), result.summary(), result.finding()
    assert_quotes(result, as_stated(row, options), "effect")
    assert abs(row["effect"]) >= summary["effect"][summary["n"] == summary["n"].max()].abs().max()
    if "site" in row:
        assert re.search(
            re.escape(".".join(str(row[key]) for key in ("site", "layer", "unit") if key in row)) + " ", finding
        )
    rows = result._rows_behind_finding()
    unpatched = rows["metric_corrupt" if options["direction"] == "sufficiency" else "metric_clean"]
    moved = (rows["metric_patched"] - unpatched).groupby(rows["group"]).mean().mean()
    in_doubt = row["n"] > 1 and "chance" in finding
    assert (" raises " in finding, " lowers " in finding) == (moved > 0 and not in_doubt, moved < 0 and not in_doubt)
    gap = (rows["metric_clean"] - rows["metric_corrupt"]).groupby(rows["group"]).mean().mean()
    if pd.notna(row.get("recovery")):
        assert ("in favour of the corrupt side" in finding) == (gap < 0 and options["metric"] is None)
        assert ("works against" in finding) == (row["recovery"] < 0)
    else:
        assert "% of" not in finding
    strongest = result.items()["effect"] * np.sign(row["effect"])
    assert strongest.is_monotonic_decreasing
    assert marked_values(result.figure()) == pytest.approx([row["effect"]])


def marked_values(figure):
    found = []
    for shape in (shape for shape in figure.layout.shapes if shape.name == "lead"):
        (trace,) = (trace for trace in figure.data if trace.xaxis == shape.xref)
        found.append(trace.z[round(shape.y0 + 0.5)][round(shape.x0 + 0.5)])
    for trace in (trace for trace in figure.data if trace.type == "scatter"):
        rings = trace.marker.line.width if isinstance(trace.marker.line.width, tuple) else [trace.name == "mean"]
        found += [y for y, ring in zip(trace.y, rings, strict=False) if ring]
    return found


@settings(max_examples=12)
@given(pairs=STIMULI, options=OPTIONS)
def test_scores_comparisons_and_held_out_tests_quote_their_leading_rows(pairs, options):
    scores = [interp.score(tiny.model(family), pairs) for family in ("gpt2", "llama")]
    row = leading(scores[0])
    assert_quotes(scores[0], row, value := "margin" if row["span"] == "answer" else "delta_sum")
    assert marked_values(scores[0].figure()) == pytest.approx([row[value]])
    compared = interp.compare(*scores)
    assert_quotes(compared, lead := leading(compared), "difference")
    assert (lead["span"], lead["measure"], lead["first"]) == (row["span"], value, pytest.approx(row[value]))
    if len(pairs) > 4:
        found = interp.localize(tiny.model(), pairs, "head", k=[1, 2], controls=1, **options)
        assert_quotes(found, as_stated(row := leading(found), options), "effect")
        assert {1: "the top head at", 2: "the top 2 heads at"}[row["k"]] in found.finding()
        assert all(
            site in found.finding() for sites in found.table.query(f"k == {row['k']}")["sites"] for site in sites
        )


VALUES = {
    **dict.fromkeys(
        ("sweep", "patch", "localize", "transfer", "path_patch", "trace", "steer", "logit_attribution"), "effect"
    ),
    **dict.fromkeys(("similarity", "rate", "agreement"), "spearman"),
    "score": "margin",
    "sample": "advantage",
    "compare": "difference",
    "anisotropy": "cosine",
    "logit_lens": "probability",
    "attention": "other_weight",
    "collect": "norm",
    "top_examples": "activation",
    "head_scores": "attention",
    "run_probe": "norm",
    "subspace": "effect",
    "linear_probe": "accuracy",
    "surprisal": "surprisal",
    "combine": "accuracy",
}


@pytest.mark.parametrize("probe", PROBES)
def test_every_probe_asks_a_question_and_quotes_its_leading_row(probe):
    result = shared_result(probe)
    assert result.question.endswith("?")
    if probe == "generate":
        # Its table shows the texts themselves.
        assert_quotes(result, result.summary().iloc[0], "changed")
    else:
        row = leading(result)
        stated = (name for name in ("recovery", "value", "effect", "kl") if pd.notna(row.get(name)))
        assert_quotes(result, row, VALUES.get(probe) or next(stated))


def test_a_sweep_that_moves_nothing_names_no_cell():
    result = interp.sweep(tiny.model(), IOI[:2], "resid_pre", at="prefix")
    assert result.finding() == "No cell has any effect, over 2 items."


@pytest.mark.parametrize("pairs", [DIALOGUES[:8], PROMPTS], ids=["dialogues", "prompts"])
def test_columns_of_mixed_shapes_are_what_patching_at_that_place_gives(pairs):
    result = interp.sweep(tiny.model(), pairs, "resid_post", layers=[0, 1])
    summary = result.summary()
    anchors = ["last", "suffix:first"]
    if pairs[0].kind == "dialogue":
        anchors.append("utterance:last")
    for at in anchors:
        expected = interp.sweep(tiny.model(), pairs, "resid_post", layers=[0, 1], at=at).summary()
        found = summary[summary["anchor"] == at]
        np.testing.assert_allclose(found[["n", "effect"]], expected[["n", "effect"]], atol=1e-5)
    assert set(result.summary(by="span")["span"]) == set(result.table["span"])
    # As the first release saved it.
    table = by_position(result.table).drop(columns=["anchors", "paired_by"], errors="ignore")
    older = type(result)(*upgraded(result.tables | {"table": table}, result.meta | {"format_revision": 0}))
    np.testing.assert_allclose(*(swept.summary().query("anchor == 'last'")["effect"] for swept in (older, result)))


def test_a_column_that_one_item_has_is_marked_and_never_the_headline():
    rows = [
        {"clean": f"{name} went to the store", "corrupt": f"{name} went the store", "answer": "a"}
        for name in ("Dan", "Kevin", "Laura")
    ]
    rows.append({"clean": "So Dan went to the store", "corrupt": "So Dan gave to the store", "answer": "a"})
    result = interp.sweep(tiny.model(), rows, "resid_pre")
    result.table.loc[result.table["span"] == "edit", "effect"] = 99.0
    assert leading(result)["n"] == 4
    assert "among the places that most items have" in result.finding()
    figure = result.figure()
    veiled = {figure.data[0].x[round(shape.x0 + 0.5)] for shape in figure.layout.shapes if shape.name == "few items"}
    assert "edit:last (n = 1)" in veiled == {label for label in figure.data[0].x if "(n = 1)" in label}
    assert figure.layout.coloraxis.cmax < 99


def test_a_model_that_gets_every_sentence_wrong_prefers_the_corrupt_one():
    rows = [{"clean": f"{pair.clean} and then it went on and on", "corrupt": pair.clean} for pair in IOI[:8]]
    result = interp.score(tiny.model(), rows)
    assert result.finding().startswith("The model prefers the corrupt sentence in most pairs: its accuracy is 0 ")
    assert result.items()["delta_sum"].is_monotonic_increasing
    same = interp.score(tiny.model(), [{"clean": pair.clean, "corrupt": pair.clean} for pair in IOI[:8]])
    assert "prefers neither sentence" in same.finding()


def test_a_foil_counts_in_the_score_and_the_gap_is_that_of_a_sweep():
    scored, patched = interp.score(tiny.model(), IOI[:6]), interp.patch(tiny.model(), IOI[:6], "head.1.1").table
    row = leading(scored)
    assert row["margin"] == pytest.approx(patched["metric_clean"].mean(), abs=1e-4)
    assert row["accuracy"] == pytest.approx((patched["metric_clean"] > 0).mean())
    assert row["gap"] == pytest.approx((patched["metric_clean"] - patched["metric_corrupt"]).mean(), abs=1e-4)


def test_the_strongest_word_pairs_are_those_on_which_the_model_and_people_agree():
    result = interp.similarity(tiny.model(), RATED)
    rows = result._one_cell().set_index("id").loc[result.items()["id"], ["cosine", "human"]]
    agreement = (rows.rank() - rows.rank().mean()).prod(axis=1) * np.sign(leading(result)["spearman"])
    assert agreement.iloc[0] > 0 > agreement.iloc[-1]


def test_a_line_break_is_named_and_attention_on_the_first_token_is_no_finding():
    lens = interp.logit_lens(tiny.model(), "Dan went")
    lens.table["prediction"] = "\n"
    assert "predicts a line break" in lens.finding()
    result = interp.attention(tiny.model(), "Dan went to the store", 0)
    result.table.loc[result.table["key"] == 0, "weight"] = 0.99
    assert leading(result)["other_key"] > 0
    assert "It rests on the first token with 0.99" in result.finding()
    assert result.figure().layout.height < 500


def test_a_report_shows_whole_items_the_sites_found_its_terms_and_what_it_leaves_out(tmp_path):
    rows = [pair.record() | {"clean": pair.clean + "  to", "corrupt": pair.corrupt + "  to"} for pair in IOI[:4]]
    interp.score(tiny.model(), rows, out=tmp_path / "runs" / "prompts")
    found = interp.localize(tiny.model(), DIALOGUES[:4], "head", k=2, out=tmp_path / "runs" / "sites")
    (shutil.copytree(tmp_path / "runs" / "prompts", tmp_path / "runs" / "lost") / "meta.json").unlink()
    (tmp_path / "runs" / "link").symlink_to(shutil.copytree(tmp_path / "runs" / "prompts", tmp_path / "elsewhere"))
    page = interp.report(tmp_path / "runs").read_text("utf-8")
    cells = re.findall(r"<td><bdi>(.*?)</bdi>", page)
    assert {rows[0]["clean"], rows[0]["answer"], rows[0]["foil"], ", ".join(found.table["sites"][0])} <= set(cells)
    assert sum(pair.followup.replace("'", "&#39;") in cells for pair in DIALOGUES[:4]) == 4
    for text in ("Does the model notice the difference?", "<dt>gap</dt>", "The sites of the finding", "link is a link"):
        assert text in page
    assert "lost holds no saved result: its meta.json is missing" in page
