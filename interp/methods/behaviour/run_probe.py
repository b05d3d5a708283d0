"""`run_probe` gives a user's own function the chunks, workers, intervals and report of ours."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import pandas as pd
import pyarrow as pa

from interp.arguments import Option, listed
from interp.errors import InputError, first_line, warn
from interp.jobs.job import Job, Stage, Stages, chunked
from interp.jobs.progress import unseen
from interp.methods.inputs import as_items, with_columns
from interp.methods.method import Method, public_function
from interp.methods.options import ModelOption, PairSource
from interp.model import Model, runner_of
from interp.results.base import Columns, Result
from interp.results.files import Tables
from interp.results.means_result import MeansResult
from interp.results.text import and_list, counted, function_name
from interp.stats.statistics import columns_of_means, require_distinct
from interp.stimuli.pairs import Pair, Pairs

if TYPE_CHECKING:
    from interp.engine.runner import Runner

ProbeFunction = Callable[[Model, Pairs], pd.DataFrame | Iterable[Mapping[str, Any]]]


class RunProbeResult(MeansResult):
    """The table has the function's rows, and the summary the means of `values`. It opens without the function's code.

    Example:
        >>> def lengths(model, chunk):
        ...     return [{"id": pair.id, "tokens": len(model.run(pair.clean).tokens)} for pair in chunk]
        >>> interp.run_probe(lengths, model, pairs, values="tokens").summary()
    """

    @property
    def question(self) -> str:
        return f"What does the function {self._title} give?"

    @property
    def columns(self) -> Columns:
        return Columns(keys=tuple(self.arguments["by"]), values=tuple(self.arguments["values"]))

    @property
    def _title(self) -> str:
        return function_name(self.arguments["function"])

    def _describe_procedure(self) -> str:
        by = f", by {and_list(self.columns.keys)}" if self.columns.keys else ""
        return (
            f"The function {self._title} was called on {counted(self.arguments['chunk_size'], 'item')} at a time, and "
            f"gave {and_list(self.columns.values)}{by}. It decided what the model read."
        )


@dataclass(frozen=True)
class RunProbe(Method[RunProbeResult]):
    """Run a function of your own on the items, a chunk at a time, and summarise its rows by group.

    The summary has the columns `n`, and `x_low`, `x_high` and `x_n` for each value `x`. Those names are refused in
    `values` and `by`.
    """

    name = "run_probe"
    result = RunProbeResult
    reader = "read_items"

    function: Annotated[
        ProbeFunction,
        Option(
            "Called as `function(model, chunk)`, it gives a DataFrame or a list of dicts. Each row has the `id` of its "
            "item, and depends on no other item."
        ),
    ]
    model: ModelOption
    items: Annotated[PairSource, Option("Texts, pairs or prompts, or a file of them.", recorded=False)]
    _: KW_ONLY
    values: Annotated[
        str | Iterable[str], Option("The columns to average. The finding is about the first.", flag="--value")
    ]
    by: Annotated[
        str | Iterable[str], Option("The columns that tell an item's rows apart, such as `layer`, or the input's.")
    ] = ()
    chunk_size: Annotated[int, Option("How many items the function gets at once.", least=1)] = 16

    def plan(self) -> Job:
        return RunProbeJob(self)


run_probe = public_function(RunProbe)


class RunProbeJob(Job):
    def __init__(self, options: RunProbe) -> None:
        super().__init__(runner_of(options.model), as_items(options.items))
        values = listed("values", options.values)
        by = [options.by] if isinstance(options.by, str) else list(dict.fromkeys(options.by))
        for name in values:
            if name in (*by, "id", "group"):
                raise InputError(f'"{name}" says what a row is, so it cannot be among the values.')
        require_distinct([*by, *columns_of_means(values)])
        self.arguments = {"values": values, "by": by}
        task = partial(_call_function, function=options.function, values=values, by=by)
        self.stage = Stage("table", task, chunked(self.inputs, (lambda pair: 1, options.chunk_size)))

    def stages(self) -> Stages:
        return (yield self.stage)

    def warn_about(self, result: Result) -> None:
        if without_rows := len(self.inputs) - result.table["id"].nunique():
            warn(f"The function gave no row for {without_rows} of {len(self.inputs)} items.")


def _call_function(
    runner: "Runner", pairs: Sequence[Pair], function: ProbeFunction, values: list[str], by: list[str]
) -> Tables:
    with unseen():
        table = _as_table(function(Model(runner), Pairs(pairs)))
    from_input = {"group", *(name for pair in pairs for name in pair.extra)}
    needed = list(dict.fromkeys(["id", *values, *(name for name in by if name not in from_input)]))
    if table.empty:
        table = pd.DataFrame(columns=needed)
    for name in needed:
        if name not in table:
            raise InputError(f'The function\'s rows have no column "{name}". They have: {", ".join(table)}.')

    index_of = {pair.id: index for index, pair in enumerate(pairs)}
    ids = table.pop("id").astype(str)
    strays = ids[~ids.isin(index_of)]
    if len(strays):
        raise InputError(f'The function gave a row with the id "{strays.iloc[0]}", which no item of its chunk has.')
    pair_of_row = [pairs[index_of[name]] for name in ids]
    for name in values:
        table[name] = _finite_numbers(table[name], pair_of_row)
    # A function may return the table of one of our probes, which has the input's columns already.
    for name in from_input.intersection(table).difference(values):
        in_input = [pair.group if name == "group" else pair.extra.get(name) for pair in pair_of_row]
        if table[name].astype(str).tolist() == in_input:
            del table[name]
        elif name == "group":
            raise InputError("The function's \"group\" is not its items'. Give the items their groups, or rename it.")

    # `with_columns` uses up a column "index", so the function's own is set aside under another name.
    table = with_columns(table.rename(columns={"index": "index "}).assign(index=ids.map(index_of)), pairs)
    table = table.rename(columns={"index ": "index"})
    for name in by:
        if name not in table:
            # An input column with a name that other probes keep for themselves, such as "token", has been prefixed.
            table[name] = pd.array([pair.extra.get(name, "") for pair in pair_of_row], dtype="str")
        elif not all(isinstance(cell, Hashable) for cell in table[name]):
            raise InputError(f'The column "{name}" holds lists, so a summary cannot go by it. Give a row for each.')
    return {"table": table}


def _as_table(returned: Any) -> pd.DataFrame:
    """Turn what the function returned into a table that can be saved."""
    if isinstance(returned, pd.DataFrame):
        table = returned.reset_index("id") if "id" in returned.index.names and "id" not in returned else returned
    else:
        is_list = isinstance(returned, Iterable) and not isinstance(returned, str | Mapping)
        rows = list(returned) if is_list else []
        if not is_list or not all(isinstance(row, Mapping) for row in rows):
            raise InputError(f"The function must give a DataFrame or a list of dicts, not {returned!r:.60}.")
        table = pd.DataFrame([{name: _as_python(cell) for name, cell in row.items()} for row in rows])
    table = table.reset_index(drop=True).rename(columns=str)
    try:
        table = table.assign(**{name: table[name].map(_as_python) for name in table.columns[table.dtypes == "object"]})
        pa.Table.from_pandas(table)
    except (pa.ArrowException, ValueError) as error:
        raise InputError(f"The function's rows cannot be saved: {first_line(error)}. Give numbers and texts.") from None
    return table


def _as_python(cell: Any) -> Any:
    """Turn a tensor, an array or one of numpy's numbers into Python's lists and numbers."""
    return cell.tolist() if hasattr(cell, "tolist") else cell


def _finite_numbers(column: pd.Series, pair_of_row: Sequence[Pair]) -> pd.Series:
    for cell, pair in zip(column.tolist(), pair_of_row, strict=True):
        if not isinstance(cell, int | float) or not math.isfinite(cell):
            raise InputError(
                f'{pair.where}: the function gave {cell!r:.60} as "{column.name}", which is not a finite number. '
                "Where an item has no value, give no row."
            )
    return column.astype(float)
