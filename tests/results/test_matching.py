"""Items are matched by what they are, and an id says that only if someone gave it."""

import warnings
from dataclasses import replace

import pytest

import interp
from tests import tiny
from tests.items import DIALOGUES, IOI, PROMPTS, WORDS


def without_ids(items):
    return [{name: cell for name, cell in item.record().items() if name not in ("id", "group")} for item in items]


ROWS = without_ids(DIALOGUES)


@pytest.mark.parametrize("recorded", [True, False])
def test_rows_in_another_order_are_matched_by_their_texts(recorded, tmp_path):
    first, second = (interp.score(tiny.model(), rows) for rows in (ROWS, ROWS[::-1]))
    if not recorded:
        del second.tables["items"]["numbered"], second.meta["format_revision"]
        second = interp.open_result(second.save(tmp_path))
    table = interp.compare(first, second).table
    assert table["id"].nunique() == 12
    assert table["difference"].abs().max() < 1e-4


def test_unrelated_files_are_refused_and_an_overlap_is_counted():
    first = interp.score(tiny.model(), ROWS[:6])
    with pytest.raises(interp.InputError, match="no item in common"):
        interp.compare(first, interp.score(tiny.model(), ROWS[6:]))
    with pytest.warns(interp.InterpWarning, match="^8 items"):
        table = interp.compare(first, interp.score(tiny.model(), ROWS[4:10])).table
    assert set(table["id"]) == {"5", "6"}
    assert table["difference"].abs().max() < 1e-4


def test_given_ids_match_other_texts_and_a_control_matches_its_item():
    numbered = [[row | {"id": n} for n, row in enumerate(rows, 1)] for rows in (ROWS[:6], ROWS[6:])]
    with pytest.warns(interp.InterpWarning, match="matched by their ids"):
        assert interp.compare(*(interp.score(tiny.model(), rows) for rows in numbered)).table["id"].nunique() == 6
    scores = [interp.score(tiny.model(), rows) for rows in (ROWS, interp.controls(ROWS, "shuffle"))]
    with warnings.catch_warnings(action="error"):
        assert interp.compare(*scores).table["id"].nunique() == 12


def test_other_metrics_are_refused():
    def patched(metric):
        return interp.patch(tiny.model(), PROMPTS, "mlp_out.0", metric=metric)

    def holding(tokens):
        return lambda logits, pair: logits[-1, tokens].sum()

    assert (interp.compare(patched(None), patched("logp")).table["difference"] == 0).all()
    for first, second in (("logp", "prob"), (None, holding([5])), (holding([5]), holding([6]))):
        with pytest.raises(interp.InputError, match=r"one.* for both"):
            interp.compare(patched(first), patched(second))


def test_transfer_never_tests_a_text_with_sites_that_were_chosen_on_it():
    found = interp.localize(tiny.model(), ROWS, "attn_out", k=1)
    moved = interp.transfer(tiny.model(), {"a": found}, {"b": ROWS[::-1], "c": without_ids(IOI[:12])})
    assert moved.table.query("tried_on == 'b'")["fold"].tolist() == found.table["fold"].tolist()[::-1]
    texts = {"b": ROWS, "c": without_ids(IOI[:12])}[moved._leading_row["tried_on"]]
    assert set(moved.items()["clean"]) == {row["clean"] for row in texts}
    with pytest.raises(interp.InputError, match="several of the source's folds"):
        interp.transfer(tiny.model(), {"a": found}, {"b": [row | {"group": "one"} for row in ROWS]})


def test_the_same_texts_under_other_ids_are_not_held_out():
    with pytest.raises(interp.InputError, match="among the training pairs"):
        interp.circuit(tiny.model(), IOI[:4], held_out=[replace(IOI[0], id="new", group="new")])
    with pytest.warns(interp.InterpWarning, match="in another fold too"):
        interp.localize(tiny.model(), ROWS[:2] * 4, "attn_out", k=1)


def test_ratings_and_replies_go_with_their_own_texts():
    rows = [row | {"human": n % 5} for n, row in enumerate(without_ids(WORDS[:8]))]
    cosines = interp.similarity(tiny.model(), rows)
    ordered, reverse = (interp.rate(tiny.model(), words, method="expectation") for words in (rows, rows[::-1]))
    assert cosines.three_way(reverse)["spearman"].tolist() == pytest.approx(
        cosines.three_way(ordered)["spearman"].tolist()
    )
    scores = {name: interp.score(tiny.model(), pairs) for name, pairs in (("a", ROWS), ("b", ROWS[::-1]))}
    with pytest.raises(interp.InputError, match="could be of either"):
        interp.agreement([{"rater": 1, "item": 1, "value": 3}], scores)


def test_conversations_that_share_an_exchange_are_one_group():
    shared = ["I just want tea.", "Here it is."]
    corpus = [
        ["Hi.", *shared],
        ["Just go.", "Fine."],
        ["Hello.", *shared, "It is just right.", "Good."],
        ["Hi.", *shared, "Just so.", "Yes."],
    ]
    assert [pair.group for pair in interp.mine(corpus, "just")] == ["1", "2", "1", "1", "1"]
