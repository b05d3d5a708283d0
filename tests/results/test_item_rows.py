import pytest
from typer.testing import CliRunner

import interp
from interp.cli import app
from tests import tiny
from tests.items import WORDS

SPANS = {"who.clean": "Dan", "who.corrupt": "Mary"}
PROMPTS = [
    {"id": "a", "group": "g", "clean": "Dan went", "corrupt": "Mary went", "answer": ["to", "in"], "join": " "},
    {"id": "b", "group": "g", "clean": "=Dan gave", "corrupt": "=Mary gave", "answer": "s", "join": ""},
    {"id": "c", "group": "h", "clean": "Dan gave 1", "corrupt": "Mary gave 1", "answer": "2", "join": " "},
]
TURNS = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": 'Hi, "Dan".'}]
DIALOGUES = [
    {"group": "g", "context": context, "clean": "Dan went", "corrupt": "Mary went", "followup": "Yes."}
    for context in (TURNS, [])
]


@pytest.fixture
def exported(tmp_path):
    def exported(result):
        folder, file = result.save(tmp_path / "result"), tmp_path / "items.csv"
        assert CliRunner().invoke(app, ["table", str(folder), "items", "--csv", str(file)]).exit_code == 0
        return file

    return exported


def records(items, without=()):
    return {item.id: {name: cell for name, cell in item.record().items() if name not in without} for item in items}


@pytest.mark.parametrize("rows", [PROMPTS, DIALOGUES])
def test_exported_pairs_read_back_as_the_same_items_with_their_values(exported, rows):
    pairs = interp.read_pairs([row | SPANS | {"note": "007"} for row in rows])
    result = interp.patch(tiny.model(), pairs, "mlp_out.0", at="who")
    again = interp.read_pairs(exported(result))
    assert records(again, without=["effect"]) == records(pairs)
    assert [(pair.id, float(pair.extra["effect"])) for pair in again] == [
        (row.id, row.effect) for row in result.items().itertuples()
    ]


def test_an_input_column_named_like_the_value_is_kept(exported):
    result = interp.patch(tiny.model(), [PROMPTS[0] | {"effect": "large"}], "mlp_out.0")
    assert interp.read_pairs(exported(result))[0].extra["input_effect"] == "large"


def test_exported_word_pairs_read_back_as_the_same_items(exported):
    result = interp.similarity(tiny.model(), WORDS[:4])
    assert records(interp.read_word_pairs(exported(result)), without=["cosine"]) == records(WORDS[:4])


def test_an_exported_design_reads_back_with_its_regions(exported):
    design = interp.datasets.garden_paths()[:8]
    again = interp.read_regions(exported(interp.surprisal(tiny.model(), design)))
    assert [(text.id, text.group, text.text, text.regions) for text in again] == [
        (text.id, text.group, text.text, text.regions) for text in design
    ]


def test_a_combined_result_exports_the_items_that_it_shows(exported):
    parts = {row["id"]: interp.patch(tiny.model(), [row | {"id": "1"}], "mlp_out.0") for row in PROMPTS}
    combined = interp.combine(parts, by="source")
    [pair] = interp.read_pairs(exported(combined))
    assert pair.clean == combined.items()["clean"][0] == parts[pair.extra["source"]].items()["clean"][0]
