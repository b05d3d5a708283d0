"""Relevance patching, beside its three rules written out on plain transformers."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import interp
from interp.backend.lanes import side_by_side
from tests import tiny
from tests.items import IOI, PROMPTS
from tests.methods.patching.test_sweep import estimate_by_hooks

pytestmark = pytest.mark.filterwarnings("ignore:Using whole passes")
SITES = ["embed", "resid_pre", "k", "head", "neuron", "mlp_out"]


def layer_norm(norm, x):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.square().mean(-1, keepdim=True) + norm.eps).sqrt().detach() * norm.weight + norm.bias


def rms_norm(norm, x):
    gain = 1 + norm.weight if "Gemma" in type(norm).__name__ else norm.weight
    epsilon = norm.eps if hasattr(norm, "eps") else norm.variance_epsilon
    return x / (x.square().mean(-1, keepdim=True) + epsilon).sqrt().detach() * gain


def activation(function, x):
    return x * (function(x) / x).where(x != 0, 0.5).detach()


def gated_mlp(mlp, x):
    gate, up = activation(mlp.act_fn, mlp.gate_proj(x)), mlp.up_proj(x)
    return mlp.down_proj((gate * up.detach() + gate.detach() * up) / 2)


@contextmanager
def rules_by_hand(family):
    with ExitStack() as stack:
        for name, module in tiny.original(family)[0].named_modules():
            if isinstance(module, nn.LayerNorm):
                forward = partial(layer_norm, module)
            elif type(module).__name__.endswith("RMSNorm"):
                forward = partial(rms_norm, module)
            elif hasattr(module, "gate_proj"):
                forward = partial(gated_mlp, module)
            elif name.endswith("mlp.act"):
                forward = partial(activation, module.forward)
            else:
                continue
            stack.enter_context(mock.patch.object(module, "forward", forward))
        yield


def estimates(model, method="relevance", sites=SITES):
    return interp.sweep(model, PROMPTS[:1], sites, at="prompt", layers=0, method=method).table


@pytest.mark.parametrize(
    "family", ["gpt2", "llama", "olmo2", *(pytest.param(name, marks=pytest.mark.slow) for name in ("gemma2", "neox"))]
)
def test_estimates_equal_the_rules_written_by_hand_on_both_routes(family):
    tables = [estimates(tiny.model(family, engine)) for engine in ("auto", "plain")]
    for site in SITES:
        with rules_by_hand(family):
            expected = estimate_by_hooks(family, PROMPTS[0], site, 0, [0])
        assert (expected - estimate_by_hooks(family, PROMPTS[0], site, 0, [0])).abs().max() > 1e-3
        for table in tables:
            effects = table["effect"][table["site"] == site]
            np.testing.assert_allclose(effects, expected if len(effects) > 1 else expected.sum(), atol=1e-4)


def test_the_slope_at_zero_is_a_half():
    # Without its bias, GPT-2's MLP gives GELU nothing but zeros after a norm whose output is zero.
    model = tiny.fresh()
    runner, block = model._runner, model.bridge.blocks[2]
    for weight in (block.ln2.weight, block.ln2.bias, block.mlp.b_in):
        weight.data.zero_()
    run = model.run("Dan went")
    nudge, neurons = torch.zeros(32, requires_grad=True), []
    taps = {("mlp_in", 2): [lambda x: x + nudge], ("neuron", 2): [lambda x: neurons.append(x) or x]}
    with runner.relevance():
        runner.network.forward_pass()(np.array([run.ids]), taps, np.arange(1))
    assert not neurons[0].any()
    neurons[0][0].sum().backward(inputs=[nudge])
    np.testing.assert_allclose(nudge.grad, 0.5 * block.mlp.W_in.detach().sum(1), atol=1e-5)


@pytest.mark.parametrize("engine", ["auto", "plain"])
def test_the_model_is_left_as_it_was(engine):
    model = tiny.model("llama", engine)

    def attributes():
        return [
            (name, vars(module).get("forward"), vars(module).get("use_native_layernorm_autograd"))
            for name, module in model.bridge.named_modules()
        ]

    before, ordinary = attributes(), estimates(model, "attribution")
    estimates(model)
    assert attributes() == before
    assert all(weight.grad is None for weight in model.bridge.parameters())
    assert estimates(model, "attribution")["effect"].tolist() == ordinary["effect"].tolist()


def test_the_rules_hold_in_the_callers_lanes_and_in_no_other_thread(request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    runner = tiny.model("llama")._runner
    norm = runner.routing.wiring("A test").final_norm

    @torch.enable_grad()
    def gradient_along_the_input(_=None):
        """The true one is zero, since a norm ignores its input's length."""
        x = torch.linspace(1, 2, 32)[None].requires_grad_()
        return (torch.autograd.grad(norm(x).sum(), x)[0] * x).sum().item()

    with runner.relevance(), ThreadPoolExecutor(1) as other_thread:
        assert side_by_side(gradient_along_the_input, [0, 1], lanes=2) == [gradient_along_the_input()] * 2
        assert gradient_along_the_input() == pytest.approx(norm(torch.linspace(1, 2, 32)[None]).sum().item())
        assert other_thread.submit(gradient_along_the_input).result() == pytest.approx(0, abs=1e-3)


@pytest.mark.slow
def test_it_verifies_localises_and_takes_a_basis():
    model, options = tiny.model(), {"at": "last", "method": "relevance"}
    swept = interp.sweep(model, IOI[:4], "mlp_out", verify=2, **options)
    assert len(swept.verification()) == 2
    assert "relevance patching" in swept.describe()
    features = interp.sweep(model, IOI[:4], "mlp_out", basis=np.eye(32), **options).table
    np.testing.assert_allclose(features.groupby(["id", "layer"])["effect"].sum(), swept.table["effect"], atol=1e-5)
    found = interp.localize(model, IOI[:4], "mlp_out", k=1, controls=0, **options)
    held_out = found.table["id"][found.table["fold"] == 0]
    expected = swept.table[~swept.table["id"].isin(held_out)].groupby("layer")["effect"].mean()
    np.testing.assert_allclose(found.ranking.query("fold == 0").sort_values("layer")["score"], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("family", "named"),
    [
        ("qwen3_5", "the recurrent mixer of layer 0"),
        ("qwen3_moe", "the mixture of experts in layer 0"),
        pytest.param("arcee", "ReLUSquaredActivation", marks=pytest.mark.slow),
    ],
)
def test_what_has_no_rule_is_refused_by_name(family, named):
    with pytest.raises(interp.InputError, match=f'no rule for .*{named}.*Use method="attribution"'):
        estimates(tiny.model(family), sites="mlp_out")


class TanhInPlaceOfANorm(nn.LayerNorm):
    def forward(self, x):
        return self.weight * x.tanh() + self.bias


class NormInAWrapper(nn.Module):
    """It is not one of the innermost modules, so no rule is put on it."""

    def __init__(self):
        super().__init__()
        self.child = nn.Identity()

    def forward(self, x):
        return nn.functional.layer_norm(self.child(x), x.shape[-1:])


@pytest.mark.parametrize(
    ("norm", "named"), [(TanhInPlaceOfANorm(32), "TanhInPlaceOfANorm"), (NormInAWrapper(), "LayerNormBackward")]
)
def test_a_norm_that_is_not_recognised_is_refused(norm, named):
    model = tiny.model(engine="plain")
    with (
        mock.patch.dict(model.bridge.blocks[1].ln2._modules, _original_component=norm),
        pytest.raises(interp.InputError, match=f"no rule for .*{named}"),
    ):
        estimates(model, sites="mlp_out")
