"""The fast kernels equal torch's plain ones."""

import pytest
import torch
from torch.nn import functional

import interp
from interp.backend import linear
from interp.backend.linear import Linear, tanh_gelu
from interp.backend.unembedding import Unembedding
from tests import tiny
from tests.items import PROMPTS

LAYOUTS = {
    "rows": lambda: torch.randn(24, 16),
    "columns": lambda: torch.randn(16, 24).T,
    "some columns": lambda: torch.randn(16, 72)[:, 24:48].T,
}
needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("cpu", "expected"),
    [
        pytest.param({"avx512_f": True, "sse4a": True}, True, id="AMD with AVX-512"),
        pytest.param({"avx512_f": False, "sse4a": True}, False, id="AMD without"),
        pytest.param({"avx512_f": True, "sse4a": False}, False, id="Intel"),
        pytest.param({"neon": True}, False, id="ARM"),
    ],
)
def test_onednn_is_chosen_only_where_it_is_faster(cpu, expected):
    assert linear.prefers_onednn(cpu) is expected


@needs_onednn
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("rows", [(0,), (1,), (8,), (131,), (3, 5)])
def test_onednn_multiplies_as_torch_does(monkeypatch, layout, rows):
    monkeypatch.setattr(linear, "ONEDNN", True)
    weight, x = LAYOUTS[layout](), torch.randn(*rows, 32)[..., ::2]
    for bias in (None, torch.randn(24)):
        torch.testing.assert_close(Linear(weight, bias)(x), functional.linear(x, weight, bias))


@needs_onednn
def test_onednn_sees_few_shapes_and_no_weight_with_gaps(monkeypatch):
    seen = set()

    def multiply(x, weight, *_):
        seen.add((len(x), weight.stride()))
        return functional.linear(x, weight)

    monkeypatch.setattr(linear, "ONEDNN", True)
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", multiply)
    for rows in range(1, 769):
        Linear(LAYOUTS["some columns"](), None)(torch.zeros(rows, 16))
    assert (len(seen), {stride for _, stride in seen}) == (36, {(1, 24)})


@needs_onednn
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_sweep_is_the_same_with_either_library(monkeypatch, family):
    found = []
    for choice in (True, False):
        monkeypatch.setattr(linear, "ONEDNN", choice)
        tiny.model(family).clear_cache()
        found.append(interp.sweep(tiny.model(family), PROMPTS, ["resid_pre", "v"]).table["metric_patched"])
    assert (found[0] - found[1]).abs().max() < 1e-4


def test_the_gelu_is_torchs():
    x = torch.cat([torch.linspace(-12, 12, 4001), torch.tensor([-1e20, -1e3, 1e3, 1e20])])
    torch.testing.assert_close(tanh_gelu(x), functional.gelu(x.double(), approximate="tanh").float())


def test_an_offset_that_all_logits_share_costs_no_digits():
    final, weight = torch.randn(40, 64).abs(), torch.randn(5000, 64) * 0.1 - 20
    rows, tokens = torch.arange(40), torch.randint(5000, [40])
    expected = (final.double() @ weight.double().T).log_softmax(-1)[rows, tokens]
    found = Unembedding(Linear(weight, None)).pick_logprobs(final, rows, tokens)
    assert (found - expected).abs().max() < 1e-5 < ((final @ weight.T).log_softmax(-1)[rows, tokens] - expected).max()
