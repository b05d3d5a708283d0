"""Every public function documents its arguments, what it returns and an example, and the examples run."""

import contextlib
import doctest
import inspect
import io
import re
import warnings
from unittest import mock

import pytest

import interp
from docs.generate_reference import documented_members
from interp.methods.method import METHODS
from interp.results.folders import RESULT_CLASSES
from tests.docs.examples import shows
from tests.every_probe import PROBES, shared_result

pytestmark = pytest.mark.filterwarnings("ignore::interp.InterpWarning")
EXPORTS = {name: getattr(interp, name) for name in interp.__all__ if name != "datasets"}
EXPORTS |= {f"datasets.{name}": getattr(interp.datasets, name) for name in interp.datasets.__all__}
CLASSES = [export for export in EXPORTS.values() if inspect.isclass(export)]


def arguments_of(function):
    return [name for name in inspect.signature(function).parameters if name != "self"]


def lacks(export):
    """List what an export's docstring lacks. Several arguments may share an entry, as in "width, height: ..."."""
    text = inspect.getdoc(export) or ""
    missing = [] if re.search(r"^Example:\n +>>> ", text, re.MULTILINE) else ["Example"]
    if inspect.isfunction(export) and not re.search(r"^Returns:(?: |\n +)\S", text, re.MULTILINE):
        missing.append("Returns")
    if inspect.isfunction(export) or export in (interp.Add, interp.Pair, interp.Remove, interp.Site, interp.Source):
        described = ", ".join(re.findall(r"^    ([\w, ]+): \S", text, re.MULTILINE)).split(", ")
        missing += [name for name in arguments_of(export) if name not in described]
    return missing


def unnamed_columns(result, text):
    """List the probe's own columns that the text does not name. The ends of intervals are explained once for all."""
    names = {re.sub(r"_(low|high|n)$", "", column) for column in [*result.table, *result.summary()]}
    return sorted(name for name in names - set(result.input_columns) if f"`{name}`" not in text)


def run_examples(text, namespace):
    """Run a docstring's examples as Python's prompt would. Output is compared only where some is shown."""
    for example in doctest.DocTestParser().get_examples(text):
        code = compile(example.source, "<example>", "single")
        if example.exc_msg:
            with pytest.raises(interp.InputError) as error:
                exec(code, namespace)
            shown, printed = example.exc_msg.partition(": ")[2], str(error.value)
        else:
            with contextlib.redirect_stdout(io.StringIO()) as stream:
                exec(code, namespace)
            shown, printed = example.want, stream.getvalue()
        assert not shown or shows(shown, printed), f"{example.source}shows\n{shown}but prints\n{printed}"


def test_every_export_documents_its_arguments_what_it_returns_and_an_example():
    assert {name: lacks(export) for name, export in EXPORTS.items() if lacks(export)} == {}


def test_the_methods_that_are_for_users_name_their_arguments():
    unnamed = {
        f"{member.__qualname__}({argument})"
        for owner in (*CLASSES, *RESULT_CLASSES.values())
        for member in (getattr(owner, name) for name in documented_members(owner))
        if callable(member)
        for argument in arguments_of(member)
        if not re.search(rf"`{argument}`|^    (\w+, )*{argument}(, \w+)*: ", inspect.getdoc(member), re.MULTILINE)
    }
    assert unnamed == set()


def test_the_reference_lists_what_a_result_has_for_users_and_no_more():
    listed = {"describe", "figure", "finding", "items", "partial", "save", "summary", "table"}
    assert set(documented_members(interp.Result)) == listed
    assert set(documented_members(RESULT_CLASSES["sweep"])) - listed == {"features", "verification"}


def test_help_shows_a_methods_job_options_and_short_types():
    assert "\n    out: 'str | Path | None' = None,\n" in str(inspect.signature(interp.sweep))
    for name in METHODS.keys() & EXPORTS.keys():
        assert max(map(len, str(inspect.signature(EXPORTS[name])).splitlines())) <= 120, name


@pytest.mark.parametrize("probe", PROBES)
def test_a_results_columns_are_named_in_its_documentation(probe):
    result = shared_result(probe)
    text = inspect.getdoc(EXPORTS[probe])
    if probe not in METHODS:
        text += "".join(base.__doc__ or "" for base in type(result).__mro__)
    # These results also have the columns of what they were given, and columns that the caller names.
    given = {"transfer": "localize", "combine": "score", "compare": "score"}
    text += inspect.getdoc(EXPORTS[given[probe]]) if probe in given else ""
    named_by_caller = {"run_probe": ["layer", "norm"], "combine": ["model"]}
    assert set(unnamed_columns(result, text)) <= set(named_by_caller.get(probe, []))


@pytest.mark.slow
@pytest.mark.usefixtures("reader", "data_dir")
@pytest.mark.parametrize("name", EXPORTS)
def test_an_example_runs_and_prints_what_it_shows(name, monkeypatch):
    # The explorer's example would serve for ever.
    monkeypatch.setattr("interp.explorer.app.listen", mock.Mock(return_value=mock.Mock(port=8050)))
    with warnings.catch_warnings():
        run_examples(inspect.getdoc(EXPORTS[name]), {} if name in METHODS else {"interp": interp})


def test_a_docstring_that_lacks_a_part_is_noticed():
    def halve(number, rounded):
        """Halve a number, which may be rounded.

        Args:
            number: any number.
        """

    assert lacks(halve) == ["Example", "Returns", "rounded"]


def test_a_column_that_is_not_named_is_noticed():
    assert unnamed_columns(shared_result("patch"), interp.patch.__doc__.replace("`effect`", "it")) == ["effect"]


def test_an_example_that_fails_or_shows_other_output_is_noticed():
    run_examples(">>> 1 + 1\n2", {})
    with pytest.raises(AssertionError, match="but prints"):
        run_examples(">>> 1 + 1\n3", {})
    with pytest.raises(NameError):
        run_examples(">>> model.n_layers", {})
