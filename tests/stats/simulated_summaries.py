"""Results of every probe whose tables are drawn at random, with normal effects of groups and a known truth.

Each function gives a summary from the probe's own code, and each column's true value. Many independent
replicates lie side by side in one table, told apart by the column `replicate`.
"""

import numpy as np
import pandas as pd
from scipy import stats

from interp.methods.senses import geometry
from interp.results.opening import kind_of_saved

MEAN = 0.7


def result(probe, table, tables=(), facts=(), **arguments):
    meta = {"probe": probe, "complete": True, "items": 0, **dict(facts)}
    meta["arguments"] = {"seed": 0, "metric": None} | arguments
    return kind_of_saved(meta)({"table": table, **dict(tables)}, meta)


class Design:
    """`groups` groups in each replicate, of one to `most` rows."""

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


def by_replicate(*arguments, **options):
    return result(*arguments, **options).summary(by="replicate")


def score(design):
    table = design.rows("delta", "delta_sum", span="full", logp_clean=-1.0, logp_corrupt=-2.0)
    summary = by_replicate("score", table, facts={"kinds": ["sentence"]})
    return summary, {"delta": MEAN, "delta_sum": MEAN, "margin": MEAN, "accuracy": stats.norm.cdf(MEAN)}


def patch(design):
    return by_replicate("patch", design.rows("effect", metric_clean=1.0, metric_corrupt=0.0)), {"effect": MEAN}


def sweep(design):
    table = design.rows("effect", metric_clean=1.0, metric_corrupt=0.0, site="mlp_out", layer=0, unit=pd.NA)
    return by_replicate("sweep", table), {"effect": MEAN}


def sample(design):
    return by_replicate("sample", design.rows("advantage", side="clean")), {"advantage": MEAN}


def generate(design):
    return by_replicate("generate", design.rows(changed=1.0 * (design.normal() < 1.5))), {
        "changed": stats.norm.cdf(1.5)
    }


def anisotropy(design):
    table = design.rows("cosine", cosine_in_top=0.1, correction="none", readout="final", layer=pd.NA)
    return by_replicate("anisotropy", table), {"cosine": MEAN}


def compare(design):
    table = design.rows("first", "second", measure="effect").eval("difference = second - first")
    return by_replicate("compare", table, keys=[]), {"first": MEAN, "second": MEAN, "difference": 0}


def _held_out(design, **columns):
    # A quarter of the groups in one fold, which is as uneven as folds get.
    fold = 1 * (design.group % 4 == 0)
    return design.rows("effect", "random_effect", site="head", k=1, direction="necessity", fold=fold, **columns)


def localize(design):
    return by_replicate("localize", _held_out(design)), {"effect": MEAN, "random_effect": MEAN, "over_random": 0}


def transfer(design):
    summary = by_replicate("transfer", _held_out(design, found_on="a", tried_on="b"))
    return summary, {"effect": MEAN, "random_effect": MEAN, "over_random": 0}


def contrast(design):
    """Replicates stand as kinds of site here, since a contrast has no `by`."""
    routes = [("a", "c"), ("b", "c"), ("a", "d")]
    table = pd.concat([_held_out(design, found_on=source, tried_on=target) for source, target in routes])
    return result("transfer", table.assign(site=table["replicate"])).contrast(), {"difference": 0}


def circuit(design):
    gap = 3 + design.normal()
    table = design.rows(edges=5, metric_empty=0.0, metric_clean=gap, metric_random=0.3 + 0.2 * design.normal())
    table["effect"] = 1.2 + 0.4 * gap + design.normal()
    table["kl"], table["random_kl"] = MEAN + design.normal(), MEAN + design.normal()
    return by_replicate("circuit", table, edges=[5, 50], level="edge"), {
        "kl": MEAN,
        "random_kl": MEAN,
        "recovery": 0.8,
        "random_recovery": 0.1,
        "effect": 2.4,
        "random_effect": 0.3,
    }


def _judged(design, correlation):
    """Values and people's judgements, and how far they truly agree."""
    human = design.normal()
    values = correlation * human + (1 - correlation**2) ** 0.5 * design.normal()
    truth = {"pearson": correlation, "spearman": 6 / np.pi * np.arcsin(correlation / 2)}
    return values, human, truth | {"auc": 0.5 + 2 / np.pi * np.arcsin(correlation / 2**0.5)}


def rate(design, correlation=0.0):
    values, human, truth = _judged(design, correlation)
    table = design.rows(rating=values, human=human, same=1.0 * (human > 0), status="ok")
    return by_replicate("rate", table), truth | {"rating": 0}


def similarity(design, correlation=0.7):
    values, human, truth = _judged(design, correlation)
    cell = {"reading": "echo", "correction": "none", "readout": "final", "layer": pd.NA}
    table = design.rows(cosine=values, human=human, same=1.0 * (human > 0), **cell)
    return by_replicate("similarity", table), truth | {"cosine": 0}


def agreement(design):
    values, human, truth = _judged(design, 0.4)
    table = design.rows(judge="model", measure="delta", value=values, z=values, human=human)
    summary = by_replicate("agreement", table, by=None, neutral=4).query("replicate != 'all'")
    return summary, {"mean": 0, "spearman": truth["spearman"]}


def held_out(design, column="human"):
    """Vectors that know nothing of the judgements, so that whichever setting is chosen is at chance."""
    human = design.normal()
    table = design.rows(human=np.nan, same=np.nan).assign(**{column: human if column == "human" else 1.0 * (human > 0)})
    vectors = np.stack([design.normal() for _ in range(2 * 4 * 6)], axis=1).reshape(-1, 2, 4, 6)
    rows = []
    for _, own in table.groupby("replicate"):
        numbers = np.arange(len(own))
        links = pd.DataFrame({"id": own["id"], "reading": "echo", "first": 2 * numbers, "second": 2 * numbers + 1})
        cells = pd.DataFrame({"vector": geometry.to_bytes(vectors[own.index].reshape(-1, 4, 6))})
        tables, shape = {"links": links, "vectors": cells}, {"layers": 1, "d_model": 6}
        rows.append(result("similarity", own, tables, shape, reading=["echo"]).held_out())
    return pd.concat(rows), {"spearman": 0} if column == "human" else {"auc": 0.5, "accuracy": 0.5}


def coverage(summary, truth):
    """For each interval: the share of those shown that hold the truth, and how many are shown."""
    found = {}
    for name in (column.removesuffix("_low") for column in summary if column.endswith("_low")):
        shown = summary.dropna(subset=f"{name}_low")
        found[name] = (
            ((shown[f"{name}_low"] <= truth[name]) & (truth[name] <= shown[f"{name}_high"])).mean(),
            len(shown),
        )
    return found
