"""The fast kernels equal torch's plain ones."""

import pytest
import torch
from torch.nn import functional

import interp
from interp.backend import linear
from interp.backend.linear import MULTIPLIES, PACKS, Linear, on_onednn, tanh_gelu, widened
from interp.backend.unembedding import Unembedding
from tests import tiny
from tests.items import PROMPTS

LAYOUTS = {
    "rows": lambda: torch.randn(24, 16),
    "columns": lambda: torch.randn(16, 24).T,
    "some columns": lambda: torch.randn(16, 72)[:, 24:48].T,
}
needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
needs_onednn_bfloat16 = pytest.mark.skipif(
    not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()),
    reason="oneDNN has no bfloat16 on this processor",
)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


X86, AMD = {"avx2": True}, {"avx2": True, "sse4a": True}


@pytest.mark.parametrize(
    ("cpu", "expected"),
    [
        pytest.param(AMD | {"avx512_f": True, "avx512_bf16": True}, (on_onednn, on_onednn, widened), id="Zen 5"),
        pytest.param(AMD, (None, widened, widened), id="Zen 3"),
        pytest.param(X86 | {"avx512_f": True}, (None, widened, widened), id="Skylake"),
        pytest.param(X86 | {"amx_bf16": True, "avx512_fp16": True}, (None, on_onednn, None), id="Sapphire Rapids"),
        pytest.param({"neon": True}, (None, None, None), id="ARM"),
    ],
)
def test_each_processor_gets_its_fastest_multiplies(cpu, expected):
    found = linear.multiplies_for(cpu, has_onednn=True)
    assert tuple(map(found.get, (torch.float32, torch.bfloat16, torch.float16))) == expected
    assert on_onednn not in linear.multiplies_for(cpu, has_onednn=False).values()


@pytest.fixture
def packings(monkeypatch):
    """With oneDNN as the multiply of float32: the shape of each weight that gets packed."""
    shapes, pack = [], torch.ops.mkldnn._reorder_linear_weight
    monkeypatch.setitem(MULTIPLIES, torch.float32, on_onednn)
    monkeypatch.setattr(
        torch.ops.mkldnn, "_reorder_linear_weight", lambda weight: shapes.append(weight.shape) or pack(weight)
    )
    return shapes


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("dtype", "multiply"),
    [
        (torch.bfloat16, widened),
        (torch.float16, widened),
        pytest.param(torch.bfloat16, on_onednn, marks=needs_onednn_bfloat16),
        pytest.param(torch.float32, on_onednn, marks=needs_onednn),
    ],
)
def test_a_multiply_and_its_gradient_are_rounded_once_before_and_after_packing(monkeypatch, layout, dtype, multiply):
    monkeypatch.setitem(MULTIPLIES, dtype, multiply)
    weight, bias, pull = LAYOUTS[layout]().to(dtype), torch.randn(24, dtype=dtype), torch.randn(19, 24, dtype=dtype)
    layer = Linear(weight, bias)
    with PACKS.for_a_job():
        for _ in range(linear.USES_BEFORE_PACKING + 2):
            x = torch.randn(19, 16, dtype=dtype, requires_grad=True)
            (out := layer(x)).backward(pull)
            torch.testing.assert_close(out, functional.linear(x.double(), weight.double(), bias.double()).to(dtype))
            torch.testing.assert_close(x.grad, (pull.double() @ weight.double()).to(dtype))


def test_a_weight_is_widened_in_parts(monkeypatch):
    monkeypatch.setattr(linear, "WIDENED_VALUES", 1)
    x, weight, bias = (torch.randn(shape).bfloat16() for shape in ((9, 16), (600, 16), (600,)))
    expected = functional.linear(x.double(), weight.double(), bias.double())
    torch.testing.assert_close(widened(x, weight, bias), expected.bfloat16())


@needs_onednn
def test_a_packed_weight_does_not_outlive_its_job(packings):
    layer, x = Linear(torch.randn(24, 16), None), torch.randn(8, 16)
    for jobs in (1, 2):
        layer.weight.data *= 2
        torch.testing.assert_close(layer(x), x @ layer.weight.T)
        with PACKS.for_a_job():
            for _ in range(10):
                torch.testing.assert_close(layer(x), x @ layer.weight.T)
        assert len(packings) == jobs


@needs_onednn
def test_only_weights_that_are_used_often_are_packed_and_only_into_a_share_of_the_memory(packings, monkeypatch):
    monkeypatch.setattr(linear, "free_memory", lambda _: 8 * 4 * 16 * 30)
    with PACKS.for_a_job():
        for outputs, uses in ((8, linear.USES_BEFORE_PACKING), (24, 10), (12, 10), (6, 10)):
            layer = Linear(torch.randn(outputs, 16), None)
            for _ in range(uses):
                layer(torch.randn(8, 16))
    assert packings == [(24, 16), (6, 16)]


@needs_onednn
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("rows", [(0,), (1,), (8,), (131,), (3, 5)])
def test_onednn_multiplies_as_torch_does(monkeypatch, layout, rows):
    monkeypatch.setitem(MULTIPLIES, torch.float32, on_onednn)
    weight, x = LAYOUTS[layout](), torch.randn(*rows, 32)[..., ::2]
    for bias in (None, torch.randn(24)):
        torch.testing.assert_close(Linear(weight, bias)(x), functional.linear(x, weight, bias))


@needs_onednn
def test_onednn_sees_few_shapes_and_no_weight_with_gaps(monkeypatch):
    seen = set()

    def multiply(x, weight, *_):
        seen.add((len(x), weight.stride()))
        return functional.linear(x, weight)

    monkeypatch.setitem(MULTIPLIES, torch.float32, on_onednn)
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", multiply)
    for rows in range(1, 769):
        Linear(LAYOUTS["some columns"](), None)(torch.zeros(rows, 16))
    assert (len(seen), {stride for _, stride in seen}) == (36, {(1, 24)})


@needs_onednn
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_sweep_is_the_same_with_either_library(monkeypatch, packings, family):
    def swept():
        tiny.model(family).clear_cache()
        return interp.sweep(tiny.model(family), PROMPTS, ["resid_pre", "v"]).table["metric_patched"]

    monkeypatch.setattr(linear, "USES_BEFORE_PACKING", 1)
    packed = swept()
    monkeypatch.delitem(MULTIPLIES, torch.float32)
    assert packings
    assert (packed - swept()).abs().max() < 1e-4


def test_the_gelu_is_torchs():
    x = torch.cat([torch.linspace(-12, 12, 4001), torch.tensor([-1e20, -1e3, 1e3, 1e20])])
    torch.testing.assert_close(tanh_gelu(x), functional.gelu(x.double(), approximate="tanh").float())


def test_an_offset_that_all_logits_share_costs_no_digits():
    final, weight = torch.randn(40, 64).abs(), torch.randn(5000, 64) * 0.1 - 20
    rows, tokens = torch.arange(40), torch.randint(5000, [40])
    expected = (final.double() @ weight.double().T).log_softmax(-1)[rows, tokens]
    found = Unembedding(Linear(weight, None)).pick_logprobs(final, rows, tokens)
    assert (found - expected).abs().max() < 1e-5 < ((final @ weight.T).log_softmax(-1)[rows, tokens] - expected).max()
