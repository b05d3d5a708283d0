"""Where the difference is carried: an effect for every cell."""

from functools import cached_property

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from interp.analysis.statistics import means, pearson
from interp.errors import InputError
from interp.results import theme
from interp.results.base import merged_keys
from interp.results.patch import EffectResult, effect_sign
from interp.results.text import number

PLACE = ["site", "layer", "position", "span", "part", "unit"]
MOST_UNITS_IN_A_GRID = 128

# What the units of a site are, where they are not heads.
UNITS = {"neuron": "neuron", "router": "expert", "expert": "expert"}


def cell_keys(table: pd.DataFrame, by_part: bool = False) -> list[str]:
    """The columns that tell cells apart. Items of one shape share positions, and others only spans."""
    keys = ["site", "layer"]
    if "span" in table:
        first = table.drop_duplicates(["id", "position"])
        shapes = first.groupby("position")["span"].agg(["size", "nunique"])
        alike = (shapes["size"] == first["id"].nunique()).all() and (shapes["nunique"] == 1).all()
        keys += ["span", "part"] if by_part else ["position"] if alike else ["span"]
    return keys + ["unit"] * bool(table["unit"].notna().any())


class SweepResult(EffectResult):
    def verification(self) -> pd.DataFrame:
        """The cells that `verify=` measured again: their mean estimated `effect` beside the exact one."""
        if "exact_effect" not in self.table:
            raise InputError('Nothing was verified. Sweep with method="attribution" or "integrated", and verify=N.')
        checked = self.table.dropna(subset="exact_effect")
        return means(checked, self._keys, ["effect", "exact_effect"])

    @property
    def _estimated(self) -> bool:
        return self._arguments.get("method", "exact") != "exact"

    @cached_property
    def _keys(self) -> list[str]:
        return cell_keys(self.table, by_part=self.meta["probe"] == "trace")

    def _summary(self, by: list[str]) -> pd.DataFrame:
        replaces = set(by) & set(PLACE)
        keys = merged_keys(by, PLACE, always=["site"]) if replaces else merged_keys(by, self._keys)
        summary = self._effects(self.table, keys)
        if "position" in keys and "token" in self.table and "token" not in keys:
            tokens = self.table.drop_duplicates("position").set_index("position")["token"]
            summary.insert(keys.index("position") + 1, "token", summary["position"].map(tokens))
        return summary.assign(estimate=self._arguments["method"]) if self._estimated else summary

    def _overview(self) -> pd.DataFrame:
        return self._cells.sort_values("effect", key=abs, ascending=False, kind="stable")

    def _strongest(self) -> pd.Series:
        return self._cells.loc[(self._cells["effect"].fillna(0) * effect_sign(self._arguments)).idxmax()]

    def _headline_rows(self) -> pd.DataFrame:
        best = self._strongest()[self._keys].dropna()
        return self.table[(self.table[best.index] == best).all(axis=1)]

    def _finding(self) -> str:
        best = self._strongest()
        place = f"{best['site']}.{best['layer']}" + ("" if pd.isna(best.get("unit")) else f".{best['unit']}")
        if "token" in best:
            place += f' at "{best["token"].strip()}" (position {best["position"]})'
        elif "span" in best:
            place += (
                f" at the {best['part']} token of {best['span']}" if "part" in best else f" in the span {best['span']}"
            )
        finding = f"The largest {self._value} is that of {place}: {self._size(best)}"
        if "exact_effect" in self.table:
            cells = self.verification()
            estimated, exact = cells["effect"].to_numpy(), cells["exact_effect"].to_numpy()
            error = np.linalg.norm(estimated - exact) / (np.linalg.norm(exact) or np.nan)
            finding += (
                f" Measured exactly, the top {len(cells)} cells show a relative error of {number(float(error))} "
                f"and a correlation of {number(float(pearson(estimated, exact)))}."
            )
        return finding

    @property
    def _value(self) -> str:
        if self.meta["probe"] == "logit_attribution":
            return "direct effect"
        return "estimated effect" if self._estimated else "effect"

    def _title(self) -> str:
        arguments = self._arguments
        if self.meta["probe"] == "trace":
            return f"Causal tracing, with noise on {arguments['span']}"
        if self.meta["probe"] == "logit_attribution":
            return "Direct logit attribution, clean minus corrupt"
        how = arguments["direction"] if arguments["replace_with"] == "pair" else f"{arguments['replace_with']} ablation"
        if self.meta["probe"] == "path_patch":
            receivers = arguments["receivers"]
            return f"Paths to {', '.join(receivers) if len(receivers) <= 4 else f'{len(receivers)} receivers'} ({how})"
        estimate = f", estimate by {arguments['method']}" if self._estimated else ""
        at = {"each": "each token", "all": "all tokens", "last": "the last token"}.get(arguments["at"], arguments["at"])
        return f"Patching at {at} ({how}{estimate})"

    def _figure(self) -> go.Figure:
        value = f"{self._value} ({self._unit})"
        sites = dict(list(self._cells.groupby("site", sort=False)))
        grids = {
            s: cells
            for s, cells in sites.items()
            if "span" in self.table or cells.get("unit", pd.Series()).notna().any()
        }
        lines = {site: cells for site, cells in sites.items() if site not in grids}
        height = max(440, 200 + 12 * self.table["layer"].nunique())
        figure = self._panels(self._title(), [*grids, *[""] * bool(lines)], height=height)
        for row, cells in enumerate(grids.values(), 1):
            self._add_panel(figure, cells, value, row)
        for index, (site, cells) in enumerate(lines.items()):
            theme.add_line(figure, cells, "layer", "effect", site, index, row=len(grids) + 1)
            figure.update_xaxes(title="layer", zeroline=False, row=len(grids) + 1).update_yaxes(
                title=value, row=len(grids) + 1
            )
        return figure.update_layout(showlegend=bool(lines), legend={"y": 0, "yanchor": "bottom"} if grids else {})

    def _add_panel(self, figure: go.Figure, cells: pd.DataFrame, value: str, row: int) -> None:
        units = cells["unit"].nunique() if "unit" in cells else 0
        if units > MOST_UNITS_IN_A_GRID or (units and "span" in self.table):
            top = cells.sort_values("effect", key=abs, ascending=False)[:30]
            labels = [".".join(map(str, key)) for key in top[self._keys[1:]].itertuples(index=False)]
            theme.add_points(figure, top, labels, "effect", "", 0, row=row)
            figure.update_xaxes(title=f"the largest cells, as {'.'.join(self._keys[1:])}", row=row).update_yaxes(
                title=value, row=row
            )
        elif units:
            grid = cells.astype({"unit": int}).pivot(index="layer", columns="unit", values="effect")
            theme.add_heatmap(figure, grid, UNITS.get(cells["site"].iloc[0], "head"), "layer", value, row)
        elif "position" in cells:
            grid = cells.pivot(index="layer", columns="position", values="effect")
            tokens = cells.groupby("position")["token"].first()
            grid.columns = theme.token_labels(tokens, tokens.index)
            several = self.table["id"].nunique() > 1
            theme.add_heatmap(figure, grid, f"token{' of the first pair' * several} (position)", "layer", value, row)
        else:
            keys = [key for key in ("span", "part") if key in cells]
            starts = self.table.groupby("span")["position"].mean()
            order = cells.assign(start=cells["span"].map(starts)).sort_values(["start", *keys], key=_reading_order)
            labels = order[keys].agg(": ".join, axis=1).map(theme.literal)
            grid = order.assign(label=labels).pivot(index="layer", columns="label", values="effect")
            theme.add_heatmap(figure, grid[labels.unique()], "span (mean over its tokens)", "layer", value, row)


def _reading_order(column: pd.Series) -> pd.Series:
    return column.map(["first", "middle", "last"].index) if column.name == "part" else column
