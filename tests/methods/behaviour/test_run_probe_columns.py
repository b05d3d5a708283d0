"""No column of a user's own probe takes the place of another."""

import pytest

import interp
from tests import tiny

ITEMS = [{"clean": f"Dan went {'to ' * n}", "token": "ab"[n % 2], "n": "xy"[n // 3]} for n in range(6)]


def rows(model, chunk):
    return [{"id": item.id, "p": float(item.id), "p_low": 0.5, "p_n": 1, "heads": [1, 2]} for item in chunk]


@pytest.mark.parametrize(
    ("values", "by", "clash"),
    [(["p", "p_low"], [], "p_low"), (["p_n", "p"], [], "p_n"), ("p", "n", "n"), ("p", "p_low", "p_low")],
)
def test_a_name_that_the_summary_needs_is_refused_before_the_function_runs(values, by, clash):
    with pytest.raises(interp.InputError, match=f'column "{clash}".*Rename'):
        interp.run_probe(lambda model, chunk: pytest.fail("It ran."), tiny.model(), ITEMS, values=values, by=by)


def test_such_a_name_is_free_where_nothing_clashes():
    summary = interp.run_probe(rows, tiny.model(), ITEMS, values="p_low").summary()
    assert summary.loc[0, ["n", "p_low", "p_low_low", "p_low_high"]].tolist() == [6, 0.5, 0.5, 0.5]


def test_a_later_summary_cannot_go_by_such_a_name_either():
    with pytest.raises(interp.InputError, match='column "p_low"'):
        interp.run_probe(rows, tiny.model(), ITEMS, values="p").summary(by="p_low")


def test_an_input_column_that_other_probes_keep_for_themselves_can_split_the_summary():
    summary = interp.run_probe(rows, tiny.model(), ITEMS, values="p", by="token").summary()
    assert summary[["token", "p"]].to_numpy().tolist() == [["a", 3], ["b", 4]]


def test_a_column_of_lists_cannot_split_the_summary():
    with pytest.raises(interp.InputError, match="holds lists"):
        interp.run_probe(rows, tiny.model(), ITEMS, values="p", by="heads")
