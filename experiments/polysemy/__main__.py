"""The lexical-ambiguity study of Capone et al. (2024), and better readings. Run again, it goes on where it stopped."""

from dataclasses import replace
from pathlib import Path

import pandas as pd
import plotly.express as px

import interp
from experiments.common import parser, publish, stacked
from experiments.polysemy import runs
from experiments.polysemy.runs import SETTINGS, Setting

CLASSES = ["homonym", "Q1", "Q2", "Q3", "Q4", "same sense"]


def as_published(setting: Setting, name: str, folder: Path) -> None:
    ratings, cosines = runs.ratings(setting, name), runs.as_published(setting, name)
    summaries = {method: runs.ratings(setting, name, method).summary() for method in ("beams", "expectation")}
    publish(folder, "ratings", stacked("method", summaries), ratings.figure())
    three_way = {readout: cosines.three_way(ratings, readout=readout) for readout in ("final", "last4")}
    publish(folder, "three-way", stacked("readout", three_way))

    # As in the paper, all three are put on one scale. The controls' made-up ratings are left out.
    values = {
        "people": ratings.table.assign(value=ratings.table["human"]),
        "model rating": ratings.table.assign(value=ratings.table["rating"]),
    }
    values["cosine"] = cosines.table.query("readout == 'final'").rename(columns={"cosine": "value"})
    table = stacked(
        "judge", {judge: rows[["class"]].assign(value=_rescaled(rows["value"])) for judge, rows in values.items()}
    )
    figure = px.box(
        table,
        x="class",
        y="value",
        color="judge",
        category_orders={"class": CLASSES},
        template="simple_white",
        color_discrete_sequence=px.colors.qualitative.Safe,
    )
    means = table.groupby(["class", "judge"])["value"].mean().unstack().reindex(CLASSES).reset_index()
    publish(folder, "by-class", means, figure.update_yaxes(title="similarity, rescaled to 0.01–1"))


def _rescaled(values: pd.Series) -> pd.Series:
    return 0.01 + 0.99 * (values - values.min()) / (values.max() - values.min())


def embeddings(setting: Setting, name: str, folder: Path) -> None:
    echo, blend, anisotropy = (run(setting, name) for run in (runs.echo, runs.blend, runs.anisotropy))
    cells = echo.summary().dropna(subset="spearman")
    best = cells.loc[cells.groupby("correction", sort=False)["spearman"].idxmax()]
    publish(folder, "echo", pd.concat([cells.query("readout in ('final', 'last4')"), best]), echo.figure())
    publish(folder, "held-out", blend.held_out())
    publish(folder, "blend", blend.summary().query("readout == 'upper'"), blend.scatter())
    publish(folder, "anisotropy", anisotropy.summary().query("readout in ('final', 'last4')"), anisotropy.figure())
    interp.save_figure(blend.class_figure(), folder / "blend-by-class.html")
    interp.save_figure(blend.sense_figure("newspaper"), folder / "newspaper.html")


def run(setting: Setting) -> None:
    for name in setting.raters + setting.others:
        print(f"# {name}\n")
        if name in setting.raters:
            as_published(setting, name, setting.folder(name, "tables"))
        embeddings(setting, name, setting.folder(name, "tables"))
    print(f"Wrote {interp.report(setting.out)}.")


def main() -> None:
    given = parser(__doc__, SETTINGS, Setting.out).parse_args()
    setting = replace(SETTINGS[given.setting], every=given.every, out=given.out)
    run(replace(setting, raters=tuple(given.model), others=()) if given.model else setting)


if __name__ == "__main__":
    main()
