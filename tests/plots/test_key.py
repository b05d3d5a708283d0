"""The report's key, against all that the saved results of every probe show."""

import pytest

from interp.results.report import _terms_in, section
from tests.every_probe import SAVED

# Columns whose names are everyday words, or come from the input.
PLAIN = {"id", "word", "text", "other_text", "prompt", "model", "first", "second", "items", "pairs", "responses"}
PLAIN |= {"measure", "mean", "value", "rating", "probability", "answer_probability", "check", "name", "kind"}


@pytest.mark.parametrize("probe", SAVED)
@pytest.mark.slow
def test_the_key_explains_every_column_that_a_section_shows(probe):
    shown = section(SAVED[probe].parent, probe)
    key = _terms_in("\n".join(shown.wording()))
    for table in [shown.summary, *shown.more_tables, *shown.items]:
        for column in set(table.columns) - PLAIN:
            assert _terms_in(column), f"{column} needs a line in interp/results/terms.tsv"
            assert _terms_in(column).keys() <= key.keys()


def test_the_key_has_the_terms_of_the_methods_paragraph_and_no_others():
    key = _terms_in("\n".join(section(SAVED["patch"].parent, "patch").wording()))
    assert {"BOS", "patching", "head", "metric", "recovery"} <= key.keys()
    assert not {"circuit", "surprisal", "k", "direction"} & key.keys()
