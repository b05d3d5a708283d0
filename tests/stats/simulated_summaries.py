"""Tables of every probe that are drawn at random, with normal effects of groups and a known truth.

A *replicate* is one simulated experiment. Hundreds of them lie in one table, told apart by the column `replicate`.
Where a probe's summary takes too long for that many, a function of `plain_intervals` gives the same intervals.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
from scipy import stats

from interp.methods.senses import geometry
from interp.results.folders import kind_of_saved
from tests.stats import plain_intervals

MEAN = 0.7


def meta_of(probe, facts=(), /, **arguments):
    arguments = {"seed": 0, "metric": None} | arguments
    return {"probe": probe, "complete": True, "items": 0, "arguments": arguments, **dict(facts)}


def result(probe, table, tables=(), facts=(), **arguments):
    """Make a result from a table, with no model."""
    meta = meta_of(probe, facts, **arguments)
    return kind_of_saved(meta)({"table": table, **dict(tables)}, meta)


@dataclass
class Simulation:
    table: pd.DataFrame
    # The probe's own code, from rows of the table to their summary.
    summarise: Callable[[pd.DataFrame], pd.DataFrame]
    # The true value of each column of the summary that has an interval.
    truth: dict[str, float]
    # From the columns of one replicate, as arrays, to the rows of its summary.
    shortcut: Callable[[dict[str, np.ndarray]], list[dict[str, float]]] | None = None

    def replicates(self):
        columns = {name: column.to_numpy() for name, column in self.table.items()}
        for rows in self.table.groupby("replicate", sort=False).indices.values():
            yield {name: column[rows] for name, column in columns.items()}


class Design:
    """`groups` groups in each replicate, of `least` to `most` rows."""

    def __init__(self, random, replicates, groups, most=3, least=1):
        self.random = random
        self.unit = np.repeat(range(replicates * groups), random.integers(least, most + 1, replicates * groups))
        replicate, self.group = np.divmod(self.unit, groups)
        labels = {"id": range(len(self.unit)), "replicate": replicate, "group": self.group}
        self.table = pd.DataFrame(labels).astype("str")

    def normal(self):
        """Standard normal, with four fifths of its variance between groups."""
        between = self.random.normal(size=self.unit[-1] + 1)[self.unit]
        return 0.8**0.5 * between + 0.2**0.5 * self.random.normal(size=len(self.unit))

    def rows(self, *noisy, **columns):
        return self.table.assign(**{name: MEAN + self.normal() for name in noisy}, **columns)


def by_replicate(probe, **options):
    return lambda table: result(probe, table, **options).summary(by="replicate")


def score(design):
    table = design.rows("delta", "delta_sum", span="full", logp_clean=-1.0, logp_corrupt=-2.0)
    truth = {"delta": MEAN, "delta_sum": MEAN, "margin": MEAN, "accuracy": stats.norm.cdf(MEAN)}
    return Simulation(table, by_replicate("score", facts={"kinds": ["sentence"]}), truth)


def patch(design):
    table = design.rows("effect", metric_clean=1.0, metric_corrupt=0.0)
    return Simulation(table, by_replicate("patch"), {"effect": MEAN})


def sweep(design):
    table = design.rows("effect", metric_clean=1.0, metric_corrupt=0.0, site="mlp_out", layer=0, unit=pd.NA)
    return Simulation(table, by_replicate("sweep"), {"effect": MEAN})


def sample(design):
    return Simulation(design.rows("advantage", side="clean"), by_replicate("sample"), {"advantage": MEAN})


def generate(design):
    table = design.rows(changed=(design.normal() < 1.5).astype(float))
    return Simulation(table, by_replicate("generate"), {"changed": stats.norm.cdf(1.5)})


def anisotropy(design):
    table = design.rows("cosine", cosine_in_top=0.1, correction="none", readout="final", layer=pd.NA)
    return Simulation(table, by_replicate("anisotropy"), {"cosine": MEAN})


def compare(design):
    table = design.rows("first", "second", measure="effect").eval("difference = second - first")
    facts = {"sources": {"first": meta_of("patch"), "second": meta_of("patch")}}
    return Simulation(
        table, by_replicate("compare", facts=facts, keys=[]), {"first": MEAN, "second": MEAN, "difference": 0}
    )


def _in_folds(design, **columns):
    # A quarter of the groups in one fold, which is as uneven as folds get.
    fold = (design.group % 4 == 0).astype(int)
    return design.rows("effect", "random_effect", site="head", k=1, direction="necessity", fold=fold, **columns)


def localize(design, probe="localize", **columns):
    truth = {"effect": MEAN, "random_effect": MEAN, "over_random": 0}
    return Simulation(_in_folds(design, **columns), by_replicate(probe), truth, plain_intervals.localize)


def transfer(design):
    return localize(design, "transfer", found_on="a", tried_on="b")


def contrast(design):
    routes = [("a", "c"), ("b", "c"), ("a", "d")]
    table = pd.concat([_in_folds(design, found_on=source, tried_on=target) for source, target in routes])
    return Simulation(
        table, lambda rows: result("transfer", rows).contrast(), {"difference": 0}, plain_intervals.contrast
    )


def circuit(design):
    gap = 3 + design.normal()
    table = design.rows(edges=5, metric_empty=0.0, metric_clean=gap, metric_random=0.3 + 0.2 * design.normal())
    table["effect"] = 1.2 + 0.4 * gap + design.normal()
    table["kl"], table["random_kl"] = MEAN + design.normal(), MEAN + design.normal()
    truth = {"kl": MEAN, "random_kl": MEAN, "recovery": 0.8, "random_recovery": 0.1}
    truth |= {"effect": 2.4, "random_effect": 0.3}
    return Simulation(table, by_replicate("circuit", edges=[5, 50], level="edge"), truth)


def _judged(design, correlation):
    """Draw values and people's judgements, and say how far they truly agree."""
    human = design.normal()
    values = correlation * human + (1 - correlation**2) ** 0.5 * design.normal()
    truth = {"pearson": correlation, "spearman": 6 / np.pi * np.arcsin(correlation / 2)}
    return values, human, truth | {"auc": 0.5 + 2 / np.pi * np.arcsin(correlation / 2**0.5)}


def rate(design):
    values, human, truth = _judged(design, correlation=0.0)
    table = design.rows(rating=values, human=human, same=(human > 0).astype(float), status="ok")
    shortcut = partial(plain_intervals.against_people, value="rating")
    return Simulation(table, by_replicate("rate", method="expectation"), truth | {"rating": 0}, shortcut)


def similarity(design):
    values, human, truth = _judged(design, correlation=0.7)
    cell = {"reading": "echo", "correction": "none", "readout": "final", "layer": pd.NA}
    table = design.rows(cosine=values, human=human, same=(human > 0).astype(float), **cell)
    shortcut = partial(plain_intervals.against_people, value="cosine")
    return Simulation(table, by_replicate("similarity"), truth | {"cosine": 0}, shortcut)


def agreement(design):
    values, human, truth = _judged(design, correlation=0.4)
    return Simulation(
        design.rows(judge="model", measure="delta", value=values, z=values, human=human),
        lambda rows: result("agreement", rows, by=None, neutral=4).summary(),
        {"mean": 0, "spearman": truth["spearman"]},
        plain_intervals.agreement,
    )


def held_out(design):
    """The vectors know nothing of the judgements, so whichever setting is chosen is at chance."""
    human = design.normal()
    # Each pair has two sides, each with four read-outs of six dimensions.
    vectors = np.stack([design.normal() for _ in range(2 * 4 * 6)], axis=1).reshape(-1, 2, 4, 6)
    table = design.rows(human=human, same=(human > 0).astype(float), vectors=list(vectors.astype(np.float32)))
    return Simulation(
        table, _of_ratings_and_labels, {"spearman": 0, "auc": 0.5, "accuracy": 0.5}, plain_intervals.held_out
    )


def _of_ratings_and_labels(pairs):
    """Set `held_out()` of the ratings beside that of the labels, which it turns to where there are no ratings."""
    numbers = np.arange(len(pairs))
    tables = {
        "links": pd.DataFrame({"id": pairs["id"], "reading": "echo", "first": 2 * numbers, "second": 2 * numbers + 1}),
        "vectors": pd.DataFrame({"vector": geometry.to_bytes(np.concatenate(pairs["vectors"].tolist()))}),
    }
    of_ratings, of_labels = (
        result("similarity", table, tables, {"layers": 1, "d_model": 6}, reading=["echo"]).held_out()
        for table in (pairs.assign(same=np.nan), pairs.assign(human=np.nan))
    )
    return of_ratings.combine_first(of_labels)
