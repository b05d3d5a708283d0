"""What every result has."""

import json
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property
from html import escape
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from interp.arguments import checked
from interp.errors import InputError, printable
from interp.plots import theme
from interp.results import arrays, description, files, saving
from interp.results.marked import TEXTS, MarkedItem
from interp.results.text import compact, counted, interval

By = str | Iterable[str] | None
SHOWN_ROWS = 20
FEATURES = "The features: their «strongest tokens» in these texts, and the tokens that they promote"
MASKED = " The model is a masked one, so these are pseudo-log-likelihoods, in which a token also sees those after it."


class Result(ABC):
    """A probe's answer. `table` has a row per item and cell, and `meta` records how it was made.

    One row of the summary, `_lead`, is the source of the sentence, of the printed table's first row, of the mark in
    the figure and of the items' order. A subclass chooses it in `_leading`, and says it in `_finding`.
    """

    # What the probe asks, for a reader who was not there.
    _question: str
    # The column of `table` that says how strongly an item shows the finding.
    _measure: str
    _averaged: tuple[str, ...] = ()
    # Whether its numbers are tokens' log-probabilities, which a masked model does not really have.
    _scores_tokens = False

    def __init__(self, tables: files.Tables, meta: dict[str, Any], vectors: arrays.Arrays | None = None) -> None:
        self._tables = tables
        self._arrays = {} if vectors is None else vectors
        self.meta = meta

    @property
    def table(self) -> pd.DataFrame:
        return self._tables["table"]

    @property
    def partial(self) -> bool:
        """Whether the job was stopped before it had done every item."""
        return not self.meta["complete"]

    @property
    def _arguments(self) -> dict[str, Any]:
        return self.meta["arguments"]

    @checked()
    def summary(self, by: By = None) -> pd.DataFrame:
        """Means over groups with 95% intervals, split further by the columns `by`."""
        self._require_rows()
        columns = [by] if isinstance(by, str) else list(dict.fromkeys(() if by is None else by))
        for name in columns:
            if name not in self.table and name not in self._labels():
                raise InputError(f'There is no column "{name}". Choose from: {", ".join(self._labels())}.')
            if name not in self._labels():
                raise InputError(f'A summary cannot go by "{name}". Choose from: {", ".join(self._labels())}.')
        return self._summary(columns) if columns else self._cells.copy()

    def _labels(self) -> list[str]:
        """The columns that can split a summary: not those that it averages, nor those that hold lists."""
        first = self.table.iloc[0]
        return [name for name in self.table if name not in self._averaged and not isinstance(first[name], list)]

    @cached_property
    def _cells(self) -> pd.DataFrame:
        """The usual summary, which findings, figures and files all read."""
        return self._summary([])

    @cached_property
    def _lead(self) -> pd.Series:
        return self._cells.loc[[self._leading()]].astype(object).iloc[0]

    def figure(self) -> go.Figure:
        self._require_rows()
        figure = self._figure()
        return figure.update_layout(title_text=f"{figure.layout.title.text} (partial)") if self.partial else figure

    def finding(self) -> str:
        """The main finding in plain words."""
        if self.table.empty:
            return "Partial result: no item is finished yet." if self.partial else "The result has no rows."
        done = (
            f"Partial result, with rows of {self.table['id'].nunique()} of {self.meta['items']} items. "
            if self.partial
            else ""
        )
        pseudo = MASKED if self._scores_tokens and "masking" in self.meta else ""
        return done + self._finding(self._lead) + self._of_autoencoders() + pseudo

    def describe(self) -> str:
        """Say what was run, in a paragraph for a paper's methods.

        It names the model, the items, the columns that were read and those that were not, the edit, the metric with
        its unit, and the test. It ends with the first item as the model saw it, with the edited or read tokens in
        ⟦these brackets⟧ and the scored ones in ⟨these⟩. It needs no model, so it works on a result that was opened.
        """
        return f"{self._paragraph()}\n\n{self._marked.text()}" if self._marked else self._paragraph()

    def _paragraph(self) -> str:
        stopped = "The job was stopped before it had done every item." if self.partial else ""
        return " ".join(filter(None, [*self._setting(), self._procedure(), self._test(), stopped]))

    def _setting(self) -> list[str]:
        """The sentences on the model, the items and their columns."""
        records = self._records()
        return [
            description.model_in_words(self.meta, records),
            description.items_in_words(records),
            description.columns_in_words(self.meta),
        ]

    def _procedure(self) -> str:
        """What was done to which tokens, and what was measured. It must not need the table, which may be empty."""
        return ""

    def _test(self) -> str:
        """How the items' values were summarised and tested."""
        return description.MEAN_INTERVALS

    @property
    def _marked(self) -> MarkedItem | None:
        """The first item with its marks. Neither an older result nor a user's own probe has recorded its tokens."""
        meta = self.meta
        while meta.get("sources"):
            # A result that is worked out from others shows the item of the first of them.
            meta = next(iter(meta["sources"].values()))
        if meta.get("shown"):
            return MarkedItem.from_record(meta["shown"])
        records = self._tables["items"]["record"]
        return MarkedItem.as_given(json.loads(records.iloc[0])) if len(records) else None

    def _of_autoencoders(self) -> str:
        shares = sorted(self.meta.get("variance_explained", {}).values())
        if not shares:
            return ""
        span = " to ".join(dict.fromkeys(f"{share:.0%}" for share in (shares[0], shares[-1])))
        error = self._lead.get("error_effect")
        left_out = (
            ""
            if pd.isna(error)
            else f", and what it leaves out has an effect of {interval(self._lead, 'error_effect')}"
        )
        return f" The autoencoder explains {span} of the variance on these items{left_out}."

    def items(self) -> pd.DataFrame:
        """The items' texts, each with how strongly it shows the finding, the strongest first."""
        self._require_rows()
        values = self._headline_rows().groupby("id")[self._measure].mean().dropna()
        texts = pd.DataFrame(self._records()).set_index("id")
        shown = texts[[name for name in TEXTS if name in texts and texts[name].map(bool).any()]]
        if "corrupt" in shown and shown["corrupt"].equals(shown["clean"]):
            shown = shown.drop(columns="corrupt")
        joined = shown.drop(columns=self._measure, errors="ignore").join(values, how="inner")
        support = self._support(joined[self._measure]).reindex(joined.index).dropna()
        return joined.loc[support.sort_values(ascending=False, kind="stable").index].reset_index()

    @checked()
    def save(self, folder: str | PathLike[str]) -> Path:
        """Write the result into a folder that does not hold one yet."""
        return saving.save(self, Path(folder))

    @abstractmethod
    def _summary(self, by: list[str]) -> pd.DataFrame: ...

    @abstractmethod
    def _figure(self) -> go.Figure: ...

    @abstractmethod
    def _finding(self, row: pd.Series) -> str: ...

    @property
    def _keys(self) -> list[str]:
        """The columns that tell the summary's rows apart."""
        return []

    def _leading(self) -> Hashable:
        """The index of the summary's row that the finding is about."""
        return self._cells.index[0]

    def _headline(self) -> tuple[str, pd.Series]:
        """The name of the one value that stands for this result beside others, and a row that has it."""
        row = self._lead
        preferred = ("accuracy", "spearman", "auc", "value", self._measure, "logp")
        valued = [name for name in row.index if f"{name}_low" in row] or self._cells.select_dtypes(float).columns
        return next((name for name in (*preferred, *valued) if pd.notna(row.get(name))), "n"), row

    def _shown_rows(self) -> pd.DataFrame:
        """The summary's rows that matter most, in the order for a screen."""
        return self._cells

    def _overview(self) -> pd.DataFrame:
        rows = self._shown_rows()
        return pd.concat(
            [self._cells.loc[[self._lead.name], rows.columns], rows.drop(self._lead.name, errors="ignore")]
        )

    def _headline_rows(self) -> pd.DataFrame:
        """The rows of `table` that the finding is about."""
        return rows_of(self.table, self._lead, self._keys)

    def _support(self, values: pd.Series) -> pd.Series:
        """By id, how far each item bears the finding out, given its mean of the measure."""
        return -values if self._lead.get(self._measure, 0) < 0 else values

    def _more(self) -> dict[str, go.Figure | pd.DataFrame]:
        """Give the report further figures and tables, by their titles."""
        return {FEATURES: self._tables["features"]} if "features" in self._tables else {}

    def _stated(self, row: pd.Series, name: str, unit: str = "") -> str:
        """Such as "0.42 nats (95% interval 0.31 to 0.53), over 8 items"."""
        count = row["n"] if pd.isna(row.get(f"{name}_n")) else row[f"{name}_n"]
        behind = f"{counted(count, 'group')} of items" if self._is_grouped else counted(count, "item")
        return f"{interval(row, name, unit)}, over {behind}"

    @property
    def _is_grouped(self) -> bool:
        """Whether some group has several items."""
        return self.table["group"].nunique() < self._count

    @property
    def _count(self) -> int:
        """How many items the table has."""
        return self.table["id"].nunique()

    @property
    def _model(self) -> str:
        return self.meta["model"] + " (edited)" * bool(self.meta.get("edits"))

    def _extra(self, name: str, remedy: str) -> pd.DataFrame:
        if name not in self._tables:
            raise InputError(
                f"This result has no {name}. {'Run the same call again to finish it.' if self.partial else remedy}"
            )
        return self._tables[name]

    def _records(self) -> list[dict[str, Any]]:
        return self._parsed_items

    @cached_property
    def _parsed_items(self) -> list[dict[str, Any]]:
        """One finding looks at the items several times, so their JSON is parsed once."""
        return [json.loads(record) for record in self._tables["items"]["record"]]

    def _require_rows(self) -> None:
        if self.table.empty:
            raise InputError(self.finding())

    def _panels(self, title: str, names: Sequence[str] = ("",), **options: Any) -> go.Figure:
        return theme.panels(f"{title} · {self._model.rstrip('/').rpartition('/')[2]}", names, **options)

    def __repr__(self) -> str:
        heading = f"{self.meta['probe']} on {self._model}\n{self.finding()}"
        if self._marked:
            heading += f"\n\n{self._marked.text()}"
        if self.table.empty:
            return printable(heading)
        overview = self._overview()
        more = f"\n… and {len(overview) - SHOWN_ROWS:,} more rows" if len(overview) > SHOWN_ROWS else ""
        return printable(f"{heading}\n\n{compact(overview[:SHOWN_ROWS]).to_string(index=False)}{more}")

    def _repr_html_(self) -> str:
        heading = f"<p><b>{self.meta['probe']}</b> on {escape(self._model)}. {escape(self.finding())}</p>"
        if self._marked:
            heading += self._marked.html()
        table = "" if self.table.empty else compact(self._overview()[:SHOWN_ROWS]).to_html(index=False)
        # These classes keep a notebook from reading dollar signs as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{heading}{table}</div>'


def rows_of(table: pd.DataFrame, row: pd.Series, keys: Sequence[str]) -> pd.DataFrame:
    """Those that have the row's value, or like it none, in each of `keys`."""
    for key in keys:
        table = table[table[key].isna() if pd.isna(row[key]) else (table[key] == row[key]).fillna(False)]
    return table


def merged_keys(by: list[str], natural: list[str], always: Sequence[str] = ()) -> list[str]:
    """`by` splits the `natural` rows further, unless it names some of their columns itself."""
    return list(dict.fromkeys([*by, *always] if set(by) & set(natural) else [*by, *natural]))
