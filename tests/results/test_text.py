"""In a table for a paper, a user's text stays text."""

import pandas as pd
import pytest

import interp


def latex_rows(*cells):
    return interp.to_latex(pd.DataFrame({"text": cells})).splitlines()[4:-2]


def test_a_star_or_a_bracket_that_starts_a_row_does_not_join_the_line_break_before_it():
    assert latex_rows("The key is", "*The key are", "[sic]") == [
        r"The key is \\",
        r"{*}The key are \\",
        r"{[}sic{]} \\",
    ]


def test_latex_does_not_merge_characters_into_dashes_or_quotation_marks():
    assert latex_rows("a---b", "''c", "!`") == [r"a-{}-{}-b \\", r"'{}'c \\", r"!\textasciigrave{} \\"]


@pytest.mark.parametrize("line_break", ["\n", "\r", "\r\n", "\v", "\f", "\x85", "\u2028", "\u2029"])
def test_no_line_break_breaks_a_row_or_a_header(line_break):
    table = pd.DataFrame({f"a{line_break}b": [f"c{line_break}d"]})
    assert interp.to_markdown(table).splitlines() == ["| a↵b |", "| --- |", "| c↵d |"]
    assert latex_rows(f"c{line_break}d") == [r"c\ensuremath{\hookleftarrow}d \\"]


def test_a_control_character_is_shown_by_its_code():
    assert interp.to_markdown(pd.DataFrame({"text": ["a\x1bb"]})).splitlines()[2] == r"| a\\x1bb |"


def test_a_column_that_is_only_named_like_the_end_of_an_interval_is_shown():
    table = pd.DataFrame({"pitch": [1.5], "pitch_low": [0.5], "word": ["a"], "word_high": ["b"]})
    assert interp.to_markdown(table).splitlines()[::2] == [
        "| pitch | pitch_low | word | word_high |",
        "| 1.5 | 0.5 | a | b |",
    ]


def test_the_labels_of_a_grouped_table_are_shown():
    table = pd.DataFrame({"word": ["just", "only"], "effect": [1.0, 2.0]}).groupby("word").mean()
    assert interp.to_markdown(table).splitlines()[2] == "| just | 1 |"
    assert r"only & 2 \\" in interp.to_latex(table)
