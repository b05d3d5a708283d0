import json
import zipfile
from datetime import datetime

import openpyxl
import pandas as pd
import pytest

from interp.errors import InputError, InterpWarning
from interp.stimuli import formats
from interp.stimuli.formats import spreadsheet_safe
from interp.stimuli.pair_files import read_pairs, read_prompts
from interp.stimuli.ratings import read_ratings
from interp.stimuli.region_files import read_texts

ROWS = [{"id": "007", "clean": "Zoë, too", "corrupt": "NA"}, {"id": "2", "clean": "None", "corrupt": "1.50"}]
CSV = 'id,clean,corrupt\n007,"Zoë, too",NA\n2,None,1.50\n'
TSV = "id\tclean\tcorrupt\n007\tZoë, too\tNA\n2\tNone\t1.50\n"


@pytest.fixture
def read(tmp_path):
    def read(text, name="pairs.csv", **options):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_pairs(tmp_path / name, **options)

    return read


def as_rows(pairs):
    return [{"id": pair.id, "clean": pair.clean, "corrupt": pair.corrupt, **pair.extra} for pair in pairs]


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


SAVED_AS = {
    "plain.csv": CSV,
    "plain.tsv": TSV,
    "tabs.CSV": TSV,
    "mark_and_crlf.csv": "\ufeff" + CSV.replace("\n", "\r\n"),
    "semicolons.csv": "sep=;\n" + TSV.replace("\t", ";"),
    "header_case.csv": CSV.replace("id,clean,corrupt", " ID ,Clean,CORRUPT"),
    "titles.csv": 'My "clean" pairs, 2nd try\n"draft\n\n' + CSV,
    "empty_rows.csv": CSV.replace("NA\n", "NA\n\n,,\n") + "\n\n",
    "trailing_separators.csv": CSV.replace("\n", ",,\n"),
    "spaces_after_commas.csv": 'id, clean, corrupt\n007, "Zoë, too", NA\n2, None, 1.50',
    "pandas_index.csv": pd.DataFrame(ROWS).to_csv(),
    "pandas_index_twice.csv": pd.DataFrame(ROWS).assign(**{"Unnamed: 0": [0, 1]}).to_csv(index=False),
    "list.json": json.dumps(ROWS, indent=2).replace('"1.50"', "1.50"),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "pandas_columns.json": pd.DataFrame(ROWS).to_json(),
    "lines.jsonl": "\n\n".join(map(json.dumps, ROWS)),
    "lines.json": "\n".join(map(json.dumps, ROWS)),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_a_file_reads_the_same_however_it_was_saved(read, name):
    assert as_rows(read(SAVED_AS[name], name)) == ROWS


def test_frames_parquet_and_workbooks_read_the_same(tmp_path):
    frame = pd.DataFrame(ROWS)
    frame.to_parquet(tmp_path / "pairs.parquet")
    cells = [["Title"], [], [None, *ROWS[0]], *([None, *row.values()] for row in ROWS)]
    book = workbook(tmp_path / "pairs.xlsx", notes=[["Read me"]], pairs=cells)
    for source in (ROWS, frame, frame.set_index("id"), tmp_path / "pairs.parquet", book):
        assert as_rows(read_pairs(source)) == ROWS


def test_whole_numbers_in_a_frame_do_not_become_decimals():
    frame = pd.DataFrame({"id": [1.0, 2.0], "clean": "a", "corrupt": "b", "count": [3, None]})
    assert [(pair.id, pair.extra["count"]) for pair in read_pairs(frame)] == [("1", "3"), ("2", "")]


def test_line_breaks_and_curly_quotes_stay_in_their_cells(read):
    [pair] = read('clean,corrupt\r\n"One, two,\r\nthree",“it’s”\r\n')
    assert (pair.clean, pair.corrupt) == ("One, two,\nthree", "“it’s”")


def test_a_csv_cell_that_could_be_two_rows_is_pointed_out(read):
    with pytest.warns(InterpWarning, match="line 2: .* runs on to line 3"):
        assert read('clean,corrupt\n"a,b\nc",d\n')[0].clean == "a,b\nc"


def test_a_quote_inside_a_tsv_cell_is_text(read):
    assert [pair.clean for pair in read('clean\tcorrupt\na 5" nail\tb\nc "d\te\n')] == ['a 5" nail', 'c "d']


@pytest.mark.parametrize(("separator", "later"), [("\t", "c"), ("\t", 'c"'), ("\t", '"c"'), (",", "c")])
def test_an_unbalanced_quote_never_swallows_later_rows(read, separator, later):
    with pytest.raises(InputError, match=r'line 3: a " opens a cell'):
        read(f'clean|corrupt\nfine|row\n"a|b\n{later}|d\n'.replace("|", separator))


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        ("", "p.csv", "no rows"),
        ("clean,corrupt\n", "p.csv", "no rows"),
        ("good;bad\na;b\n", "p.csv", 'no column "clean" or "corrupt". Its columns are: good, bad'),
        ("clean,corrupt\nYes, sir,No\n", "p.csv", 'line 2: "No" stands under no column name'),
        ("id,clean,corrupt\n1,a\n", "p.csv", "line 2: .* has 2 of the header's 3 cells"),
        ("clean,corrupt,clean\na,b,c\n", "p.csv", 'two columns named "clean"'),
        ("clean,corrupt,Clean\na,b,c\n", "p.csv", 'both "clean" and "Clean"'),
        ('{"clean": "a", "corrupt": "b"}\n{"clean": }', "p.jsonl", "line 2, character 11: not valid JSON"),
        ('[["a", "b"]]', "p.json", "row 1: expected a dict"),
        ('{"clean": "\\ud83d", "corrupt": "b"}', "p.json", "lone surrogate"),
        ("good,bad\nIt is.,It are.\n", "p.txt", "Its columns are: good, bad"),
        ("My items\ngood\tbad\nIt is.\tIt are.\n", "p.txt", 'no column "clean"'),
        ("clean,corrupt", "p.xlsx", "not a readable workbook"),
        ("clean,corrupt", "p.parquet", "not a readable Parquet"),
        ("clean,corrupt", "p.pkl", "Save it as CSV"),
    ],
)
def test_a_broken_file_is_refused_with_its_cause(read, text, name, message):
    with pytest.raises(InputError, match=message):
        read(text, name)


def test_a_missing_file_or_a_folder_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"There is no file .*absent\.csv"):
        read_pairs(tmp_path / "absent.csv")
    with pytest.raises(InputError, match="is a folder"):
        read_pairs(tmp_path)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_must_be_named(read, encoding):
    with pytest.raises(InputError, match="encoding="):
        read(CSV.encode(encoding))
    assert as_rows(read(CSV.encode(encoding), encoding=encoding)) == ROWS


def test_a_repeated_header_is_passed_over_with_a_warning(read):
    with pytest.warns(InterpWarning, match="line 3: passed over a repeat of the header"):
        assert [pair.clean for pair in read("clean,corrupt\na,b\nclean,corrupt\nc,d\n")] == ["a", "c"]


def test_rows_above_a_wider_second_header_are_not_taken_for_titles(read):
    with pytest.raises(InputError, match="line 3"):
        read("clean,corrupt\na,b\nid,clean,corrupt\n1,c,d\n")


def test_a_second_sheet_of_pairs_is_mentioned(tmp_path):
    rows = [["clean", "corrupt"], ["a", "b"]]
    with pytest.warns(InterpWarning, match='only the sheet "first".*second'):
        read_pairs(workbook(tmp_path / "p.xlsx", first=rows, second=rows))


@pytest.mark.parametrize(("cell", "message"), [("#NAME?", "cell A2"), (datetime(2024, 1, 2), "the date")])
def test_a_cell_that_the_spreadsheet_has_mangled_is_refused(tmp_path, cell, message):
    with pytest.raises(InputError, match=message):
        read_pairs(workbook(tmp_path / "p.xlsx", pairs=[["clean", "corrupt"], [cell, "b"]]))


def test_labels_ignore_outer_spaces_and_how_accents_are_stored(read):
    pairs = read("clean,corrupt,group,word\na,b,caf\u00e9, not\nc,d, cafe\u0301,not \n")
    assert {(pair.group, pair.extra["word"]) for pair in pairs} == {("caf\u00e9", "not")}


@pytest.mark.parametrize(("group", "message"), [("", '"group" is empty'), ("A", "is also written")])
def test_a_blank_or_respelled_group_is_pointed_out(read, group, message):
    with pytest.warns(InterpWarning, match=message):
        read(f"clean,corrupt,group\na,b,a\nc,d,{group}\n")


def test_sizes_beyond_the_limits_are_refused(read, tmp_path, monkeypatch):
    for length in (formats.MAX_CHARACTERS + 1, 2 * formats.MAX_CHARACTERS):
        with pytest.raises(InputError, match="limit of 100,000 characters"):
            read(f"clean,corrupt\n{'a' * length},b\n")
    monkeypatch.setattr(formats, "MAX_ROWS", 1)
    with pytest.raises(InputError, match="limit of 1 rows"):
        read(CSV)
    monkeypatch.setattr(formats, "MAX_BYTES", 1000)
    with pytest.raises(InputError, match="limit of 1,000 bytes"):
        read(CSV * 100)
    with zipfile.ZipFile(tmp_path / "packed.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("sheet.xml", " " * 2000)
    with pytest.raises(InputError, match="unpacked"):
        read_pairs(tmp_path / "packed.xlsx")


def test_formulas_are_defused_and_numbers_are_not():
    texts = ["=A1", "+1+1", "- yes", "@all", "'=A1", "-0.5", "a=b", "'tis"]
    expected = ["'=A1", "'+1+1", "'- yes", "'@all", "''=A1", "-0.5", "a=b", "'tis"]
    assert [spreadsheet_safe(text) for text in texts] == expected


def test_a_file_of_lines_has_the_limit_of_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "MAX_ROWS", 2)
    (tmp_path / "texts.txt").write_text("a\n\nb\n")
    assert read_texts(tmp_path / "texts.txt") == ["a", "b"]
    (tmp_path / "texts.txt").write_text("a\nb\nc")
    for source in (tmp_path / "texts.txt", ["a", "b", "c"]):
        with pytest.raises(InputError, match="limit of 2 rows"):
            read_texts(source)


@pytest.mark.parametrize("text", ['["It is late.", "7"]', '"It is late."\n"7"\n', '{"texts": ["It is late.", "7"]}'])
def test_a_json_list_of_strings_holds_single_texts(read, tmp_path, text):
    pairs = read(text, "texts.json")
    assert [(pair.id, pair.clean, pair.single) for pair in pairs] == [("1", "It is late.", True), ("2", "7", True)]
    assert pairs == read_pairs(["It is late.", "7"])
    assert read_texts(tmp_path / "texts.json") == ["It is late.", "7"]
    with pytest.raises(InputError, match="plain texts, where rows with the columns prompt, subject, answer"):
        read_prompts(tmp_path / "texts.json")


@pytest.mark.parametrize(
    ("text", "message"),
    [('["a", " "]', "row 2: .* is empty"), ('["a", {"clean": "b"}]', "only one kind"), ("[1, 2]", "expected a dict")],
)
def test_a_json_list_that_is_not_all_texts_is_refused(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text, "texts.json")


def test_quotes_can_be_read_as_text(tmp_path):
    said, path = '"Stop," she said.', tmp_path / "table.tsv"
    path.write_text(f'rater\titem\tvalue\tprompt\tsubject\tanswer\ttext\n1\t1\t4\t{said}\tshe\t"No"\t{said}\n')
    for read in (read_pairs, read_prompts, read_texts, read_ratings):
        with pytest.raises(InputError, match=r'line 2: .* goes on after the next ".*quotes="text"'):
            read(path)
    for pair in (*read_pairs(path, quotes="text"), *read_prompts(path, quotes="text")):
        assert (pair.clean, pair.answer) == (said, '"No"')
    assert read_texts(path, quotes="text") == read_ratings(path, quotes="text")["text"].tolist() == [said]


def test_a_tsv_file_that_parses_as_quoted_is_read_so(read):
    assert read('clean\tcorrupt\n"Stop"\t"""Go,"" he said."\n', "p.tsv")[0].corrupt == '"Go," he said.'


@pytest.mark.parametrize(
    ("text", "cleans"),
    [
        ("It is late.\n\nWell, it is.\n", ["It is late.", "Well, it is."]),
        ("# Chapter 1\nIt was warm, clean, and dry.\n", ["# Chapter 1", "It was warm, clean, and dry."]),
        ("word\nsentence\nanswer\n", ["word", "sentence", "answer"]),
        ("text\nIt is late.\n", ["It is late."]),
        ("My items\nclean, corrupt\na, b\n", ["a"]),
        ("clean\tnotes of mine\na\tb\n", ["a"]),
    ],
)
def test_a_txt_file_has_a_text_on_each_line_unless_it_has_a_header(read, text, cleans):
    assert [pair.clean for pair in read(text, "p.txt")] == cleans


@pytest.mark.parametrize("text", ["The bus is late.", "The keys / to the cabinet"])
def test_a_sentence_in_place_of_a_file_is_refused_as_such(text):
    with pytest.raises(InputError, match="If it is a text, put it in a list"):
        read_pairs(text)
    with pytest.raises(InputError, match="There is no file my pairs"):
        read_pairs("my pairs.csv")


@pytest.mark.parametrize(
    ("text", "is_a_file", "is_a_file_among_prompts"),
    [
        ("missing.csv", True, True),
        ("items.xls", True, True),
        ("my items.csv", True, True),
        ("Summarise notes.txt", True, False),
        ("word " * 2000 + "notes.txt", True, False),
        ("The keys are", False, False),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_files_name_is_told_from_a_text(tmp_path, monkeypatch, text, is_a_file, is_a_file_among_prompts):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my items.csv").touch()
    assert formats.names_a_file(text) == is_a_file
    assert formats.names_a_file(text, may_be_a_prompt=True) == is_a_file_among_prompts


def test_bare_lists_of_token_ids_in_a_file_are_told_their_column(tmp_path):
    (tmp_path / "ids.json").write_text("[[0, 4, 5], [0, 7]]")
    with pytest.raises(InputError, match='in a file under the name "clean_ids"'):
        read_pairs(tmp_path / "ids.json")


def test_one_line_of_token_ids_is_one_text(tmp_path):
    (tmp_path / "ids.jsonl").write_text('{"clean_ids": [0, 4, 5]}\n')
    for source in (tmp_path / "ids.jsonl", {"clean_ids": [0, 4, 5]}, {"clean_ids": [[0, 4, 5]]}):
        assert read_pairs(source).to_frame()["clean_ids"].map(list).tolist() == [[0, 4, 5]]
