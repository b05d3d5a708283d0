"""The lexical-ambiguity study of Capone et al. (2024), and better readings. Run again, it goes on where it stopped."""

from collections.abc import Sequence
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


def echo(setting: Setting, name: str, folder: Path) -> None:
    result = runs.echo(setting, name)
    cells = result.summary().dropna(subset="spearman")
    best = cells.loc[cells.groupby("correction", sort=False)["spearman"].idxmax()]
    publish(folder, "echo", pd.concat([cells.query("readout in ('final', 'last4')"), best]), result.figure())


def blend(setting: Setting, name: str, folder: Path) -> None:
    result = runs.blend(setting, name)
    publish(folder, "held-out", result.held_out())
    publish(folder, "blend", result.summary().query("readout == 'upper'"), result.scatter())
    interp.save_figure(result.class_figure(), folder / "blend-by-class.html")
    interp.save_figure(result.sense_figure("newspaper"), folder / "newspaper.html")


def anisotropy(setting: Setting, name: str, folder: Path) -> None:
    result = runs.anisotropy(setting, name)
    publish(folder, "anisotropy", result.summary().query("readout in ('final', 'last4')"), result.figure())


PARTS = {"published": as_published, "echo": echo, "blend": blend, "anisotropy": anisotropy}


def run(setting: Setting, parts: Sequence[str] = tuple(PARTS)) -> None:
    for name in setting.raters + setting.others:
        print(f"# {name}\n")
        for part in parts:
            if part != "published" or name in setting.raters:
                PARTS[part](setting, name, setting.folder(name, "tables"))
    print(f"Wrote {interp.report(setting.out)}.")


def main() -> None:
    flags = parser(__doc__, SETTINGS, Setting.out)
    flags.add_argument("--part", action="append", choices=list(PARTS), help="by default all of them; repeats")
    given = flags.parse_args()
    setting = replace(SETTINGS[given.setting], every=given.every, out=given.out)
    if given.model:
        setting = replace(setting, raters=tuple(given.model), others=())
    run(setting, given.part or tuple(PARTS))


if __name__ == "__main__":
    main()
