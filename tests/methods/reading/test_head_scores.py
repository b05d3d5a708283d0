"""`head_scores` against the attention patterns of plain transformers."""

from functools import cache

import numpy as np
import pytest
import torch

import interp
from tests import tiny
from tests.items import one_pair

# Two start alike, so replay shares their first rows. One has a token twice in a row.
IDS = [[0, 7, 8, 9, 7, 8, 8, 9, 7], [0, 7, 8, 9, 7, 20], [30, 31, 30, 32, 31, 30]]
RULES = {
    "previous": lambda ids, query, key: key == query - 1,
    "duplicate": lambda ids, query, key: key < query and ids[key] == ids[query],
    "induction": lambda ids, query, key: key > 0 and ids[key - 1] == ids[query],
    2: lambda ids, query, key: key == 2,
    -2: lambda ids, query, key: key == len(ids) - 2,
}


@cache
def patterns(family, ids):
    return torch.cat(tiny.original(family)[0](torch.tensor([ids]), output_attentions=True).attentions)


def by_hand(family, ids, is_key, queries=None):
    sums = []
    for query in queries or range(len(ids)):
        if keys := [key for key in range(query + 1) if is_key(ids, query, key)]:
            sums.append(patterns(family, tuple(ids))[:, :, query, keys].sum(-1))
    return torch.stack(sums).mean(0).flatten().numpy()


@pytest.mark.parametrize("engine", ["auto", "plain"])
@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2"])
def test_a_score_is_the_mean_over_the_queries_that_have_a_key(family, engine):
    for keys, is_key in RULES.items():
        table = interp.head_scores(tiny.model(family, engine), IDS, keys).table
        np.testing.assert_allclose(
            table["attention"], np.concatenate([by_hand(family, ids, is_key) for ids in IDS]), atol=1e-4
        )
    assert table[["id", "layer", "unit"]].values.tolist() == [
        [n, layer, head] for n in "123" for layer in range(3) for head in range(4)
    ]


def test_spans_name_the_keys_and_the_queries():
    model, pair = tiny.model(), one_pair(clean="When Laura and Dan went to", **{"name.clean": "Laura and Dan"})
    ids, span = model.run(pair[0].clean).ids, interp.collect(model, pair, at="name").table["position"].tolist()
    found = interp.head_scores(model, pair, keys="name", at="last", layers=2)
    expected = by_hand("gpt2", list(ids), lambda ids, query, key: key in span, [len(ids) - 1])
    np.testing.assert_allclose(found.table["attention"], expected[8:], atol=1e-4)
    assert "When⌊ Laura and Dan⌋ went⟦ to⟧" in found.describe()
    assert f"head 2.{expected[8:].argmax()} attends most" in found.finding()


def test_items_without_such_a_key_are_left_out_aloud_or_refused():
    with pytest.warns(interp.InterpWarning, match='row 1 .*no query has a key for keys="induction"'):
        found = interp.head_scores(tiny.model(), [[5, 6, 7], [5, 6, 5]], "induction")
    assert set(found.table["id"]) == {"2"}
    with pytest.raises(interp.InputError, match="texts in which tokens repeat"):
        interp.head_scores(tiny.model(), [[5, 6, 7]], "duplicate")
    with pytest.raises(interp.InputError, match="also takes previous, duplicate, induction"):
        interp.head_scores(tiny.model(), IDS, "inductive")
    with pytest.raises(interp.InputError, match='use at="answer"'):
        interp.head_scores(tiny.model(), one_pair(clean="Dan went", answer="to"), "answer")
    with pytest.raises(interp.InputError, match="could be the span of that name"):
        interp.head_scores(tiny.model(), one_pair(clean="Dan went", **{"previous.clean": "Dan"}))


@pytest.mark.slow
@pytest.mark.reproduction
def test_head_5_5_of_gpt2_is_among_its_three_strongest_induction_heads():
    tokens = np.random.default_rng(0).integers(1000, 10_000, (4, 50))
    ids = np.column_stack([np.full(4, 50256), tokens, tokens])
    best = interp.head_scores(interp.load("openai-community/gpt2"), ids, "induction").summary().nlargest(3, "attention")
    assert best.set_index(["layer", "unit"])["attention"][5, 5] == pytest.approx(0.94, abs=0.04)
