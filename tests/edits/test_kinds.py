"""Every edit has words, and none is described as another."""

from typing import get_args

import pytest

from interp.edits.interventions import Intervention
from interp.edits.kinds import EDIT_KINDS
from interp.edits.options import EditObject, NamedEdit, UsersEdit
from interp.edits.values import Constant
from interp.engine.cells import ADD
from interp.results.edit_words import edit_in_words


def test_every_edit_that_users_can_give_is_a_kind_of_its_own():
    classes = {option for option in get_args(UsersEdit) if option.__module__ == "interp.edits.options"}
    assert {option.__name__ for option in classes - set(get_args(EditObject))} == {"Tensor"}
    names = [*get_args(NamedEdit), *(option._name for option in get_args(EditObject)), "set", "function", "shift"]
    assert sorted(names) == sorted(EDIT_KINDS)


def test_an_edit_without_words_is_refused():
    with pytest.raises(LookupError, match="Give it words in EDIT_KINDS"):
        Intervention("cap", ADD, Constant())


@pytest.mark.parametrize("site", ["head.1.0", "pattern.1[subject]"])
@pytest.mark.parametrize("direction", ["sufficiency", "necessity"])
@pytest.mark.parametrize("sided", [True, False])
def test_no_two_edits_have_the_same_words(site, direction, sided):
    arguments = {"sites": [site], "direction": direction}
    phrases = {edit_in_words(arguments | {"replace_with": name}, sided) for name in EDIT_KINDS}
    assert len(phrases) == len(EDIT_KINDS)


def test_a_saved_edit_of_an_unknown_kind_is_not_called_a_patch():
    assert edit_in_words({"replace_with": "cap", "sites": ["head.1.0"]}) == 'Making the edit "cap" to it'
