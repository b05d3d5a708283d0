"""A probe of one's own, with the chunks, workers, intervals and report of ours."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias, Unpack

import numpy as np
import pandas as pd
import pyarrow as pa

from interp.arguments import checked, listed
from interp.engine.runner import Runner
from interp.errors import InputError, first_line, require_count, warn
from interp.jobs.chunks import chunked
from interp.jobs.estimate import for_real
from interp.jobs.old import JobOptions, run_job
from interp.jobs.progress import unseen
from interp.methods.behaviour.run_probe_result import RunProbeResult
from interp.methods.inputs import PairSource, as_items, with_columns
from interp.model import Model, runner_of
from interp.results.files import Tables
from interp.stats.statistics import columns_of_means, require_distinct
from interp.stimuli.pairs import Pair, Pairs

Rows: TypeAlias = pd.DataFrame | Iterable[Mapping[str, Any]]


@checked()
def run_probe(
    function: Callable[[Model, Pairs], Rows],
    model: Model,
    items: PairSource,
    *,
    values: str | Iterable[str],
    by: str | Iterable[str] = (),
    chunk_size: int = 16,
    **job: Unpack[JobOptions],
) -> RunProbeResult:
    """Call `function(model, chunk)` on the items, a chunk at a time, and summarise its rows by group.

    The function gives a DataFrame or a list of dicts. Each row has the `id` of its item, and depends on no other item.

    Args:
        values: the columns to average. The first is the headline.
        by: the columns that tell an item's rows apart, such as "layer", or any of the input's.

    The summary has the columns `n`, and `x_low`, `x_high` and `x_n` for each value `x`. Those names are refused in
    `values` and `by`.
    """
    runner, pairs, values = runner_of(model, masked=True), as_items(items), listed("values", values)
    by = [by] if isinstance(by, str) else list(dict.fromkeys(by))
    require_count("chunk_size", chunk_size)
    if wrong := [name for name in values if name in (*by, "id", "group")]:
        raise InputError(f'"{wrong[0]}" says what a row is, so it cannot be among the values.')
    require_distinct([*by, *columns_of_means(values)])
    task = partial(_rows, function=function, values=values, by=by)
    chunks = chunked(pairs, (lambda pair: 1, chunk_size))
    arguments = {"function": function, "values": values, "by": by, "chunk_size": chunk_size}
    result = run_job(
        RunProbeResult,
        "run_probe",
        runner,
        pairs,
        arguments,
        len(pairs),
        lambda job: job.map("table", task, chunks),
        job,
    )
    if silent := len(pairs) - result.table["id"].nunique():
        warn(f"The function gave no row for {silent} of {len(pairs)} items.")
    return result


def _rows(
    runner: Runner, pairs: Sequence[Pair], function: Callable[[Model, Pairs], Rows], values: list[str], by: list[str]
) -> Tables:
    with for_real(), unseen():
        table = _as_table(function(Model(runner), Pairs(pairs)))
    extra = {name for pair in pairs for name in pair.extra}
    if table.empty:
        table = pd.DataFrame(columns=["id", *values, *(name for name in by if name not in (*extra, "id", "group"))])
    if missing := [
        name for name in ("id", *values, *by) if name not in table and not (name in by and name in (*extra, "group"))
    ]:
        raise InputError(f'The function\'s rows have no column "{missing[0]}". They have: {", ".join(table)}.')
    places = {pair.id: index for index, pair in enumerate(pairs)}
    ids = table.pop("id").astype(str)
    if len(strays := ids[~ids.isin(places)]):
        raise InputError(f'The function gave a row with the id "{strays.iloc[0]}", which no item of its chunk has.')
    owners = [pairs[places[name]] for name in ids]
    for name in values:
        table[name] = _numbers(table[name], owners)
    # The tables of our own probes have the input's columns already.
    for name in [name for name in ("group", *extra) if name in table and name not in values]:
        if table[name].astype(str).tolist() == [
            pair.group if name == "group" else pair.extra.get(name) for pair in owners
        ]:
            del table[name]
        elif name == "group":
            raise InputError("The function's \"group\" is not its items'. Give the items their groups, or rename it.")
    table = with_columns(table.rename(columns={"index": "index "}).assign(index=ids.map(places)), pairs)
    table = table.rename(columns={"index ": "index"})
    for name in by:
        if name not in table:
            # An input column with a name that other probes keep for themselves, such as "token", has been prefixed.
            table[name] = pd.array([pair.extra.get(name, "") for pair in owners], dtype="str")
        elif not all(isinstance(cell, Hashable) for cell in table[name]):
            raise InputError(f'The column "{name}" holds lists, so a summary cannot go by it. Give a row for each.')
    return {"table": table}


def _as_table(rows: Any) -> pd.DataFrame:
    if not isinstance(rows, pd.DataFrame):
        listing: list[Any] = (
            list(rows) if isinstance(rows, Iterable) and not isinstance(rows, str | Mapping) else [None]
        )
        if not all(isinstance(row, Mapping) for row in listing):
            raise InputError(f"The function must give a DataFrame or a list of dicts, not {rows!r:.60}.")
        rows = pd.DataFrame([{name: _plain(cell) for name, cell in row.items()} for row in listing])
    table = rows.reset_index("id") if "id" in rows.index.names and "id" not in rows else rows
    table = table.reset_index(drop=True).rename(columns=str)
    try:
        table = table.assign(**{name: table[name].map(_plain) for name in table.columns[table.dtypes == "object"]})
        pa.Table.from_pandas(table)
    except (pa.ArrowException, ValueError) as error:
        raise InputError(f"The function's rows cannot be saved: {first_line(error)}. Give numbers and texts.") from None
    return table


def _plain(cell: Any) -> Any:
    return cell.tolist() if hasattr(cell, "tolist") else cell


def _numbers(column: pd.Series, owners: Sequence[Pair]) -> pd.Series:
    numbers = pd.Series(
        [float(cell) if isinstance(cell, int | float) else np.nan for cell in column.tolist()], dtype=float
    )
    if len(wrong := np.flatnonzero(~np.isfinite(numbers))):
        raise InputError(
            f'{owners[wrong[0]].where}: the function gave {column.tolist()[wrong[0]]!r:.60} as "{column.name}", which '
            "is not a finite number. Where an item has no value, give no row."
        )
    return numbers
