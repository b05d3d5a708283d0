import openpyxl
import pandas as pd
import pytest

import interp

DESIGN = [
    ["item", "condition", "subject", "verb", "ending"],
    [1, "singular", "The key", "is", "rusty."],
    [1, "plural", "The keys", "is", "rusty."],
    [2, "singular", "The dog", "barks", "loudly."],
    [2, "plural", "The dogs", "barks", "loudly."],
]


@pytest.fixture
def saved(tmp_path):
    def saved(rows, *merges, name="table.xlsx"):
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        for cells in merges:
            book.active.merge_cells(cells)
        book.save(tmp_path / name)
        return tmp_path / name

    return saved


def texts(path):
    return [(text.item, text.condition, text.text) for text in interp.read_regions(path)]


@pytest.mark.parametrize("merges", [["D2:D3", "E2:E3", "D4:D5"], ["A2:A3", "A4:A5"], ["A2:A3", "E4:E900"]])
def test_a_merged_cell_counts_for_all_its_rows(saved, merges):
    assert texts(saved(DESIGN, *merges)) == texts(saved(DESIGN, name="plain.xlsx"))
    assert texts(saved(DESIGN, *merges))[1] == ("1", "plural", "The keys is rusty.")


def test_groups_that_pandas_merges_are_read(tmp_path):
    frame = pd.DataFrame({"group": ["a", "a", "b"], "id": [1, 2, 3], "clean": "x", "corrupt": "y"})
    frame.set_index(["group", "id"]).to_excel(tmp_path / "pairs.xlsx")
    assert [pair.group for pair in interp.read_pairs(tmp_path / "pairs.xlsx")] == ["a", "a", "b"]


def test_an_item_that_is_two_rows_high_is_one_item(saved):
    path = saved([["clean", "corrupt"], ["a", "b"], [], ["c", "d"]], "A2:A3", "B2:B3")
    assert [pair.clean for pair in interp.read_pairs(path)] == ["a", "c"]


@pytest.mark.filterwarnings("error")
def test_a_merged_title_and_a_header_of_two_rows_are_passed_over(saved):
    rows = [["My design"], ["item", "condition", "Regions"], [None, None, *DESIGN[0][2:]], *DESIGN[1:]]
    assert texts(saved(rows, "A1:E1", "A2:A3", "B2:B3", "C2:E2")) == texts(saved(DESIGN, name="plain.xlsx"))


def test_a_cell_merged_across_two_columns_is_refused_with_both_meanings(saved):
    with pytest.raises(interp.InputError, match=r'cells D2:E3: "is" .* "verb" and "ending".* each of them or to one'):
        interp.read_regions(saved(DESIGN, "D2:E3"))


def test_a_formula_with_no_value_is_not_taken_for_an_empty_cell(saved):
    with pytest.raises(interp.InputError, match="cell D3: the file holds a formula but not its value"):
        interp.read_regions(saved([*DESIGN[:2], [1, "plural", "The keys", "=D2", "rusty."]]))


def test_an_error_on_a_sheet_that_is_not_read_does_no_harm(saved):
    book = openpyxl.load_workbook(path := saved([["clean", "corrupt"], ["a", "b"]]))
    book.create_sheet("means").append(["#DIV/0!", "=1/0"])
    book.save(path)
    assert len(interp.read_pairs(path)) == 1
