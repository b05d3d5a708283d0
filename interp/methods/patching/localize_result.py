"""Whether sites chosen on some items work on others, and better than random ones."""

from collections.abc import Hashable
from functools import cached_property

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from interp.methods.patching.comparisons import LocalizeComparison
from interp.methods.patching.effect_result import effect_size
from interp.methods.patching.with_features import WithFeatures
from interp.plots import theme
from interp.results import description, edit_words
from interp.results.base import merged_keys
from interp.results.columns import Columns
from interp.results.edit_words import edit_in_words, effect_sign, effect_unit, has_sides, metric_in_words, patches_clean
from interp.results.text import and_list, counted, direction_of, doubt, listing, number, p_value
from interp.stats import intervals
from interp.stats.picking import LEVEL, Pick
from interp.stats.statistics import bonferroni, means, sign_flip_p, sign_flip_p_of_picked, with_counts

VALUES = ["effect", "random_effect"]
# With fewer groups in every fold, p_by_fold is above the level even if all of them agree: 2 folds / 2 ** 5 = 0.06.
FEWEST_IN_A_FOLD = 6


def _fold_weights(folds: pd.Series) -> np.ndarray:
    """Every fold counts alike, as each tests a choice of its own."""
    return len(folds) / max(folds.nunique(), 1) / folds.map(folds.value_counts()).to_numpy(float)


def _tests(differences: pd.Series, folds: pd.Series, seed: int) -> dict[str, float]:
    """Neither calls it an effect where the mean that is shown is none, nor `p_by_fold` where any fold has none."""
    weighted = differences * _fold_weights(folds)
    pooled = differences if weighted.mean() > 0 or differences.mean() <= 0 else weighted
    by_fold = [sign_flip_p(in_fold.to_numpy(), seed) for _, in_fold in differences.groupby(folds)]
    return {
        "p": sign_flip_p(pooled.to_numpy(), seed),
        "p_by_fold": _over_folds(by_fold, agree=(differences.groupby(folds).mean() > 0).all()),
    }


def _over_folds(p_by_fold: list[float], agree: bool) -> float:
    """One fold's test is enough if the folds `agree` on the sign. Otherwise the weakest counts."""
    corrected = bonferroni(pd.Series(p_by_fold, dtype=float))
    return corrected.min() if agree else corrected.max()


class HeldOutResult(WithFeatures):
    question = "Do the sites that carry the difference on some items carry it on others?"
    _natural: tuple[str, ...] = ("site", "k", "direction")

    @property
    def columns(self) -> Columns:
        return Columns(
            keys=self._natural,
            values=("effect", "random_effect"),
            details=(
                "fold",
                "layers",
                "sites",
                "metric_clean",
                "metric_corrupt",
                "metric_patched",
                "error_effect",
                "noise_floor",
            ),
        )

    def _by_group(self, keys: list[str]) -> pd.DataFrame:
        """Responses are averaged within an item, and then items within a group."""
        table = self.table.assign(item=self.table.get("item", self.table["id"]))
        outer = list(dict.fromkeys([*keys, "fold", "group"]))
        items = table.groupby(list(dict.fromkeys([*outer, "item"])), sort=False, dropna=False)[VALUES].mean()
        return items.groupby(outer, sort=False, dropna=False).mean().reset_index()

    def _interval(self, values: np.ndarray, weights: np.ndarray | None, seed: int) -> tuple[float, float]:
        if self.arguments.get("interval") == "bootstrap":
            return intervals.by_bootstrap(values, weights, seed)
        return intervals.of_mean(values, weights)

    def _summarise(self, by: list[str]) -> pd.DataFrame:
        keys = merged_keys(by, list(self._natural), always=self._natural)
        seed, sign = self.arguments["seed"], effect_sign(self.arguments)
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

    @cached_property
    def _candidates(self) -> pd.DataFrame:
        """The rows that the finding picks from. One with no controls, or too few groups to test, gives way."""
        cells = self.default_summary
        if cells["over_random"].notna().any():
            cells = cells.dropna(subset="over_random")
        sizes = self.table.groupby([*self._summary_keys, "fold"])["group"].nunique().groupby(self._summary_keys).max()
        is_testable = cells.join(sizes, on=self._summary_keys)["group"] >= FEWEST_IN_A_FOLD
        return cells[is_testable] if is_testable.any() else cells

    def _choose_leading_row(self) -> Hashable:
        """The setting that beats random sites by most, in the direction that sites were ranked in."""
        cells = self._candidates
        strength = cells["over_random"] if cells["over_random"].notna().any() else cells["effect"]
        return (strength * effect_sign(self.arguments)).idxmax()

    def _chosen(self, rows: pd.DataFrame) -> pd.DataFrame:
        """The sites that each fold was patched at."""
        return rows.drop_duplicates([*self._summary_keys, "fold"]).sort_values([*self._summary_keys, "fold"])[
            [*self._summary_keys, "fold", "sites"]
        ]

    def report_extras(self) -> dict[str, go.Figure | pd.DataFrame]:
        chosen = self._chosen(self.table)
        return super().report_extras() | {
            "The sites of the finding": self._map_of_sites(),
            "The sites that were chosen without each fold": chosen.assign(sites=chosen["sites"].map(", ".join)),
        }

    def _map_of_sites(self) -> go.Figure:
        figure = self._new_figure(f"The top {self._leading_row['k']} of {self._leading_row['site']}", height=340)
        for index, row in enumerate(self._chosen(self._rows_behind_finding()).itertuples()):
            places = [[*map(int, site.split(".")[1:]), row.fold][:2] for site in row.sites]
            marker = {"color": theme.colour(index), "size": 9 + 6 * index, "symbol": "circle-open", "line_width": 2}
            x, y = zip(*places, strict=True)
            figure.add_scatter(x=x, y=y, mode="markers", marker=marker, name=f"fold {row.fold}", hovertext=row.sites)
        has_units = self._rows_behind_finding()["sites"].iloc[0][0].count(".") == 2
        figure.update_yaxes(
            title="unit" if has_units else "fold", tickformat="d", dtick=None if has_units else 1, zeroline=False
        )
        return figure.update_xaxes(title="layer", dtick=1, zeroline=False)

    def _describe_procedure(self) -> str:
        arguments, records = self.arguments, self.records()
        sizes = and_list(arguments["k"])
        if "found" in arguments:
            sentences = [
                f"The top {sizes} sites found on {and_list(list(arguments['found']))} were tried on "
                f"{and_list(list(arguments['pairs']))}, each on groups that they were not chosen on."
            ]
        else:
            estimated = "" if arguments["method"] == "exact" else "estimated "
            sentences = [
                f"The groups were split into {arguments['folds']} folds. For each fold, the sites of "
                f"{and_list(arguments['sites'])} in {description.layers_in_words(arguments['layers'])} "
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

    def _describe_statistics(self) -> str:
        how = "a percentile bootstrap" if self.arguments.get("interval") == "bootstrap" else "Student's t"
        return (
            "Values were averaged within each group, then within each fold, and then over folds, with 95% intervals "
            f"by {how}. Chosen sites were set against random ones by flipping the groups' signs: p does so over all "
            "groups, and p_by_fold within each fold. The finding rests on p_by_fold, corrected for the number of "
            "settings."
        )

    @cached_property
    def _test_of_finding(self) -> Pick:
        """The leading row's `p_by_fold`, allowing for its being the best row. Without controls, it tests the effect."""
        groups = self._by_group(self._summary_keys).merge(self._candidates[self._summary_keys])
        controls = groups["random_effect"] if self.default_summary["over_random"].notna().any() else 0
        groups["value"] = effect_sign(self.arguments) * (groups["effect"] - controls)
        groups = groups.dropna(subset="value")
        lead = tuple(self._leading_row[self._summary_keys])
        by_fold, agree = [], True
        for _, in_fold in groups.groupby("fold"):
            wide = in_fold.pivot_table("value", "group", self._summary_keys, sort=False)
            if lead in wide:
                picked = wide.columns.get_loc(lead)
                by_fold.append(sign_flip_p_of_picked(wide.to_numpy(float), picked, self.arguments["seed"]))
                agree = agree and wide[lead].mean() > 0
        return Pick(_over_folds(by_fold, agree), len(self._candidates))

    def _state_finding(self, row: pd.Series) -> str:
        arguments, records = self.arguments, self.records()
        chosen, tried = "some items", "held-out items"
        if "found_on" in row:
            chosen, tried = f'"{row["found_on"]}"', f'held-out items of "{row["tried_on"]}"'
        best = (
            f" What follows is the strongest of {self._test_of_finding.among} settings."
            if self._test_of_finding.among > 1
            else ""
        )
        if len(self.default_summary) > self._test_of_finding.among:
            best += " The table's other settings have too few sites or groups for a test."
        target = f"the top {row['k']} of {row['site']} at {edit_words.at_in_words(arguments['at'], records)}"
        edit = edit_in_words(arguments, has_sides(records), row["direction"], target)
        metric = metric_in_words(arguments["metric"], records)
        direction = direction_of(row, "effect")
        if direction and self._test_of_finding.p < LEVEL:
            raises = (direction > 0) != patches_clean(arguments, row["direction"])
            change = f"{edit} {'raises' if raises else 'lowers'} {metric}."
        else:
            change = f"{edit_words.edit_as_sentence(edit)} The metric was {metric}."
        return (
            f"Sites were chosen on {chosen} and tried on {tried}.{best} {change} "
            f"{effect_size(row, arguments, records, self._value_in_words)}{doubt(row, 'effect')} "
            f"{self._sites_by_fold()} "
            f"{self._verdict(row)}{edit_words.unedited_note(arguments, records)}"
        )

    def _sites_by_fold(self) -> str:
        folds = self._chosen(self._rows_behind_finding())["sites"]
        sets = list(dict.fromkeys(listing(sorted(sites, key=_in_order)) for sites in folds))
        if len(sets) == 1:
            return f"Every fold had {sets[0]}."
        return f"By fold, the sites were: {'; '.join(sets[:3])}{'; …' if len(sets) > 3 else ''}."

    def _verdict(self, row: pd.Series) -> str:
        """Say whether the chosen sites beat random ones, or have any effect where no random ones were tried."""
        picking = (
            f", allowing for the {self._test_of_finding.among} settings" if self._test_of_finding.among > 1 else ""
        )
        test = f"({p_value(self._test_of_finding.p)} by fold{picking})"
        holds = self._test_of_finding.p < LEVEL
        if pd.isna(row["random_effect"]):
            verdict = f"No random sites were tried. The effect {'holds up' if holds else 'may be chance'} {test}."
        else:
            # A divergence is stated as a positive number, and so is that of the random sites.
            is_negated = self.arguments["metric"] == "kl" and row["effect"] < 0
            outcome = "the chosen ones beat them" if holds else "any lead of the chosen ones may be chance"
            if holds and doubt(row, "effect"):
                outcome = "the chosen ones do better, though their effect alone is unclear"
            random = number(-row["random_effect"] if is_negated else row["random_effect"])
            verdict = f"Random sites give {random}, and {outcome} {test}."
        if not holds and self._rows_behind_finding().groupby("fold")["group"].nunique().max() < FEWEST_IN_A_FOLD:
            verdict += f" That test needs at least {FEWEST_IN_A_FOLD} groups in a fold, so give it more items."
        return verdict


def _in_order(site: str) -> list[int]:
    return list(map(int, site.split(".")[1:]))


class LocalizeResult(HeldOutResult):
    comparison = LocalizeComparison

    @property
    def ranking(self) -> pd.DataFrame:
        """List, for each `fold`, every site's `score` and `rank` on the items of the other folds."""
        return self._extra_table("ranking", "")

    def _draw(self) -> go.Figure:
        cells = list(self.default_summary.groupby(["site", "direction"], sort=False))
        names = [f"{site}, {direction}" for (site, direction), _ in cells]
        figure = self._new_figure("Held-out effect of the top k sites", names, across=3, shared_yaxes="all")
        for index, (_, rows) in enumerate(cells):
            place = theme.place_of(figure, index)
            theme.add_points(figure, rows, rows["k"], "effect", "chosen", 0, lead=self._leading_row, **place)
            theme.add_points(figure, rows, rows["k"], "random_effect", "random", 7, **place)
        return figure.update_xaxes(title="k").update_yaxes(title=f"effect ({effect_unit(self.arguments)})", col=1)
