"""A design gives the same texts however its file is laid out, and pairs whose spans go by position."""

import json

import pandas as pd
import pytest

import interp

WIDE = [
    {"item": item, "condition": condition, "start": "The dog", "gap": gap, "again": "the dog", "verb": verb}
    for item, verb in (("1", "ran"), ("2", "sat"))
    for condition, gap in (("a", "saw"), ("b", ""))
]
TEXTS = ["The dog saw the dog ran", "The dog the dog ran", "The dog saw the dog sat", "The dog the dog sat"]
LONG = [
    {"item": row["item"], "condition": row["condition"], "region": name, "text": f" {row[name]}"}
    for row in WIDE
    for name in ("start", "gap", "again", "verb")
]


def suite(**changes):
    def conditions(item):
        rows = (row for row in WIDE if row["item"] == item)
        return [
            {
                "condition_name": row["condition"],
                "regions": [{"region_number": n, "content": own} for n, own in enumerate(list(row.values())[2:], 1)],
            }
            for row in rows
        ]

    return {
        "meta": {"name": "dogs", "metric": "sum"},
        "region_meta": {"1": "start", "2": "gap", "3": "again", "4": "verb"},
        "predictions": [{"type": "formula", "formula": "(4;%a%) > (4;%b%)"}],
        "items": [{"item_number": int(item), "conditions": conditions(item)} for item in "12"],
    } | changes


def test_wide_long_shuffled_and_syntaxgym_give_the_same_texts_and_regions(tmp_path):
    (tmp_path / "dogs.json").write_text(json.dumps(suite()))
    numbered = pd.DataFrame(LONG).assign(region_number=[1, 2, 3, 4] * 4).sort_values("region", kind="stable")
    numbered.rename(columns=str.upper).to_csv(tmp_path / "long.csv", sep=";", index=False)
    for source in (WIDE, LONG, tmp_path / "dogs.json", suite(), tmp_path / "long.csv"):
        found = interp.read_regions(source)
        assert [text.text for text in found] == TEXTS
        assert found[1].regions == {"start": (0, 7), "gap": (7, 7), "again": (8, 15), "verb": (16, 19)}
    assert found.to_frame()["region"].tolist() == numbered["region"].tolist()


@pytest.mark.parametrize("ending", ["csv", "xlsx", "jsonl"])
def test_regions_and_their_pairs_read_back_as_saved(ending, tmp_path):
    regions = interp.read_regions(WIDE, join="-")
    assert [text.text for text in interp.read_regions(regions.save(tmp_path / f"r.{ending}"))] == [
        t.text for t in regions
    ]
    pairs = interp.read_regions(WIDE).to_pairs("a", "b", "verb")
    assert interp.read_pairs(pairs.save(tmp_path / f"p.{ending}")) == pairs


def test_natural_stories_read_alike_from_both_files(data_dir):
    ordered, alphabetical = (
        interp.read_regions(data_dir / "naturalstories" / name)
        for name in ("all_stories.tok", "processed_wordinfo.tsv")
    )
    assert len(ordered.to_frame()) == len(alphabetical.to_frame()) == 10_256
    assert ordered[0].text.startswith("If you were to journey")
    assert alphabetical.filter(item="1")[0].text[:200] == ordered[0].text[:200]


def test_pairs_end_before_the_measure_and_a_region_that_differs_gives_the_foil():
    first = interp.read_regions(WIDE).to_pairs(clean="a", corrupt="b", measure="Verb")[0]
    assert (first.id, first.clean, first.corrupt, first.answer, first.foil) == (
        "1",
        "The dog saw the dog",
        "The dog the dog",
        "ran",
        None,
    )
    assert (first.spans["gap"], first.span_starts["again"]) == (("saw", ""), (12, 8))
    agreeing = [
        {"item": 1, "condition": name, "prefix": "Dogs", "3": "often", "verb": verb}
        for name, verb in (("a", "run"), ("b", "runs"))
    ]
    (pair,) = interp.read_regions(agreeing).to_pairs("a", "b", "verb")
    assert (pair.answer, pair.foil, list(pair.spans)) == ("run", "runs", ["region_prefix", "region_3"])
    with pytest.raises(interp.InputError, match='item 1, condition b: the region "gap" is empty'):
        interp.read_regions(WIDE).to_pairs("a", "b", "gap")


def test_an_item_that_lacks_a_condition_is_named():
    with pytest.warns(interp.InterpWarning, match="item 2 has no condition b"):
        regions = interp.read_regions(WIDE[:3])
    with pytest.warns(interp.InterpWarning, match="missing from the items 2,"):
        assert len(regions.to_pairs("a", "b", "verb")) == 1


def without(rows, column):
    return [{name: cell for name, cell in row.items() if name != column} for row in rows]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (without(LONG, "condition"), "start again"),
        (without(WIDE, "condition"), "same item and condition"),
        (without(LONG, "item"), 'no column "item"'),
        (pd.DataFrame(LONG).rename(columns={"text": "txt"}), 'no column "text"'),
        ([row | {"rt": 300 + n} for n, row in enumerate(WIDE)], '"rt" does not look like a region'),
        ([row | {"level": row["condition"]} for row in WIDE], '"level" does not look like a region'),
        ([row | {"whole": text} for row, text in zip(WIDE, TEXTS, strict=True)], '"whole" does not look like'),
        ([row | {"Remarks": "checked"} for row in WIDE], '"Remarks" does not look like a region'),
        ([LONG[0] | {"condition": "A"}, *LONG[1:]], 'both the condition "A" and "a"'),
        ([*LONG[:-1], LONG[-1] | {"condition": "b."}], 'both the condition "b" and "b."'),
        ([LONG[0] | {"item": "\uff11"}, *LONG[1:]], 'both the item "\uff11" and "1"'),
        ([{"item": 1, "zone": 1, "word": word} for word in "ab"], 'same item, condition and "zone"'),
        ([{"item": 1, "text": "A b", "word": word} for word in "Ab"], 'both "text" and "word"'),
        ([{"item": 1, "text": " "}], "every piece is empty"),
        (suite(items=[{"conditions": [{"regions": []}]}]), "has no 'item_number'"),
    ],
)
def test_a_table_that_could_be_misread_is_refused(source, message):
    with pytest.raises(interp.InputError, match=message):
        interp.read_regions(source)


def test_named_columns_are_the_regions_and_the_others_are_kept():
    (text,) = interp.read_regions([WIDE[0] | {"rt": 300}], regions=["again", "VERB"])
    assert (text.text, text.extra["rt"]) == ("the dog ran", "300")
