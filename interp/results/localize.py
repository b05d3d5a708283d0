"""Whether sites chosen on some items work on others, and better than random ones."""

from collections.abc import Hashable

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from interp.analysis import intervals
from interp.analysis.statistics import bonferroni, means, sign_flip_p, with_counts
from interp.results import description, edit_words, theme
from interp.results.base import merged_keys
from interp.results.edit_words import edit_in_words, effect_sign, effect_unit, has_sides, metric_in_words, patches_clean
from interp.results.features import WithFeatures
from interp.results.text import counted, doubt, listing, number

VALUES = ["effect", "random_effect"]


def _fold_weights(folds: pd.Series) -> np.ndarray:
    """Every fold counts alike, as each tests a choice of its own."""
    return len(folds) / max(folds.nunique(), 1) / folds.map(folds.value_counts()).to_numpy(float)


def _tests(differences: pd.Series, folds: pd.Series, seed: int) -> dict[str, float]:
    """Neither calls it an effect where the mean that is shown is none, nor `p_by_fold` where any fold has none."""
    weighted = differences * _fold_weights(folds)
    pooled = differences if weighted.mean() > 0 or differences.mean() <= 0 else weighted
    by_fold = pd.Series([sign_flip_p(own.to_numpy(), seed) for _, own in differences.groupby(folds)], dtype=float)
    agree = (differences.groupby(folds).mean() > 0).all()
    return {
        "p": sign_flip_p(pooled.to_numpy(), seed),
        "p_by_fold": bonferroni(by_fold).min() if agree else bonferroni(by_fold).max(),
    }


class HeldOutResult(WithFeatures):
    _question = "Do the sites that carry the difference on some items carry it on others?"
    _measure = "effect"
    _averaged = ("effect", "random_effect")
    _natural: tuple[str, ...] = ("site", "k", "direction")

    def _by_group(self, keys: list[str]) -> pd.DataFrame:
        """Responses are averaged within an item, and then items within a group."""
        table = self.table.assign(item=self.table.get("item", self.table["id"]))
        outer = list(dict.fromkeys([*keys, "fold", "group"]))
        items = table.groupby(list(dict.fromkeys([*outer, "item"])), sort=False, dropna=False)[VALUES].mean()
        return items.groupby(outer, sort=False, dropna=False).mean().reset_index()

    def _interval(self, values: np.ndarray, weights: np.ndarray | None, seed: int) -> tuple[float, float]:
        if self._arguments.get("interval") == "bootstrap":
            return intervals.by_bootstrap(values, weights, seed)
        return intervals.of_mean(values, weights)

    def _summary(self, by: list[str]) -> pd.DataFrame:
        keys = merged_keys(by, list(self._natural), always=self._natural)
        seed, sign = self._arguments["seed"], effect_sign(self._arguments)
        rows, counts = [], []
        for key, groups in self._by_group(keys).groupby(keys, sort=False, dropna=False):
            row = dict(zip(keys, key, strict=True)) | {"n": len(groups)}
            groups = groups.assign(over_random=groups["effect"] - groups["random_effect"])
            counts.append(groups[[*VALUES, "over_random"]].count())
            for value in (*VALUES, "over_random"):
                own = groups.dropna(subset=value)
                weights = _fold_weights(own["fold"])
                row[value] = (own[value] * weights).mean()
                row[f"{value}_low"], row[f"{value}_high"] = self._interval(own[value].to_numpy(), weights, seed)
            tested = groups.dropna(subset="over_random")
            rows.append(row | _tests(sign * tested["over_random"], tested["fold"], seed))
        summary = pd.DataFrame(rows)
        summary.insert(len(summary.columns) - 1, "p_corrected", bonferroni(summary["p"]))
        if "error_effect" in self.table:
            errors = means(self.table, keys, ["error_effect"]).drop(columns="n")
            summary = summary.merge(errors, on=keys, how="left")
        return with_counts(summary, pd.DataFrame(counts))

    @property
    def _keys(self) -> list[str]:
        return list(self._natural)

    def _leading(self) -> Hashable:
        """The setting that beats random sites by most, in the direction that sites were ranked in."""
        cells = self._cells
        strength = cells["over_random"] if cells["over_random"].notna().any() else cells["effect"]
        return (strength * effect_sign(self._arguments)).idxmax()

    def _chosen(self, rows: pd.DataFrame) -> pd.DataFrame:
        """The sites that each fold was patched at."""
        return rows.drop_duplicates([*self._keys, "fold"]).sort_values([*self._keys, "fold"])[
            [*self._keys, "fold", "sites"]
        ]

    def _more(self) -> dict[str, go.Figure | pd.DataFrame]:
        chosen = self._chosen(self.table)
        return super()._more() | {
            "The sites of the finding": self._map_of_sites(),
            "The sites that were chosen without each fold": chosen.assign(sites=chosen["sites"].map(", ".join)),
        }

    def _map_of_sites(self) -> go.Figure:
        figure = self._panels(f"The top {self._lead['k']} of {self._lead['site']}", height=340)
        for index, row in enumerate(self._chosen(self._headline_rows()).itertuples()):
            places = [[*map(int, site.split(".")[1:]), row.fold][:2] for site in row.sites]
            marker = {"color": theme.colour(index), "size": 9 + 6 * index, "symbol": "circle-open", "line_width": 2}
            x, y = zip(*places, strict=True)
            figure.add_scatter(x=x, y=y, mode="markers", marker=marker, name=f"fold {row.fold}", hovertext=row.sites)
        has_units = self._headline_rows()["sites"].iloc[0][0].count(".") == 2
        figure.update_yaxes(
            title="unit" if has_units else "fold", tickformat="d", dtick=None if has_units else 1, zeroline=False
        )
        return figure.update_xaxes(title="layer", dtick=1, zeroline=False)

    def _procedure(self) -> str:
        arguments, records = self._arguments, self._records()
        sizes = description.and_list(arguments["k"])
        if "found" in arguments:
            sentences = [
                f"The top {sizes} sites found on {description.and_list(list(arguments['found']))} were tried on "
                f"{description.and_list(list(arguments['pairs']))}, each on groups that they were not chosen on."
            ]
        else:
            estimated = "" if arguments["method"] == "exact" else "estimated "
            sentences = [
                f"The groups were split into {arguments['folds']} folds. For each fold, the sites of "
                f"{description.and_list(arguments['sites'])} in {description.layers_in_words(arguments['layers'])} "
                f"were ranked by their mean {estimated}{arguments['rank_by']} on the other folds, and the top {sizes} "
                "of each kind were then edited together on that fold."
            ]
        target = f"those sites at {edit_words.at_in_words(arguments['at'], records)}"
        for direction in arguments["direction"]:
            edit = edit_words.edit_in_words(arguments, edit_words.has_sides(records), direction, target)
            sentences += [
                edit_words.edit_as_sentence(edit),
                edit_words.effect_as_sentences(arguments, records, direction),
            ]
        sentences.append(
            f"Each group was also run with {counted(arguments['controls'], 'random set')} of as many sites."
        )
        return " ".join(sentences) + edit_words.unedited_note(arguments, records)

    def _test(self) -> str:
        how = "a percentile bootstrap" if self._arguments.get("interval") == "bootstrap" else "Student's t"
        return (
            "Values were averaged within each group, then within each fold, and then over folds, with 95% intervals "
            f"by {how}. Chosen sites were set against random ones by flipping the groups' signs: p does so over all "
            "groups, and p_by_fold within each fold. The finding rests on p_by_fold, corrected for the number of "
            "settings."
        )

    def _finding(self, row: pd.Series) -> str:
        cells, records = self._cells, self._records()
        route = f", found on {row['found_on']} and tried on {row['tried_on']}," if "found_on" in row else ""
        among = f" (the strongest of {len(cells)} settings)" if len(cells) > 1 else ""
        clean = patches_clean(self._arguments, row["direction"])
        edit = edit_in_words(self._arguments, has_sides(records), row["direction"]).replace(" it", " each", 1)
        change = "raises" if (row["effect"] > 0) != clean else "lowers"
        finding = (
            f"On held-out items{among}, the top {row['k']} of {row['site']}{route} have a "
            f"{'necessity' if clean else 'sufficiency'} effect of "
            f"{self._stated(row, 'effect', effect_unit(self._arguments))}."
            f"{doubt(row, 'effect')}"
        )
        if row["effect"]:
            finding += f" {edit} {change} {metric_in_words(self._arguments['metric'], records)}."
        sets = list(
            dict.fromkeys(listing(sorted(own, key=_in_order)) for own in self._chosen(self._headline_rows())["sites"])
        )
        finding += (
            f" They are {sets[0]}."
            if len(sets) == 1
            else f" By fold, they are: {'; '.join(sets[:3])}{'; …' * (len(sets) > 3)}."
        )
        if pd.isna(row["p"]):
            return finding
        return (
            f"{finding} Random sites give {number(row['random_effect'])}, and the chosen ones beat them in "
            f"{(cells['p_corrected'] < 0.05).sum()} of {counted(cells['p'].count(), 'test')} (corrected p < 0.05)."
        )


def _in_order(site: str) -> list[int]:
    return list(map(int, site.split(".")[1:]))


class LocalizeResult(HeldOutResult):
    @property
    def ranking(self) -> pd.DataFrame:
        """List, for each `fold`, every site's `score` and `rank` on the items of the other folds."""
        return self._extra("ranking", "")

    def _figure(self) -> go.Figure:
        cells = list(self._cells.groupby(["site", "direction"], sort=False))
        names = [f"{site}, {direction}" for (site, direction), _ in cells]
        figure = self._panels("Held-out effect of the top k sites", names, across=3, shared_yaxes="all")
        for index, (_, rows) in enumerate(cells):
            place = theme.place_of(figure, index)
            theme.add_points(figure, rows, rows["k"], "effect", "chosen", 0, lead=self._lead, **place)
            theme.add_points(figure, rows, rows["k"], "random_effect", "random", 7, **place)
        return figure.update_xaxes(title="k").update_yaxes(title=f"effect ({effect_unit(self._arguments)})", col=1)
