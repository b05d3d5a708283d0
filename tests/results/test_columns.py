import pandas as pd
import pytest

import interp
from interp.results.columns import Columns
from interp.results.means_result import MeansResult
from tests import tiny
from tests.every_probe import PROBES
from tests.items import DIALOGUES

pytestmark = pytest.mark.filterwarnings("ignore::interp.InterpWarning")


@pytest.mark.parametrize("probe", PROBES)
def test_every_column_is_declared_or_comes_from_the_input(probe):
    result = PROBES[probe](tiny.model("llama"))
    in_the_input = {name for record in result.records() for name in record}
    assert {name.removeprefix("input_") for name in result.input_columns} <= in_the_input


def test_a_comparison_does_not_depend_on_the_order_of_columns():
    first, second = (interp.sweep(tiny.model(family), DIALOGUES[:3], layers=0) for family in ("gpt2", "llama"))
    backwards = [
        type(result)(result.tables | {"table": result.table.iloc[:, ::-1]}, result.meta) for result in (first, second)
    ]
    expected = interp.compare(first, second).table
    assert "word" in expected
    pd.testing.assert_frame_equal(interp.compare(*backwards).table, expected, check_like=True)


def test_a_comparison_does_not_take_verified_effects_for_a_column_of_the_input():
    result = PROBES["sweep"](tiny.model("llama"))
    assert "exact_effect" in result.table
    assert "exact_effect" not in interp.compare(result, result).table


def test_a_question_and_columns_make_a_whole_result():
    class NormResult(MeansResult):
        question = "How long is the residual stream?"
        columns = Columns(keys=("layer",), values=("norm",))

    made = PROBES["run_probe"](tiny.model("llama"))
    result = NormResult(made.tables, made.meta)
    pd.testing.assert_frame_equal(result.summary(), made.summary())
    assert result.finding().startswith("The mean of norm is farthest from zero at layer")
    assert "Student's t" in result.describe()
    assert result.figure().layout.xaxis.title.text == "layer"
