import json

import pandas as pd
import pytest

import interp
from interp import InputError, read_pairs, read_prompts

PROMPT = {"clean": "After Nora and Paul left, Paul wrote to", "answer": "Nora"}
FACT = {"prompt": "{} is in", "subject": "Big Ben", "answer": "London"}
READING = [
    {"Good": "The keys are here.", "Bad": "The keys is here.", "Question": "Are they lost?", "Answer": 0},
    {"Good": "The dogs bark.", "Bad": "The dogs barks.", "Question": "Is there noise?", "Answer": 1},
]
SENTENCES = {"clean": "Good", "corrupt": "Bad"}


def reads_back(pairs):
    return read_pairs([pair.record() for pair in pairs]) == pairs == read_pairs(pairs.to_frame())


@pytest.mark.parametrize("name", ["wrong_answers", "Wrong Answer"])
def test_wrong_answers_are_the_foil(name):
    [pair] = read_pairs([{"prompt": PROMPT["clean"], "answers": [" Nora"], name: [" Paul"]}])
    assert (pair.answers, pair.foils, pair.read_as[name]) == (("Nora",), ("Paul",), "foil")
    assert read_prompts([FACT | {name: "Paris"}])[0].foil == "Paris"


@pytest.mark.parametrize(
    "name",
    [
        *("incorrect", "Distractor", "distractors", "incorrectAnswer", "foil_word", "wrong", "target_false", "answer2"),
        *("ungrammatical", "lure", "negative"),
    ],
)
@pytest.mark.parametrize(("read", "row"), [(read_pairs, PROMPT), (read_prompts, FACT)])
def test_a_column_named_like_a_foil_must_be_mapped_or_left_out(read, row, name):
    rows = [row | {name: "Paul"}]
    with pytest.raises(InputError, match=rf'"{name}" is named like one.*"foil": "{name}".*"foil": None'):
        read(rows)
    assert read(rows, columns={"foil": name})[0].foil == "Paul"
    assert read(rows, columns={name: None}) == (alone := read(rows, columns={"foil": None}))
    assert (alone[0].foil, alone[0].unused, alone[0].extra) == (None, (name,), {f"file_{name}": "Paul"})
    assert read([alone[0].record()])[0].foil is None


@pytest.mark.parametrize(
    "cells",
    [
        {"distractor_number": "plural"},
        {"n_distractors": 2},
        {"word2": "Paul"},
        {"incorrect": ""},
        {"correct": "yes"},
        {"ungrammatical": 0},
        {"contrast": "number"},
    ],
)
def test_other_columns_beside_an_answer_are_carried_along(cells):
    assert list(read_pairs([PROMPT | cells])[0].extra) == list(cells)


def test_a_distractor_is_no_doubt_beside_a_foil_or_in_sentences():
    assert read_pairs([PROMPT | {"foil": "Paul", "distractor": "Tom"}])[0].foil == "Paul"
    assert read_pairs([{"clean": "a", "corrupt": "b", "distractor": "plural"}])[0].kind == "sentence"


def test_prompts_whose_answers_have_other_names_are_not_scored_as_sentences():
    rows = [{"clean": "a", "corrupted": "b", "correct_idx": 5, "incorrect_idx": 6}]
    with pytest.raises(InputError, match='"answer_ids": "correct_idx", "foil_ids": "incorrect_idx"'):
        read_pairs(rows)
    with pytest.raises(InputError, match='"foil_ids": "incorrect_idx"'):
        read_pairs(rows, columns={"answer_ids": "correct_idx"})
    assert read_pairs(rows, columns={"answer_ids": "correct_idx", "foil_ids": "incorrect_idx"})[0].foil_ids == ((6,),)
    assert reads_back(read_pairs(rows, columns={"answer": None}))


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame(READING),
        pd.DataFrame(READING).drop(columns="Question"),
        pd.DataFrame(READING).assign(Answer=["The keys", "The dogs"]),
        pd.DataFrame(READING).assign(Answer=["keys", "dogs"]).rename(columns={"Question": "Frage"}),
        pd.DataFrame(READING).drop(columns="Question").assign(CompQ="What was it", Answer=["keys", "dogs"]),
        pd.DataFrame(READING).drop(columns="Question").assign(Answer=["F", "J"]),
        pd.DataFrame(READING).assign(Good=["The keys are here", "The dogs bark"], Answer=["Y", "N"]),
    ],
)
def test_the_key_to_a_question_is_not_scored_after_the_sentence(frame):
    with pytest.raises(InputError, match=r'"answer": None.*"answer": "Answer"'):
        read_pairs(frame, columns=SENTENCES)
    sentences = read_pairs(frame, columns=SENTENCES | {"answer": None})
    prompts = read_pairs(frame, columns=SENTENCES | {"answer": "Answer"})
    assert (sentences[0].kind, prompts[0].kind) == ("sentence", "prompt")
    assert "Answer" in sentences[0].unused
    assert reads_back(sentences) and reads_back(prompts)


@pytest.mark.parametrize(
    "row",
    [
        {"Good": "The keys", "Bad": "The key", "answer": "are"},
        {"Good": "Is ice cold? Say yes or no.", "Bad": "Is ice hot?", "question": "Is ice cold?", "answer": "yes"},
        {"Good": "Rome is in", "Bad": "Bonn is in", "question": "Where is Rome?", "answer": "Italy"},
    ],
)
def test_an_answer_that_goes_on_from_a_mapped_prompt_is_read(row):
    assert read_pairs([row], columns=SENTENCES)[0].answer == row["answer"]


def test_none_leaves_out_a_column_under_any_of_its_names():
    rows = [{"sentence_good": "a", "sentence_bad": "b", "Group": "list 1", "s.clean": "a", "s.corrupt": "b"}]
    pairs = read_pairs(rows, columns=dict.fromkeys(["corrupt", "group", "s.clean", "s.corrupt"]))
    assert (pairs[0].single, pairs[0].group, pairs[0].spans) == (True, "1", {})
    assert reads_back(pairs)
    design = [{"item": 1, "noun": "Dogs", "gloss": "Hunde", "verb": "bark."}]
    assert interp.read_regions(design, columns={"gloss": None})[0].text == "Dogs bark."


@pytest.mark.parametrize(("name", "message"), [("clean", "which is needed"), ("anwser", 'no column "anwser"')])
def test_leaving_out_what_is_needed_or_absent_is_refused(name, message):
    with pytest.raises(InputError, match=message):
        read_pairs([PROMPT], columns={name: None})


@pytest.mark.parametrize(
    ("rows", "columns", "role", "column"),
    [
        ([{"prompt": "The keys", "corrupted_prompt": "The key"}], {}, "corrupt", "corrupted_prompt"),
        ([{"text": "The keys are", "prompt": "The keys"}], {}, "clean", "text"),
        ([{"sentence_good": "a b", "sentence_bad": "a c", "x": "a"}], {"clean": "x"}, "corrupt", "sentence_bad"),
        ([{"clean": "Hi.", "followup": "Yes?", "system": "Be curt."}], {}, "system_message", "system"),
        ([{"clean": "Hi.", "followup": "Yes?", "history": "Well."}], {}, "context", "history"),
        (
            [{"text": "He ran.", "Context": "neutral"}, {"text": "He sat.", "Context": "neutral"}],
            {},
            "context",
            "Context",
        ),
    ],
)
def test_a_column_with_two_meanings_is_refused_with_a_mapping_that_works(rows, columns, role, column):
    with pytest.raises(InputError, match=f'"{role}": "{column}"'):
        read_pairs(rows, columns=columns)
    pairs = read_pairs(rows, columns=columns | {role: column})
    assert pairs[0].read_as[column] == role
    assert reads_back(pairs)


def test_a_turn_of_one_word_is_a_turn_in_a_file_of_dialogues():
    assert read_pairs([{"context": "Hello", "clean": text} for text in ("Hi.", "Bye.")])[0].context == ("Hello",)


def test_two_columns_of_ratings_are_not_chosen_between():
    rows = [{"rater": "a", "item": 1, "rating": 3, "preference_strength": 5}]
    with pytest.raises(InputError, match='either could be "value"'):
        interp.read_ratings(rows)
    assert interp.read_ratings(rows, columns={"value": "rating"})["value"].tolist() == [3]


def test_the_subject_is_filled_in_whichever_reader_is_used():
    assert read_pairs([FACT]) == read_prompts([FACT])
    with pytest.raises(InputError, match='may stand for the column "subject"'):
        read_pairs([FACT | {"corrupt": "{} is not in"}])
    assert read_pairs([FACT], columns={"subject": None})[0].clean == "{} is in"


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".jsonl", ".json", ".xlsx", ".parquet"])
def test_every_format_tells_which_columns_were_read_and_which_were_not(tmp_path, suffix):
    frame = pd.DataFrame([{"Good": "a", "clean": "b", "corrupted": "c", "System Message": "", "Note": "d"}])
    path = tmp_path / f"pairs{suffix}"
    {
        ".csv": frame.to_csv,
        ".tsv": lambda path: frame.to_csv(path, sep="\t"),
        ".jsonl": lambda path: frame.to_json(path, orient="records", lines=True),
        ".json": frame.to_json,
        ".xlsx": frame.to_excel,
        ".parquet": frame.to_parquet,
    }[suffix](path)
    [pair] = read_pairs(path, columns={"clean": "good"})
    assert pair.read_as == {"Good": "clean", "corrupted": "corrupt"}
    assert set(pair.unused) == {"clean", "Note", "System Message"}


@pytest.mark.parametrize(
    ("prompt", "answer"),
    [
        ("The siege ran from 1741 to 17", ["42", "99"]),
        ("The siege ran from 1741 to 17", 42),
        ("The train leaves at 10:", "30"),
        ("It costs $", "5"),
        ("她喜欢", "猫"),
        ("ꆈꌠ", "ꉙ"),
        ("She is well-", "known"),
        ("That is all", "."),
        ("It is Ann", "'s"),
        ("It ran in 1741 1742 17", "43"),
        ('She said, "', "Hello"),
        ("She said, '", "Hello"),
        ('She said, "Hello', '"'),
        ("The price is €", "5"),
        ("The price is US$", "5"),
        ("Je bois de l'", "eau"),
        ("Il s’", "appelle"),
    ],
)
def test_a_space_that_may_not_be_meant_needs_a_join(prompt, answer, tmp_path):
    rows = [{"clean": prompt, "answer": answer}, PROMPT]
    with pytest.raises(InputError, match=r'row 1 .*join="" for the first or join=" " for the second'):
        read_pairs(rows)
    for join in ("", " "):
        pairs = read_pairs(rows, join=join)
        assert [pair.join for pair in pairs] == [join, join]
        assert reads_back(pairs) and read_pairs(pairs.save(tmp_path / "pairs.csv")) == pairs


def test_the_corrupt_text_the_foil_and_a_traced_prompt_need_a_join_too():
    for row in ({"corrupt": "It was 17", "answer": "42"}, {"clean": "It was 17", "answer": "years", "foil": "42"}):
        with pytest.raises(InputError, match='"It was 1742" or "It was 17 42"'):
            read_pairs([{"clean": "It was"} | row])
    with pytest.raises(InputError, match="join="):
        read_prompts([FACT | {"prompt": "{} was built in 18", "answer": "59"}])


@pytest.mark.parametrize(
    ("prompt", "answer"),
    [
        ("2 + 2 =", "4"),
        ("1, 2, 3,", "4"),
        ("1 2 3 ", "4"),
        ("1 2 3", " 4"),
        ("In 1741", "he"),
        ("[MASK] < 17", "9"),
        ("1 2 3 4", "5"),
        ("Count: 8 9 10", "11"),
        ('She said, "Hello,"', "and"),
        ("She said 'hello'", "and"),
        ("It is the dogs'", "bone"),
        ("It costs 5 €", "per"),
        ("He is 6'2\"", "tall"),
    ],
)
def test_a_space_that_is_clear_needs_none(prompt, answer):
    pairs = read_pairs([{"clean": prompt, "answer": answer}])
    assert pairs[0].join == " " and reads_back(pairs)


def test_a_row_of_json_without_a_join_does_not_lose_its_space(tmp_path):
    rows = [{"clean": "In 17", "answer": "42", "join": ""}, PROMPT]
    (tmp_path / "pairs.json").write_text(json.dumps(rows))
    pairs = read_pairs(tmp_path / "pairs.json")
    assert [pair.join for pair in pairs] == ["", " "]
    assert reads_back(pairs) and read_pairs(pairs.save(tmp_path / "pairs.xlsx")) == pairs


@pytest.mark.parametrize(
    ("clean", "corrupt"),
    [("The key is here.", "*The key are here."), ("?Who did?", "Who did?"), ("The key | is | here", "It | is | here")],
)
def test_a_linguists_mark_is_scored_only_if_a_join_is_given(clean, corrupt):
    rows = [{"clean": clean, "corrupt": corrupt}, {"clean": "a", "corrupt": "b"}]
    with pytest.raises(InputError, match=r'row 1 .*which the model would read.*join=" "'):
        read_pairs(rows)
    pairs = read_pairs(rows, join=" ")
    assert (pairs[0].clean, pairs[0].corrupt) == (clean, corrupt) and reads_back(pairs)


@pytest.mark.parametrize(
    ("clean", "corrupt"),
    [("# Add one", "# Add two"), ("*Never* go.", "Never go."), ("Tea and / or milk", "Tea / milk")],
)
def test_signs_that_belong_to_the_text_are_read(clean, corrupt):
    assert read_pairs([{"clean": clean, "corrupt": corrupt}])[0].clean == clean


@pytest.mark.parametrize("probe", ["Are they lost?", "The keys are lost.", "keys"])
def test_a_probe_after_a_sentence_is_a_question_too(probe):
    with pytest.raises(InputError, match='may answer "probe"'):
        read_pairs([{"clean": "The keys are here.", "corrupt": "The keys is here.", "probe": probe, "Answer": "Yes"}])


@pytest.mark.parametrize(
    "source",
    [
        [{"clean": "The keys to the cabinet", "answer": "are", "foil": "*is"}],
        [{"clean": "The keys that are", "corrupt": "The keys that *is", "answer": "here"}],
        [{"clean": "The keys / to the cabinet /", "answer": "are", "foil": "is"}],
        [{"clean": "The keys are here.", "corrupt": "The keys *is here."}],
        [{"clean": "The keys / are here.", "corrupt": "The keys / is here."}],
        [{"clean": "The keys | are here.", "corrupt": "The keys | is here."}],
        [{"clean": "?The keys are here.", "corrupt": "*The keys is here."}],
        [{"clean": "*The key are here.", "corrupt": "*The keys is here."}],
        [{"clean": "(1a) The keys are here.", "corrupt": "(1b) *The keys is here."}],
        [{"clean": "a. The dog ate.", "corrupt": "b. #The rock ate."}],
        ["The keys are here.", "*The keys is here."],
        [f"Filler number {number}." for number in range(50)] + ["*The keys is here."],
        ["The key / to the / cabinet"],
    ],
)
def test_a_mark_is_refused_wherever_it_stands(source):
    with pytest.raises(InputError, match=r'which the model would read.*read_pairs and join=" "'):
        read_pairs(source)
    assert reads_back(read_pairs(source, join=" "))


def test_a_traced_prompt_may_have_any_subject_but_no_starred_foil():
    for subject in ("*NSYNC", "Hot / Cold"):
        assert "join" not in read_prompts([FACT | {"subject": subject}])[0].record()
    with pytest.raises(InputError, match="which the model would read"):
        read_prompts([FACT | {"foil": "*Paris"}])


@pytest.mark.parametrize(
    ("prompt", "answer", "foil"),
    [
        ("def f(self,", "*args", "x"),
        ("int *p = a /", "b", "c"),
        ("cat notes.txt | grep", "foo", "bar"),
        ("# Add the two", "numbers", "#dogs"),
        ("English: dog | French:", "chien", "chat"),
        ("France | Paris | Italy |", "Rome", "Bonn"),
        ("The ratio of a / b is", "large", "small"),
        ("What is 6 / 3? It is", "two", "three"),
        ("Go to /home and", "wait", "run"),
    ],
)
def test_code_sums_and_examples_are_read_as_prompts(prompt, answer, foil):
    assert "join" not in read_pairs([{"clean": prompt, "answer": answer, "foil": foil}])[0].record()
