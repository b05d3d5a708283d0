import json

import pandas as pd
import pytest

import interp
from interp.errors import InputError, InterpWarning
from interp.stimuli.pair_files import read_pairs, read_prompts

SIDES = {"clean": "The keys are here", "corrupt": "The key are here"}


def one(**cells):
    return read_pairs([SIDES | cells])[0]


def test_the_columns_decide_the_kind():
    kinds = [one().kind, one(answer="a").kind, one(followup="Yes.").kind, one(context="").kind]
    assert kinds == ["sentence", "prompt", "dialogue", "dialogue"]


def test_ids_count_the_data_rows_and_groups_default_to_them():
    pairs = read_pairs([SIDES, {"clean": "", "corrupt": None}, SIDES])
    assert [(pair.id, pair.group) for pair in pairs] == [("1", "1"), ("2", "2")]
    assert pairs[1].where == "the list, row 2 (id 2)"


@pytest.mark.parametrize("names", [("w_word", "wo_word"), ("sentence_good", "sentence_bad"), ("clean", "corrupted")])
def test_other_names_in_use_are_accepted(names):
    assert read_pairs([dict(zip(names, SIDES.values(), strict=True))])[0] == one()


@pytest.mark.parametrize("columns", [{"clean": "good", "corrupt": "b.x"}, {"good": "clean", "b.x": "corrupt"}])
def test_columns_map_in_either_direction_and_into_nested_json(columns):
    assert read_pairs([{"Good": SIDES["clean"], "b": {"x": SIDES["corrupt"]}}], columns=columns)[0] == one()


def test_columns_can_swap_the_sides():
    [pair] = read_pairs([SIDES], columns={"clean": "corrupt", "corrupt": "clean"})
    assert (pair.corrupt, pair.clean) == tuple(SIDES.values())


def test_a_column_displaced_by_a_mapping_is_kept():
    [pair] = read_pairs([SIDES | {"better": "A"}], columns={"clean": "better"})
    assert (pair.clean, pair.extra) == ("A", {"file_clean": SIDES["clean"]})


@pytest.mark.parametrize(
    ("columns", "message"), [({"group": "topic"}, 'no column "topic"'), ({"a": "b"}, "neither is one of")]
)
def test_a_mapping_that_matches_nothing_is_refused(columns, message):
    with pytest.raises(InputError, match=message):
        read_pairs([SIDES], columns=columns)


@pytest.mark.parametrize("context", [" Hi __eou__ __eou__Yes? __eou__", ["Hi ", "", "Yes?"], '["Hi", "Yes?"]'])
def test_turns_are_stripped_and_empty_ones_dropped(context):
    pair = one(context=context, clean=" a ", followup=" Ok. ")
    assert (pair.context, pair.clean, pair.followup) == (("Hi", "Yes?"), "a", "Ok.")


@pytest.mark.parametrize("answer", [[" a", 7], '["a", 7]', "['a', '7']"])
def test_answers_may_be_lists(answer):
    pair = one(answer=answer, foil=" [b] ")
    assert (pair.answers, pair.answer, pair.foils) == (("a", "7"), "a", ("[b]",))


def test_texts_stay_as_typed_and_so_do_answers_with_another_join():
    [pair] = read_pairs([{"clean": " a ", "corrupt": "b\n", "answer": " 07"}], join="")
    assert (pair.clean, pair.corrupt, pair.answer, pair.foil, pair.join) == (" a ", "b\n", " 07", None, "")


def test_every_pair_has_every_extra_column():
    pairs = read_pairs([SIDES | {"UID": 3}, SIDES | {"tags": ["a"]}])
    assert [pair.extra for pair in pairs] == [{"UID": "3", "tags": ""}, {"UID": "", "tags": '["a"]'}]


def test_named_spans_come_from_a_column_for_each_side():
    pair = one(**{"subject.clean": "keys", "subject.Corrupt": " key"})
    assert (pair.spans, pair.extra) == ({"subject": ("keys", "key")}, {})


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"id": "x", "corrupt": " "}, r'row 1 \(id x\): "corrupt" is empty'),
        ({"id": ""}, '"id" is empty'),
        ({"clean": ["a"]}, "is a list"),
        ({"followup": ""}, '"followup" is empty'),
        ({"answer": "a", "foil": ""}, '"foil" is empty'),
        ({"answer": []}, '"answer" is empty'),
        ({"answer": ["a", " a"]}, "twice"),
        ({"foil": "a"}, 'no "answer"'),
        ({"answer": "a", "followup": "b"}, 'both "answer"'),
        ({"s.clean": "keys"}, 'no column "s.corrupt"'),
        ({"s.clean": "keys", "s.corrupt": "keys"}, "not in the corrupt text. Set s.corrupt"),
        ({"s.clean": "re", "s.corrupt": "key"}, "2 times. Lengthen s.clean"),
        ({"edit.clean": "keys", "edit.corrupt": "key"}, "already has a meaning"),
    ],
)
def test_a_bad_row_is_refused_with_its_cause(cells, message):
    with pytest.raises(InputError, match=message):
        one(**cells)


def test_a_duplicate_id_names_both_rows():
    with pytest.raises(InputError, match='row 2: duplicate id "a", which row 1'):
        read_pairs(pd.DataFrame([SIDES | {"id": "a"}, SIDES | {"id": "a "}]))


def test_identical_sides_warn():
    with pytest.warns(InterpWarning, match=r"\(id 1\): clean and corrupt are identical"):
        one(corrupt=SIDES["clean"])


@pytest.mark.filterwarnings("error")
def test_counterfact_and_known_facts_read_as_published(tmp_path):
    rewrite = {"prompt": "{} is in", "subject": "Big Ben", "target_true": {"str": "London", "id": "Q84"}}
    known = {"known_id": 4, "subject": "Big Ben", "attribute": "London", "prompt": "Big Ben is in"}
    for record in ({"case_id": 4, "requested_rewrite": rewrite, "paraphrase_prompts": ["a"]}, known):
        (tmp_path / "facts.json").write_text(json.dumps([record]))
        [pair] = read_prompts(tmp_path / "facts.json")
        assert (pair.id, pair.kind, pair.answers) == ("4", "prompt", ("London",))
        assert pair.clean == pair.corrupt == "Big Ben is in"
        assert pair.spans == {"subject": ("Big Ben", "Big Ben")}


def test_a_subject_must_be_found_at_its_place():
    def read(prompt):
        return read_prompts([{"prompt": prompt, "subject": "York", "answer": "England"}])

    with pytest.raises(InputError, match="not in the prompt"):
        read("It is in")
    with pytest.raises(InputError, match="Lengthen"):
        read("Unlike New York, {} is in")
    with pytest.warns(InterpWarning, match="first place is used"):
        read("{}, unlike New York, is in")


def test_a_misspelt_corrupt_column_is_not_taken_for_single_texts():
    with pytest.raises(interp.InputError, match='no column "corrupt"'):
        interp.read_pairs([{"clean": "a b", "corupt": "a c", "answer": "d"}])
    assert interp.read_pairs([{"clean": "a b", "correct": "yes"}])[0].single


def test_one_column_may_be_mapped_twice():
    columns = {"clean": "line", "corrupt": "line", "who.clean": "name", "who.corrupt": "name"}
    (pair,) = interp.read_pairs([{"line": "Ann ran", "name": "Ann"}], columns=columns)
    assert (pair.clean, pair.corrupt, pair.spans, pair.single) == ("Ann ran", "Ann ran", {"who": ("Ann", "Ann")}, True)


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".jsonl", ".xlsx"])
def test_single_texts_and_ids_read_back_equal(tmp_path, suffix):
    rows = [
        {"clean_ids": [5, 6], "answer_ids": 7, "foil_ids": [[8, 9], [1]]},
        {"clean_ids": "5,6, 7", "answer_ids": "[1 2]", "foil_ids": 3.0},
    ]
    pairs = interp.read_pairs(rows)
    assert [(pair.clean_ids, pair.answer_ids) for pair in pairs] == [((5, 6), ((7,),)), ((5, 6, 7), ((1,), (2,)))]
    assert interp.read_pairs(pairs.save(tmp_path / f"ids{suffix}")) == pairs


@pytest.mark.parametrize("cell", ["", "1.5", "-3", "[1, 2, ...]", "12,345", "12\xa0345", "[4, 4]", "the"])
def test_ids_that_could_be_misread_are_refused(cell):
    with pytest.raises(interp.InputError, match="answer_ids"):
        interp.read_pairs([{"clean": "a", "answer_ids": cell}])


def test_a_text_is_read_in_place_of_its_ids_unless_those_are_asked_for():
    rows = [{"clean": "a", "answer": "b", "answer_ids": 7}]
    with pytest.warns(interp.InterpWarning, match="the text is read"):
        assert interp.read_pairs(rows)[0].answer_ids == ()
    assert interp.read_pairs(rows, columns={"answer_ids": "answer_ids"})[0].answer_ids == ((7,),)
