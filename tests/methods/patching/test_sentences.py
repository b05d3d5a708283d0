"""A sweep with a cell for each sentence."""

from itertools import pairwise
from unittest import mock

import numpy as np
import pytest
import torch

import interp
from interp.edits.sentences import sentence_starts
from tests import loops, tiny
from tests.engine.test_replay import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:The mean gap")
STEPS = ["Dr. Dan went to the store.", " Kevin gave 3.5\n", "Then Laura gave"]
ITEMS = [
    {"id": "three", "clean": "".join(STEPS), "answer": "to", "foil": "a"},
    {"id": "two", "clean": "Dan went. Kevin gave", "answer": "to", "foil": "a"},
]
PAIRS = [
    {"clean": f"{a} went home. Dan and {a} gave", "corrupt": f"{b} went home. Dan and {b} gave", "answer": "to"}
    for a, b in (("Kevin", "Zoë"), ("Laura", "Kevin"))
]


@pytest.mark.parametrize(
    "divided",
    [
        "Dr. Lee paid 3.5 dollars. |Was it enough? |No! |It was 4. |x is 2.",
        'She said "Go." |"Why?" he asked... and left (at last.) |Fine.',
        "Steps:\n|1. Add them, e.g. 2 and 3\r\n\n  |2. See Fig. 4 and No. 7. |Stop",
        "J. K. Rowling met John F. Kennedy in the U.S. Army. |The answer is B. |So we stop etc. |Then go.",
        "他来了。|她走了\uff01|好",
        "One sentence.  ",
    ],
)
def test_where_sentences_end(divided):
    text = divided.replace("|", "")
    assert [text[start:end] for start, end in pairwise([*sentence_starts(text), None])] == divided.split("|")


def tokens_of(sentence):
    first, after = (len(loops.encode("gpt2", "".join(STEPS[:count]))) for count in (sentence - 1, sentence))
    return torch.arange(first, after)


@pytest.mark.parametrize("engine", ["auto", "plain"])
def test_each_sentences_tokens_are_edited_together(engine):
    result = interp.sweep(
        tiny.model("gpt2", engine), ITEMS, ["embed", "mlp_out"], layers=0, at="sentences", replace_with="zero"
    )
    table = result.table
    assert table.groupby("id", sort=False)["sentence"].agg(list).tolist() == [[1, 2, 3] * 2, [1, 2] * 2]
    for row in table[table["id"] == "three"].itertuples():
        assert row.sentence_text == STEPS[row.sentence - 1].strip()
        zeroed = {(row.site, 0): lambda x, row=row: x.index_fill(0, tokens_of(row.sentence), 0)}
        assert_close(row.metric_patched, loops.difference("gpt2", interp.read_pairs(ITEMS)[0], "clean", zeroed))


def test_each_sentence_of_keys_is_hidden_from_the_queries():
    options = {"layers": 1, "keys": "sentences", "replace_with": "zero"}
    table = interp.sweep(tiny.model(), ITEMS[:1], "pattern", at="sentences", **options).table
    cells = table[table["unit"] == 2]
    assert cells[["sentence", "key_sentence"]].to_numpy().tolist() == [[1, 1], [2, 1], [2, 2], [3, 1], [3, 2], [3, 3]]
    for row in cells.itertuples():

        def hidden(pattern, row=row):
            pattern = pattern.clone()
            pattern[tokens_of(row.sentence)[:, None], 2, tokens_of(row.key_sentence)] = 0
            return pattern / pattern.sum(-1, keepdim=True)

        expected = loops.difference("gpt2", interp.read_pairs(ITEMS)[0], "clean", {("pattern", 1): hidden})
        assert_close(row.metric_patched, expected)


@pytest.mark.parametrize(
    ("site", "swept", "options"),
    [
        ("head", "at", {"method": "relevance", "verify": 100}),
        ("resid_pre", "at", {"replace_with": "mean", "window": 2}),
        ("resid_pre", "at", {"basis": np.eye(32)[:2], "verify": 100, "method": "integrated", "steps": 2}),
        ("pattern", "keys", {"at": "last", "replace_with": "zero"}),
        ("pattern", "keys", {"at": "each", "method": "attribution"}),
    ],
)
@pytest.mark.slow
def test_a_sentences_rows_equal_the_sweep_of_that_sentence_alone(site, swept, options):
    with mock.patch("interp.methods.patching.grid_job.ROWS_PER_PART", 50):
        table = interp.sweep(tiny.model(), PAIRS, site, layers=1, **options, **{swept: "sentences"}).table
    alone = interp.sweep(tiny.model(), PAIRS, site, layers=1, **options, **{swept: "sentence2"}).table
    rows = table[table["sentence" if swept == "at" else "key_sentence"] == 2]
    values = [name for name in ("effect", "exact_effect") if name in alone]
    assert alone["effect"].abs().max() > 1e-3
    assert_close(rows[values], alone[values])


@pytest.mark.slow
def test_the_finding_and_the_figure_show_the_sentence(tmp_path):
    interp.sweep(tiny.model(), ITEMS, "head", at="sentences", replace_with="zero", out=tmp_path / "swept")
    result = interp.open_result(tmp_path / "swept")
    summary = result.summary()
    lead = summary.loc[summary[summary["n"] == 2]["effect"].abs().idxmax()]
    assert f'at sentence {lead["sentence"]} ("{STEPS[lead["sentence"] - 1].strip()}", in the first' in result.finding()
    (heatmap,) = result.figure().data
    assert heatmap.y == ("1. Dr. Dan went to the store.", "2. Kevin gave 3.5", "3. Then Laura gave (n = 1)")
    assert heatmap.z[lead["sentence"] - 1][lead["layer"]] == lead["effect"]
    assert result.summary(by="sentence")["sentence_text"].tolist() == [step.strip() for step in STEPS]
    compared = interp.compare(result, result)
    assert "sentence" in compared.finding()
    assert compared.figure().data[0].y == heatmap.y


def test_the_bos_of_token_ids_is_in_no_sentence():
    ids = loops.encode("gpt2", ITEMS[1]["clean"])
    table = interp.sweep(tiny.model(), [ids], "embed", at="sentences", replace_with="zero", metric="kl").table
    assert table["sentence_text"].tolist() == ["Dan went.", "Kevin gave"]


def test_a_users_own_column_or_span_of_that_name_stays_theirs():
    items = [item | {"sentence": "a", "sentences.clean": "went", "sentences.corrupt": "went"} for item in PAIRS]
    result = interp.sweep(tiny.model(), items, "mlp_out", at="sentences")
    assert result.input_columns == ["sentence"]
    assert len(result.summary()) == 3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: interp.patch(model, PAIRS, "mlp_out.0", at="sentences"), "only sweep makes a cell of each"),
        (lambda model: interp.patch(model, PAIRS, "mlp_out.0", at="sentence3"), 'there is no "sentence3"'),
        (lambda model: interp.sweep(model, ITEMS, at="sentences", replace_with="mean"), "it has 2 sentences and the"),
        (
            lambda model: interp.sweep(model, [ITEMS[1] | {"corrupt": "Dan gave"}], at="sentences"),
            "has 2 sentences and the corrupt text 1",
        ),
    ],
)
def test_sentences_that_are_not_there_are_refused(call, message):
    with pytest.raises(interp.InputError, match=message):
        call(tiny.model())


def test_a_chats_sentences_are_those_of_its_turns_and_its_prefill():
    turns = [{"role": role, "content": text} for role, text in [("user", "Hi"), ("assistant", "Yes? Go on")]]
    chat = interp.chat([[*turns, {"role": "user", "content": "Who went? Dan"}]], prefill="Kevin went.\nSo it is")
    options = {"layers": 0, "at": "sentences", "replace_with": "zero", "metric": "kl"}
    table = interp.sweep(tiny.model("llama"), chat, "embed", **options).table
    assert table["sentence_text"].tolist() == ["Hi", "Yes?", "Go on", "Who went?", "Dan", "Kevin went.", "So it is"]
    assert (table["metric_patched"] > 1e-6).all()


def test_prefills_that_start_at_different_sentences_are_warned_of():
    def sweep(*requests):
        items = interp.chat([{"clean": text, "answer": "to"} for text in requests], prefill="Dan went. He gave")
        return interp.sweep(tiny.model("llama"), items, "embed", at="sentences", replace_with="zero")

    assert sweep("Go on.", "Say more.").summary()["n"].tolist() == [2, 2, 2]
    with pytest.warns(interp.InterpWarning, match="row 2.*starts at sentence 3, and that of item 1 at sentence 2"):
        sweep("Go on.", "Hello. Say more.")


def test_a_sweep_of_one_item_claims_no_interval_or_test():
    paragraph = interp.sweep(tiny.model(), ITEMS[:1], "embed", at="sentences", replace_with="zero").paragraph()
    assert paragraph.endswith("There was one item, so there is no interval or test.")
    assert "Student" not in paragraph
