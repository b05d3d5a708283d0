import errno
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from interp.errors import InputError
from interp.stimuli import datasets
from interp.stimuli.pair_files import read_pairs
from interp.stimuli.pairs import Pairs, locate

AWKWARD = ["=1+1", "'=x", "- yes", "@", "-3", '"Hi," she said', "a\nb", "[1]", "007", "é __eou__ ;", "#N/A"]


@pytest.fixture(scope="module")
def pairs():
    return datasets.dialogues()


def ids(pairs):
    assert isinstance(pairs, Pairs)
    return [pair.id for pair in pairs]


def test_pairs_index_by_position_slice_list_and_mask(pairs):
    assert pairs[np.int64(-1)].id == "just_4"
    assert ids(pairs[1:3]) == ids(pairs[[1, 2]]) == ["not_2", "not_3"]
    assert ids(pairs[np.arange(12) > 10]) == ["just_4"]
    with pytest.raises(InputError, match="2 values for 12"):
        pairs[[True, False]]


def test_filters_combine(pairs):
    assert ids(pairs.filter(lambda pair: len(pair.context) > 1, word=["not", "just"])) == ["not_3", "just_4"]
    assert pairs.filter(kind="dialogue") == pairs


def test_a_filter_that_matches_nothing_lists_what_there_is(pairs):
    with pytest.raises(InputError, match="The values are: not, only, just"):
        pairs.filter(word="even")
    with pytest.raises(InputError, match=r'no column "sense".*word'):
        pairs.filter(sense="a")


def test_joining_keeps_ids_unique_and_extra_columns_alike(pairs):
    assert [pair.extra for pair in pairs[:1] + datasets.ioi()[:1]] == [{"word": "not"}, {"word": ""}]
    with pytest.raises(InputError, match='id "not_1"'):
        pairs + pairs[:1]


def test_pairs_can_be_sent_to_a_worker_and_used_as_keys(pairs):
    assert b"not_1" in pickle.dumps(pairs)
    assert len({pairs[0], replace(pairs[0], where="elsewhere")}) == 1


def test_displays_are_short_and_escaped(pairs):
    assert repr(pairs) == "<Pairs of 12: not_1, not_2, not_3, …>"
    html = read_pairs([{"id": "<i>", "clean": "<script>", "corrupt": "b"}])._repr_html_()
    assert "&lt;script&gt;" in html and "<script>" not in html and "<i>" not in html


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "xlsx"])
def test_saved_pairs_read_back_equal(tmp_path, suffix):
    spans = {"s.clean": "x", "s.corrupt": "y"}
    prompts = [{"clean": f"{t} z", "corrupt": "y", "answer": [t], "foil": [t, "b"], "n": t} for t in AWKWARD]
    dialogues = [{"context": [t], "clean": "x", "corrupt": "y", "followup": t, **spans} for t in AWKWARD]
    for pairs in (read_pairs(prompts), read_pairs(prompts, join=""), read_pairs(dialogues)):
        assert read_pairs(pairs.save(tmp_path / f"pairs.{suffix}")) == pairs
        assert read_pairs(pairs.to_frame()) == pairs


def test_a_saved_cell_is_never_a_formula(tmp_path):
    pairs = read_pairs([{"clean": "=1+1", "corrupt": "@b"}])
    assert pairs.save(tmp_path / "p.csv").read_text().splitlines()[1] == "1,1,'=1+1,'@b"
    cell = openpyxl.load_workbook(pairs.save(tmp_path / "p.xlsx")).active["C2"]
    assert (cell.value, cell.data_type) == ("=1+1", "s")


def test_what_would_not_read_back_is_not_saved(pairs, tmp_path):
    with pytest.raises(InputError, match="separate files"):
        (pairs + datasets.ioi()).save(tmp_path / "mixed.csv")
    with pytest.raises(InputError, match=r"\.csv, \.tsv"):
        pairs.save(tmp_path / "pairs.doc")
    with pytest.raises(InputError, match=r"Save as \.jsonl"):
        read_pairs([{"clean": "a\tb\nc", "corrupt": "d"}]).save(tmp_path / "pairs.tsv")
    assert not list(tmp_path.iterdir())


texts = st.text().filter(str.strip)


@given(texts, st.lists(texts, max_size=3), texts, st.sampled_from([" ", ""]))
def test_any_pair_reads_back_from_its_record(text, turns, other, join):
    sides = {"clean": text, "corrupt": f"{text}!"}
    for row in (sides | {"context": turns, "followup": other}, sides | {"answer": [other], "note": other}):
        pairs = read_pairs([row], join=join)
        assert read_pairs([pairs[0].record()]) == pairs


@pytest.mark.parametrize(
    ("text", "part", "expected"),
    [
        ("The cupboard has a cup.", "cup", (19, 22)),
        ("The cupboard", "cup", (4, 7)),
        ("I don’t", "don't", (2, 7)),
        ("我喜欢猫", "猫", (3, 4)),
        ("The cup", "mug", None),
    ],
)
def test_a_span_is_located_as_a_whole_word_where_possible(text, part, expected):
    assert locate(text, part) == expected


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "xlsx"])
def test_a_save_that_fails_halfway_leaves_the_old_file_whole(pairs, tmp_path, monkeypatch, suffix):
    path = pairs[:3].save(tmp_path / f"pairs.{suffix}")

    def fill_the_disk(file, content):
        with file.open("wb") as handle:
            handle.write(content[: len(content) // 2])
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patched:
        patched.setattr(Path, "write_bytes", fill_the_disk)
        with pytest.raises(InputError, match="No space left"):
            pairs.save(path)
    assert list(tmp_path.iterdir()) == [path] and read_pairs(path) == pairs[:3]
    assert read_pairs(pairs.save(path)) == pairs


def test_a_read_only_file_is_not_replaced(pairs, tmp_path):
    pairs[:3].save(tmp_path / "pairs.csv").chmod(0o444)
    with pytest.raises(InputError, match="read-only"):
        pairs.save(tmp_path / "pairs.csv")
    assert read_pairs(tmp_path / "pairs.csv") == pairs[:3]
