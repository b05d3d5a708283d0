"""Where there is no number to give, a probe says why, and gives no zero in its place."""

from unittest import mock

import pytest
import torch

import interp
from tests import tiny
from tests.every_probe import PROBES
from tests.items import IOI, PROMPTS

ESTIMATES = {
    "attribution": lambda model, **options: interp.sweep(
        model, PROMPTS, "head", at="all", method="attribution", **options
    ),
    "integrated": lambda model, **options: interp.sweep(
        model, PROMPTS, "head", at="all", method="integrated", **options
    ),
    "localize": lambda model, **options: interp.localize(model, IOI[:4], "head", method="attribution", **options),
    "circuit": lambda model, **options: interp.circuit(model, IOI[:4], edges=10, **options),
}
pytestmark = pytest.mark.filterwarnings("ignore::interp.InterpWarning")


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
@pytest.mark.parametrize("probe", ESTIMATES)
@pytest.mark.sampled(every=3)
def test_gradients_are_the_same_in_any_mode(probe, mode):
    expected = ESTIMATES[probe](tiny.model("llama")).table["effect"]
    with mode():
        model = tiny.fresh("llama")
        interp.score(model, PROMPTS)
        model.run(IOI[0].clean)["head", 1]
        found = ESTIMATES[probe](model).table["effect"]
    assert expected.abs().max() > 1e-3
    assert found.tolist() == pytest.approx(expected.tolist(), abs=1e-5)


@pytest.mark.parametrize("probe", ESTIMATES)
@pytest.mark.parametrize(
    "metric",
    [
        lambda logits, pair: logits[-1, 5].item(),
        lambda logits, pair: logits.numpy()[-1, 5],
        lambda logits, pair: (logits[-1, 5] > logits[-1, 6]).float(),
        lambda logits, pair: logits[-1, 5].sign(),
    ],
)
def test_a_metric_without_a_gradient_is_refused(probe, metric):
    with pytest.raises(interp.InputError, match="gradient"):
        ESTIMATES[probe](tiny.model(), metric=metric)
    assert len(interp.patch(tiny.model(), PROMPTS, "head.0.0", metric=metric).table) == 2


def test_a_layer_that_passes_no_gradient_is_refused():
    class Packed(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x.detach())

    model = tiny.fresh("llama", engine="plain")
    model.bridge.blocks[1].mlp.out.original_component.__class__ = Packed
    with pytest.raises(interp.InputError, match="Packed layers give no gradients"):
        ESTIMATES["attribution"](model)


@pytest.mark.parametrize("options", [{"direction": "necessity"}, {"replace_with": "zero"}])
def test_attribution_at_the_minimum_of_a_divergence_is_refused(options):
    clean = {pair.id: tiny.model().run(pair.clean).logits[-1].log_softmax(-1) for pair in PROMPTS}

    def users_divergence(logits, pair):
        return (clean[pair.id].exp() * (clean[pair.id] - logits[0].log_softmax(-1))).sum()

    for metric in ("kl", users_divergence):
        with pytest.raises(interp.InputError, match="gradient is zero"):
            ESTIMATES["attribution"](tiny.model(), metric=metric, **options)
        assert ESTIMATES["integrated"](tiny.model(), metric=metric, **options).table["effect"].abs().max() > 1e-5
        assert ESTIMATES["attribution"](tiny.model(), metric=metric).table["effect"].abs().max() > 1e-5


@pytest.mark.parametrize("probe", [interp.sweep, interp.localize, interp.circuit, interp.path_patch])
def test_a_metric_that_is_not_finite_names_its_pair(probe):
    def metric(logits, pair):
        return logits[-1, 5] * (torch.nan if pair.id == IOI[2].id else 1)

    with pytest.raises(interp.InputError, match=rf"id {IOI[2].id}\): the metric gave nan"):
        probe(tiny.model(), IOI[:8], metric=metric)


@pytest.mark.parametrize(
    "probe", [probe for probe in PROBES if probe not in ("agreement", "combine", "compare", "transfer")]
)
@pytest.mark.slow
def test_a_model_that_overflows_is_refused_by_every_probe(probe):
    model = tiny.fresh("llama", dtype="float16")
    with torch.no_grad():
        model.bridge.blocks[0].mlp.out.original_component.weight *= 1e6
    with pytest.raises(interp.InputError, match=r"not finite.*overflows float16"):
        PROBES[probe](model)


@pytest.mark.parametrize("options", [{}, {"replace_with": "mean"}])
def test_the_pair_at_fault_is_named_and_not_its_neighbours_in_the_batch(options):
    model = tiny.fresh("llama")
    pairs = [
        {"clean": "Dan went", "corrupt": "Kevin went ~" if n == 5 else "Kevin went", "answer": "to"} for n in range(8)
    ]
    with torch.no_grad():
        model.bridge.embed.original_component.weight[model.run("~").ids[-1]] = torch.nan
    with pytest.raises(interp.InputError, match=r"row 6 .*not finite"):
        interp.patch(model, pairs, "mlp_out.0", **options)


def test_after_memory_ran_out_for_good_the_batches_are_restored():
    model = tiny.fresh()
    route = model._runner.route
    rows = route.rows
    with mock.patch.object(type(route), "passes", side_effect=MemoryError), pytest.raises(MemoryError):
        interp.patch(model, PROMPTS, "head.0.0")
    assert route.rows == rows


@pytest.mark.parametrize("options", [{"replace_with": "mean"}, {"replace_with": "shift"}])
def test_the_stages_before_the_patches_also_go_on_with_less_memory(options):
    model = tiny.fresh()
    expected, passes = interp.steer(model, IOI, "mlp_out.1", **options).table, type(model._runner.route).passes

    def cramped(route, trees, sites):
        if len(trees) > 4:
            raise MemoryError
        return passes(route, trees, sites)

    model.clear_cache()
    with mock.patch.object(type(model._runner.route), "passes", cramped):
        found = interp.steer(model, IOI, "mlp_out.1", **options).table
    assert found["effect"].tolist() == pytest.approx(expected["effect"].tolist(), abs=1e-5)
