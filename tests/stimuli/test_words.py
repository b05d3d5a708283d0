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
