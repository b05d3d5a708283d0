"""A summary of a sweep of each token: its anchors' columns, and the features that are inactive."""

import pandas as pd
import pytest
import torch

import interp
from interp.methods.patching.grouping import rows_and_keys, with_inactive
from interp.methods.patching.sweep_result import SweepResult
from interp.stats.picking import largest_mean
from tests import loops, tiny
from tests.loops import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::interp.InterpWarning")
# Names of one token and of several, on either side, and two endings.
NAMES = [("Dan", "Kevin", "went"), ("big Zoë", "Dan", "went"), ("Laura", "the Quentin", "went to the store")]
PAIRS = interp.read_pairs(
    [
        {"clean": f"When {clean} {end}", "corrupt": f"When {corrupt} {end}", "answer": "to", "foil": "a"}
        | {"who.clean": clean, "who.corrupt": corrupt}
        for clean, corrupt, end in NAMES
    ]
)


class Sparse:
    """An autoencoder of which three features are active at each token."""

    weights = torch.randn(32, 40, generator=torch.Generator().manual_seed(0))

    def encode(self, x):
        values = x @ self.weights
        return values.where(values >= values.topk(3).values[..., -1:], 0)

    def decode(self, features):
        return features @ self.weights.T / 32


@pytest.mark.parametrize(
    ("probe", "options"),
    [
        (interp.sweep, {}),
        (interp.sweep, {"direction": "necessity", "sites": "head"}),
        (interp.sweep, {"replace_with": "mean"}),
        (interp.sweep, {"replace_with": "resample"}),
        (interp.sweep, {"replace_with": "zero", "sites": "mlp_out"}),
        (interp.sweep, {"replace_with": lambda current, source: (current + source) / 2}),
        (interp.sweep, {"source": interp.Source(layer=2, at="who")}),
        (interp.sweep, {"method": "attribution"}),
        (interp.sweep, {"window": 2, "sites": "mlp_out"}),
        (interp.sweep, {"basis": Sparse()}),
        (interp.path_patch, {"receivers": "k.2.0", "senders": "mlp_out"}),
    ],
)
@pytest.mark.sampled(every=3)
def test_an_anchors_column_equals_the_sweep_at_that_anchor(probe, options):
    options = options | ({"layers": [0, 1]} if probe is interp.sweep else {})
    result = probe(tiny.model(), PAIRS, at="each", **options)
    summary = result.summary()
    assert not result.table.duplicated(["id", "layer", "position", "unit", "anchors"]).any()
    # Only zeros reach the middle of "the Quentin", which has no partner.
    assert ("who:middle" in set(summary["anchor"])) == (options.get("replace_with") == "zero")
    for anchor in ("who:first", "who:last", "suffix:first", "last"):
        expected = probe(tiny.model(), PAIRS, at=anchor, **options).summary()
        keys = [name for name in ("layer", "unit") if name in expected]
        found = expected[keys].merge(summary[summary["anchor"] == anchor], how="left")
        assert_close(found[["n", "effect", "effect_low"]], expected[["n", "effect", "effect_low"]])


def test_a_token_that_is_first_and_last_has_a_cell_for_each_and_counts_once_by_position():
    pair = PAIRS[1]
    result = interp.sweep(tiny.model(), pair, "resid_post", layers=0)
    clean, corrupt = (loops.encode("gpt2", text) for text in (pair.clean, pair.corrupt))
    donor = loops.activation("gpt2", clean, "resid_post", 0)
    rows = result.table[result.table["token"] == " Dan"]
    expected = [
        loops.difference("gpt2", pair, "corrupt", {("resid_post", 0): loops.putting(donor, {2: source})}).item()
        for source in (len(clean) - 2, 2)
    ]
    assert rows["paired_by"].tolist() == ["position", "who:first"]
    assert_close(rows["metric_patched"], expected)
    for summary in (result.summary(), result.summary(by="position")):
        assert len(summary) == len(corrupt)
        assert_close(summary["effect"][2], rows["effect"].iloc[0])
    assert result.figure().data
    assert "paired_by" not in interp.sweep(tiny.model(), PAIRS[0], layers=0).table


def test_the_cells_of_anchors_are_verified_cut_into_pieces_resumed_and_compared(tmp_path, monkeypatch):
    model, options = tiny.model(), {"sites": "head", "layers": [0, 1]}
    exact = interp.sweep(model, PAIRS, **options)
    checked = interp.sweep(model, PAIRS, method="attribution", verify=100, **options).verification()
    assert_close(checked["exact_effect"], checked[["layer", "anchor", "unit"]].merge(exact.summary())["effect"])
    monkeypatch.setattr("interp.methods.patching.grid_job.ROWS_PER_PART", 100)
    for _ in range(2):
        cut = interp.sweep(model, PAIRS, out=tmp_path, **options)
        pd.testing.assert_frame_equal(cut.table, exact.table, atol=1e-5)
    zeroed = interp.sweep(model, PAIRS, replace_with="zero", **options)
    compared = interp.compare(exact, zeroed).summary().query("anchor == 'who:first'")
    assert_close(compared["first"], exact.summary().query("anchor == 'who:first'")["effect"])


@pytest.mark.parametrize("at", ["each", "last"])
@pytest.mark.parametrize("by", [None, "group", "layer", ["layer", "unit"], ["layer", "position", "unit"]])
@pytest.mark.sampled(every=3)
def test_inactive_features_count_as_if_their_zeros_were_in_the_table(at, by):
    rows = [
        pair.record() | {"id": f"{pair.id}{n}", "group": f"g{int(pair.id) * n % 3}"} for pair in PAIRS for n in (1, 2)
    ]
    result = interp.sweep(tiny.model(), rows, "resid_post", at=at, layers=[0, 1], basis=Sparse())
    filled = with_inactive(result.table)
    assert len(filled) > len(result.table)
    dense = SweepResult(result.tables | {"table": filled}, result.meta | {"bases": None})
    found, expected = result.summary(by), dense.summary(by)
    assert list(found) == list(expected)
    # What an autoencoder leaves out is no feature's, so its mean does not weigh layers by their features.
    names = [name for name in found if not name.startswith("error_effect")] if by == "layer" else list(found)
    keys = list(found.loc[:, :"n"])
    found, expected = (table[names].sort_values(keys, ignore_index=True) for table in (found, expected))
    pd.testing.assert_frame_equal(found, expected, atol=1e-6)
    pd.testing.assert_frame_equal(result.items(), dense.items())
    whole = largest_mean(*rows_and_keys(filled), "effect", among=result.default_summary.query("n > 1"))
    assert (result._test_of_finding.p, result._test_of_finding.among) == (pytest.approx(whole.p), whole.among)
