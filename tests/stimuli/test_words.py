import json
import re

import pytest

from interp.errors import InputError
from interp.stimuli.words import read_word_pairs

ROW = {"word": "Cup", "first": "The cupboard holds a cup.", "second": "CUP final"}
WIC = 'carry\tV\t2-1\tWe can carry it .\tSound carries .\ngo\tV\t2-1\t" He went home .\tWe go " far " .\n'


def one(**cells):
    return read_word_pairs([ROW | cells])[0]


def forms(pair):
    return pair.first[slice(*pair.first_span)], pair.second[slice(*pair.second_span)]


def test_the_word_is_found_whole_and_in_any_case():
    pair = one()
    assert (pair.first_span, pair.second_span, pair.group) == ((21, 24), (0, 3), "cup")
    assert (pair.human, pair.same) == (None, None)


@pytest.mark.parametrize(
    ("word", "sentence", "span"),
    [
        ("War and Peace", "I read War and Peace.", (7, 20)),
        ("caf\u00e9", "A cafe\u0301 shut.", (2, 7)),
        ("银行", "这家银行关门了", (2, 4)),
    ],
)
def test_phrases_accents_and_unspaced_scripts_are_found(word, sentence, span):
    assert one(word=word, first=sentence, second=sentence).first_span == span


def test_each_side_may_give_its_form_or_index():
    pair = one(first="A cup, a (cup).", first_index=3, second="Two cups", second_form="cups")
    assert (pair.first_span, pair.second_span) == ((10, 13), (4, 8))


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"first": "The cupboard"}, r'row 1 \(id 1\): the word "Cup" is not in the first sentence'),
        ({"second": "A cup, a cup"}, "second sentence 2 times.*second_index"),
        ({"second_index": 2}, "has 2 words"),
        ({"second_index": 1}, 'points at "final"'),
        ({"second_index": "-1"}, "whole number"),
        ({"second_start": 1}, "does not start at character 1"),
        ({"same": "maybe"}, "Write T or F"),
        ({"human": "high"}, "not a number"),
    ],
)
def test_a_bad_row_is_refused_with_its_cause(cells, message):
    with pytest.raises(InputError, match=message):
        one(**cells)


def test_raw_c_reads_as_published(tmp_path):
    (tmp_path / "raw-c.csv").write_text(
        "word,sentence1,sentence2,same,ambiguity_type,mean_relatedness,string\n"
        "break,He broke the glass.,He broke the promise.,False,Polysemy,1.25,broke\n"
    )
    [pair] = read_word_pairs(tmp_path / "raw-c.csv")
    assert (forms(pair), pair.word, pair.human, pair.same) == (("broke", "broke"), "break", 1.25, False)
    assert pair.extra == {"ambiguity_type": "Polysemy"}


def test_wic_reads_as_published_with_the_labels_beside_it(tmp_path):
    (tmp_path / "dev.data.txt").write_text(WIC)
    assert [pair.same for pair in read_word_pairs(tmp_path / "dev.data.txt")] == [None, None]
    (tmp_path / "dev.gold.txt").write_text("F\nT\n")
    pairs = read_word_pairs(tmp_path / "dev.data.txt")
    assert [(*forms(pair), pair.same) for pair in pairs] == [("carry", "carries", False), ("went", "go", True)]
    (tmp_path / "short.txt").write_text("F\n")
    with pytest.raises(InputError, match="1 labels for 2 pairs"):
        read_word_pairs(tmp_path / "dev.data.txt", labels=tmp_path / "short.txt")


def test_wic_reads_the_same_after_a_spreadsheet_saved_it(tmp_path):
    (tmp_path / "a.txt").write_text(WIC)
    (tmp_path / "b.txt").write_text("Title\n\n" + WIC.replace('We go " far " .', '"We go "" far "" ."'))
    assert read_word_pairs(tmp_path / "b.txt") == read_word_pairs(tmp_path / "a.txt")


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "xlsx"])
def test_saved_word_pairs_read_back_equal(tmp_path, suffix):
    twice = {"first": "cups and cups", "first_index": 2, "human": 0.1 + 0.2, "same": False}
    pairs = read_word_pairs([ROW, ROW | twice])
    assert read_word_pairs(pairs.save(tmp_path / f"words.{suffix}")) == pairs
    assert read_word_pairs(pairs.to_frame()) == pairs


@pytest.mark.parametrize(
    ("word", "sentence", "place", "form"),
    [
        ("sand", "She sanded the door.", {"first_start": 4}, "sanded"),
        ("carry", "She carries it.", {"first_start": 4}, "carries"),
        ("run", "She ran home.", {"first_start": 4}, "ran"),
        ("bank", "The bank's fee", {"first_start": 4}, "bank"),
        ("银行", "这家银行关门了", {"first_start": 2}, "银行"),
        ("sand", "She sanded the door.", {"first_start": 4, "first_form": "sand"}, "sand"),
        ("go", "She went home.", {"first_start": 4, "first_end": 8}, "went"),
        ("bank", "Two banks shut.", {"first_start": 4, "first_end": 8}, "bank"),
        ("give up", "She gave up.", {"first_range": "4-8,9-11"}, "gave up"),
    ],
)
def test_a_lemmas_start_stands_for_the_whole_word_and_an_end_or_a_form_is_exact(word, sentence, place, form):
    pairs = read_word_pairs([{"word": word, "first": sentence, "second": word} | place])
    assert forms(pairs[0])[0] == form
    assert read_word_pairs(pairs.to_frame()) == pairs


@pytest.mark.parametrize(
    ("place", "message"),
    [
        ({"first_start": 0}, "does not start at character 0"),
        ({"first_start": 5}, "does not start at character 5"),
        ({"first_end": 10}, "no first_start"),
        ({"first_start": 4, "first_end": 9}, '"sande".*ends name the word\'s last character'),
        ({"first_start": 5, "first_end": 11}, "starts and ends count from 1"),
        ({"first_start": 5, "first_end": 10}, "starts count from 1, and"),
        ({"first_start": 4, "first_end": 40}, "which has 20 characters"),
        ({"first_start": 11, "first_end": 14, "first_form": "sanded"}, 'are "the", not "sanded"'),
        ({"first_start": 2, "first_end": 8}, '"e sand", which cuts through a word'),
        ({"first_range": "4-10,15-19"}, "other words between them"),
    ],
)
def test_characters_that_miss_the_word_are_refused(place, message):
    with pytest.raises(InputError, match=message):
        one(word="sand", first="She sanded the door.", second="Wet sand", **place)


def test_mcl_wic_reads_with_the_labels_beside_it(tmp_path):
    row = {"lemma": "go", "pos": "VERB", "sentence1": "She went home.", "sentence2": "Go on, go!"}
    rows = [
        row | {"id": "dev.0", "start1": "4", "end1": "8", "start2": "7", "end2": "9"},
        row | {"id": "dev.1", "ranges1": "4-8", "ranges2": "0-2,3-5"},
    ]
    (tmp_path / "dev.en-en.data").write_text(json.dumps(rows, indent=4))
    (tmp_path / "dev.en-en.gold").write_text(json.dumps([{"id": "dev.1", "tag": "F"}, {"id": "dev.0", "tag": "T"}]))
    pairs = read_word_pairs(tmp_path / "dev.en-en.data")
    assert [(*forms(pair), pair.same) for pair in pairs] == [("went", "go", True), ("went", "Go on", False)]
    assert (pairs[0].read_as["lemma"], pairs[0].read_as["end1"]) == ("word", "first_end")
    (tmp_path / "dev.en-en.gold").write_text(json.dumps([{"id": "dev.0", "tag": "T"}]))
    with pytest.raises(InputError, match=r"id dev\.1.*no label with this id"):
        read_word_pairs(tmp_path / "dev.en-en.data")


def test_no_wide_range_of_letters_is_compiled_for_each_word(monkeypatch):
    """To compile such a range in both letter cases takes some milliseconds, which thousands of words multiply."""
    patterns, search = [], re.finditer
    monkeypatch.setattr(re, "finditer", lambda pattern, *rest: patterns.append(pattern) or search(pattern, *rest))
    read_word_pairs([{"word": f"w{n}", "first": f"A w{n}.", "second": f"The w{n}."} for n in range(5)]).to_frame()
    assert patterns
    assert not any("[" in pattern for pattern in patterns)


def test_unknown_headers_are_named_also_where_a_row_is_about_the_word_word(tmp_path):
    (tmp_path / "words.csv").write_text("target,a,b\nword,A word here.,The word there.\n")
    with pytest.raises(InputError, match="Its columns are: target, a, b"):
        read_word_pairs(tmp_path / "words.csv")
