"""The paper's tables and figures, from the runs."""

from dataclasses import replace

import pandas as pd
import plotly.express as px
import plotly.graph_objects as go
from scipy import stats

import interp
from experiments.common import publish, stacked
from experiments.particles import runs
from experiments.particles.runs import SENSES, WORDS
from experiments.particles.settings import Setting


def _bars(table: pd.DataFrame, value: str, unit: str, **layout: str) -> go.Figure:
    whiskers = {"error_y": table[f"{value}_high"] - table[value], "error_y_minus": table[value] - table[f"{value}_low"]}
    colours = px.colors.qualitative.Safe
    figure = px.bar(
        table, y=value, barmode="group", template="simple_white", color_discrete_sequence=colours, **whiskers, **layout
    )
    return figure.update_yaxes(title=unit, col=1).update_xaxes(type="category")


def removal(setting: Setting) -> None:
    """Experiment 1: do models, like people, prefer the utterance with its particle?"""
    scores, controls, mined = {}, {}, {}
    for checkpoint in setting.checkpoints:
        scores[checkpoint.label] = runs.scores(setting, checkpoint)
        for tables, stimuli in ((controls, "controls"), (mined, "mined")):
            tables[checkpoint.label] = (
                runs.scores(setting, checkpoint, stimuli).summary(by="word").query("span in ('full', 'followup')")
            )
    for base, tuned in setting.tuned_families:
        scores[f"{tuned.label}, no template"] = runs.scores(setting, runs.as_its_base(tuned, scores[base.label]))
    folder = setting.out / "1-removal"
    people = interp.agreement(interp.datasets.particle_ratings(), scores, by="word", out=folder / "people")
    publish(setting.tables, "1-raters", people.icc)
    publish(setting.tables, "1-removal", people.summary(), people.figure())
    publish(setting.tables, "1-another-word-deleted", stacked("model", controls))
    publish(
        setting.tables,
        "1-mined",
        table := stacked("model", mined),
        _bars(table.query("span == 'full'"), "delta", "delta (nats per token)", x="word", color="model"),
    )
    tuning = {
        name: interp.compare(scores[base.label], scores[name]).summary(by="word").query("span == 'full'")
        for base, tuned in setting.tuned_families
        for name in (tuned.label, f"{tuned.label}, no template")
    }
    if tuning:
        publish(setting.tables, "1-tuned-minus-base", stacked("model", tuning))


def generation(setting: Setting) -> None:
    """Experiment 2: does the particle change what the model says next?"""
    responses = {checkpoint.label: runs.responses(setting, checkpoint) for checkpoint in setting.checkpoints}
    table = stacked("model", {name: result.summary(by="word") for name, result in responses.items()})
    publish(
        setting.tables,
        "2-generation",
        table,
        _bars(table, "advantage", "advantage (nats per token)", x="word", color="model", facet_col="side"),
    )
    tuning = {
        tuned.label: interp.compare(responses[base.label], responses[tuned.label]).summary(by=["word", "measure"])
        for base, tuned in setting.tuned_families
    }
    if tuning:
        publish(setting.tables, "2-tuned-minus-base", stacked("model", tuning))


def _held_out(setting: Setting, ranking: str) -> pd.DataFrame:
    table = stacked("word", {word: runs.found(setting, word, ranking).summary() for word in WORDS})
    # The family of tests is all three words', in each direction.
    return table.assign(p_corrected=(table["p"] * table.groupby("direction")["p"].transform("size")).clip(upper=1))


def localisation(setting: Setting) -> None:
    """Experiment 3a: do the layers chosen on one fold carry the particle on the other?"""
    for ranking in setting.rankings:
        table = _held_out(setting, ranking)
        figure = _bars(
            table,
            "over_random",
            "chosen minus random (nats)",
            x="k",
            color="word",
            facet_col="site",
            facet_row="direction",
        )
        publish(setting.tables, f"3a-localisation-by-{ranking}", table, figure)


def particle_minus_control(particle: pd.DataFrame, control: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """Give a paired t test of the `value` for each of the `keys`, over the groups of items that both tables have."""
    means = {
        name: table.groupby([*keys, "group", "item"])["value"].mean().groupby([*keys, "group"]).mean()
        for name, table in (("particle", particle), ("other word", control))
    }
    rows = []
    for labels, groups in pd.DataFrame(means).dropna().groupby(keys):
        test = stats.ttest_rel(groups["particle"], groups["other word"])
        low, high = test.confidence_interval()
        difference = (groups["particle"] - groups["other word"]).mean()
        row = {**dict(zip(keys, labels, strict=True)), "n": len(groups), **groups.mean().to_dict()}
        rows.append(row | {"difference": difference, "difference_low": low, "difference_high": high, "p": test.pvalue})
    table = pd.DataFrame(rows)
    return table.assign(p_corrected=(table["p"] * len(table)).clip(upper=1))


def _patches(setting: Setting) -> pd.DataFrame:
    """Give the effect of the chosen layers on each response of experiment 3a, as its `value`."""
    table = pd.concat(runs.found(setting, word, setting.rankings[0]).table for word in WORDS)
    return table.assign(value=table["effect"], item=table.get("item", table["id"]))


def advantage_control(setting: Setting) -> None:
    """Past the paper: does experiment 2 find as much where any other word is deleted?"""
    particle = runs.responses(setting, setting.localised).table.query("side == 'clean'")
    tables = particle.assign(item=particle["id"]), runs.control_advantages(setting)
    test = particle_minus_control(*(table.assign(value=table["advantage"]) for table in tables), keys=["word"])
    publish(setting.tables, "2-particle-minus-other-word", test)


def control(setting: Setting) -> None:
    """Past the paper: do experiments 2 and 3a find as much where any other word is deleted?"""
    advantage_control(setting)
    # The test is between the two sets of chosen layers, so the other word needs no random sets.
    other_word = _patches(replace(setting, other_word=True, controls=0))
    test = particle_minus_control(_patches(setting), other_word, ["word", "site", "k", "direction"])
    figure = _bars(
        test,
        "difference",
        "particle minus other word (nats)",
        x="k",
        color="word",
        facet_col="site",
        facet_row="direction",
    )
    publish(setting.tables, "3a-particle-minus-other-word", test, figure)


def transfer(setting: Setting) -> None:
    """Experiment 3b: are the layers of "only" those of the exclusive "just"? Ends with the paper's table."""
    directions = {"just→only": (SENSES, ("only",)), "only→just": (("only",), SENSES)}
    necessity = _held_out(setting, setting.rankings[0]).query("direction == 'necessity'").set_index(["site", "k"])
    columns = {
        f"{word} {name}": 100 * necessity.query("word == @word", local_dict={"word": word})[value]
        for word in WORDS
        for name, value in (("selected", "effect"), ("random", "random_effect"))
    }
    for name, (sources, targets) in directions.items():
        result = runs.transferred(setting, sources, targets)
        publish(setting.tables, f"3b-{name.replace('→', '-to-')}", result.contrast(), result.figure())
        contrast = result.contrast().query("direction == 'necessity'").set_index(["site", "k"])
        columns |= {name: 100 * contrast["difference"], f"{name} p": (contrast["p"] * len(contrast)).clip(upper=1)}
    publish(setting.tables, "3-effects-times-100", pd.DataFrame(columns).reset_index())


def units(setting: Setting) -> None:
    """Past the paper: heads and neurons, ranked by attribution and tested exactly."""
    table = stacked("word", {word: runs.found_units(setting, word).summary() for word in WORDS})
    publish(
        setting.tables,
        "4-heads-and-neurons",
        table,
        _bars(table, "over_random", "chosen minus random (nats)", x="k", color="word", facet_col="site"),
    )


def direction(setting: Setting) -> None:
    """Past the paper: is there one direction for "only" that also moves exclusive "just"?"""
    for method in ("mean", "das"):
        result = runs.direction(setting, method)
        publish(setting.tables, f"5-direction-by-{method}", result.summary(), result.figure())
