"""`Pairs.to_blanks`."""

import pytest

import interp


def blanked(clean, corrupt, **columns):
    (item,) = interp.read_pairs([{"clean": clean, "corrupt": corrupt, **columns}]).to_blanks()
    return item


@pytest.mark.parametrize(
    ("clean", "corrupt", "text", "answer", "foil"),
    [
        (
            "Tracy passed these galleries.",
            "Tracy passed this galleries.",
            "Tracy passed ___ galleries.",
            "these",
            "this",
        ),
        ("The cats sleep.", "The cats sleeps.", "The cats ___.", "sleep", "sleeps"),
        ("Dan helped himself", "Dan helped herself", "Dan helped ___", "himself", "herself"),
        ("She is happy.", "She is unhappy.", "She is ___.", "happy", "unhappy"),
        ("They haven't left.", "They hasn't left.", "They ___ left.", "haven't", "hasn't"),
        ("He has gone home.", "He would have gone home.", "He ___ gone home.", "has", "would have"),
        ("Él comió más.", "Él comía más.", "Él ___ más.", "comió", "comía"),
        ("他买了三本书。", "他买了三只书。", "他买了三___书。", "本", "只"),
    ],
)
def test_the_blank_covers_the_whole_words_that_differ(clean, corrupt, text, answer, foil):
    item = blanked(clean, corrupt)
    assert (item.clean, item.answers, item.foils, item.single) == (text, (answer,), (foil,), True)


def test_columns_and_the_spans_outside_the_blank_are_kept_and_the_items_can_be_saved(tmp_path):
    spans = {"subject": ("Tracy", "Tracy"), "verb": ("passes", "pass"), "object": ("galleries", "galleries")}
    columns = {
        f"{name}.{side}": text for name in spans for side, text in zip(("clean", "corrupt"), spans[name], strict=True)
    }
    item = blanked("Tracy passes galleries.", "Tracy pass galleries.", id="a", group="g", kind_of="verb", **columns)
    assert (item.id, item.group, item.extra) == ("a", "g", {"kind_of": "verb"})
    assert item.span_starts == {"subject": (0, 0), "object": (10, 10)}
    interp.Pairs([item]).save(tmp_path / "blanks.csv")
    assert interp.read_pairs(tmp_path / "blanks.csv")[0].record() == item.record()


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"clean": "Dan only left.", "corrupt": "Dan left."}, "one sentence only has more"),
        ({"clean": "Dogs bark", "corrupt": "Cats mew"}, "no word is left"),
        ({"clean": "The ___ are here.", "corrupt": "The ___ is here."}, "has a blank already"),
        ({"clean": "The keys", "corrupt": "The key", "answer": "are"}, "from two sentences"),
    ],
)
def test_a_pair_that_has_no_blank_to_give_is_refused_by_name(row, problem):
    with pytest.raises(interp.InputError, match=f"id odd.*{problem}"):
        interp.read_pairs([{"id": "odd", **row}]).to_blanks()
