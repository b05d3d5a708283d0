"""What is scored for a file is what plain transformers gives for the texts that its author meant."""

import json
import math

import pandas as pd
import pytest

import interp
from tests import loops, tiny


def logprob(before, text):
    """The log-probability of `text`, which goes straight after `before`."""
    start, whole = loops.encode("gpt2", before), loops.encode("gpt2", before + text)
    assert whole[: len(start)] == start
    return pytest.approx(float(loops.logprob("gpt2", start, whole[len(start) :])), abs=1e-3)


def scores(source):
    return interp.score(tiny.model(), source).table.set_index("span")


def test_wrong_answers_are_scored_as_the_foil():
    table = scores([{"prompt": "Dan and Mary went to", "answers": [" Mary"], "wrong_answers": [" Dan"]}])
    assert table["logp_clean"]["answer"] == logprob("Dan and Mary went to", " Mary")
    assert table["logp_clean"]["foil"] == logprob("Dan and Mary went to", " Dan")


@pytest.mark.parametrize("join", ["", " "])
def test_digits_are_joined_as_asked(join):
    table = scores(interp.read_pairs([{"clean": "Dan went in 17", "answer": 42}], join=join))
    assert table["logp_clean"]["answer"] == logprob("Dan went in 17", f"{join}42")


def test_sentences_are_scored_whole_once_the_key_to_their_question_is_left_out():
    rows = [{"Good": "Dan went.", "Bad": "Dan gave.", "Question": "Did he go?", "Answer": 1}]
    table = scores(interp.read_pairs(rows, columns={"clean": "Good", "corrupt": "Bad", "answer": None}))
    assert "answer" not in table.index
    assert table["logp_corrupt"]["full"] == logprob("", "Dan gave.")


def test_texts_beside_other_columns_are_scored_alone_once_the_corrupt_text_is_left_out():
    texts = interp.read_pairs([{"text": "Dan went.", "label": "short"}], columns={"corrupt": None})
    assert scores(texts)["logp_clean"]["full"] == logprob("", "Dan went.")


def test_a_json_list_of_strings_is_scored_as_texts(tmp_path):
    (tmp_path / "texts.json").write_text(json.dumps(["Dan went to Mary."]))
    assert scores(tmp_path / "texts.json")["logp_clean"]["full"] == logprob("", "Dan went to Mary.")


def test_a_prompt_is_scored_with_its_subject_in_place_of_the_braces():
    table = scores([{"prompt": "{} went to", "subject": "Dan", "answer": "Mary"}])
    assert table["logp_clean"]["answer"] == logprob("Dan went to", " Mary")


def test_a_region_that_is_merged_down_is_the_context_of_every_condition(tmp_path):
    design = pd.DataFrame({"item": 1, "subject": "Dan", "condition": ["a", "b"], "verb": ["went", "gave"]})
    design.set_index(["item", "subject", "condition"]).to_excel(tmp_path / "design.xlsx", merge_cells=True)
    table = interp.surprisal(tiny.model(), tmp_path / "design.xlsx").table.set_index(["condition", "region"])
    assert -table["surprisal"]["b", "verb"] * math.log(2) == logprob("Dan", " gave")


def test_an_answer_beside_one_text_is_not_given_a_doubtful_space():
    with pytest.raises(interp.InputError, match='For a space, write answer=" 42"'):
        interp.logit_lens(tiny.model(), "Dan went in 17", answer="42")
    assert len(interp.logit_lens(tiny.model(), "Dan went in 17", answer=" 42").table)
