"""On noise, the findings about circuits claim an effect in about one trial of twenty."""

import json

import numpy as np
import pandas as pd

from tests.stats.simulated_summaries import result

GROUPS, TRIALS, GAP = 8, 100, 3.0
SIZES = [0, 5, 10, 20, 40, 80, 160, 1000]
IDS = [str(number) for number in range(GROUPS)]
RECORDS = [{"id": name, "clean": "a", "corrupt": "b", "answer": "c", "foil": "d"} for name in IDS]
ITEMS = pd.DataFrame({"id": IDS, "record": list(map(json.dumps, RECORDS))})


def circuits(effects):
    """`effects` has a row for each item, and a column for each size but none and all."""
    effect = np.column_stack([np.zeros(GROUPS), effects, np.full(GROUPS, GAP)]).ravel()
    table = pd.DataFrame({"id": np.repeat(IDS, len(SIZES)), "edges": SIZES * GROUPS, "effect": effect})
    table = table.assign(metric_clean=GAP, metric_empty=0.0, metric_random=np.nan, kl=0.1, random_kl=np.nan)
    options = {"edges": SIZES, "level": "edge", "method": "integrated", "steps": 5}
    return result("circuit", table.assign(group=table["id"]), {"items": ITEMS}, **options)


def test_a_size_that_recovers_the_gap_by_luck_is_doubted():
    random = np.random.default_rng(0)
    findings = [circuits(4 * random.normal(size=(GROUPS, 6))).finding() for _ in range(TRIALS)]
    assert np.mean(["chance" not in finding for finding in findings]) <= 0.08


def test_a_faithful_circuit_is_stated_with_its_units_and_no_doubt():
    noise = np.random.default_rng(0).normal(size=(GROUPS, 6)) / 10
    finding = circuits(GAP * np.array([0.1, 0.4, 0.7, 0.95, 1, 1]) + noise).finding()
    assert finding.startswith("A circuit of 40 edges")
    assert "chance" not in finding
    for words in ("picked from 6 sizes", "is 3 nats summed over tokens", "0.1 nats per token", "at all tokens"):
        assert words in finding
