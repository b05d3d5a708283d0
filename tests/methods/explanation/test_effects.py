"""Every effect that `explain` shows is that of hooks on plain transformers, and that of `patch`."""

import numpy as np
import pytest

import interp
from interp.methods.inputs import runner_and_items
from tests import tiny
from tests.items import DIALOGUES
from tests.methods.explanation import by_hooks

pytestmark = pytest.mark.filterwarnings("ignore::interp.InterpWarning")
slow = pytest.mark.slow
TEXT = {"clean": "When Dan went to the"}
PAIR = {"clean": "When Dan went to the", "corrupt": "When Kevin went to the", "answer": "store", "foil": "a"}
# The clean text has tokens with no partner, and the answer and the foil have several tokens.
UNEQUAL = {"clean": "When Dan went to the big store", "corrupt": "When Dan went to a store"}
UNEQUAL |= {"answer": "Quentin", "foil": "Zoë"}


def assert_exact(graphs, hooks):
    """Give the kinds of receiver that were checked, so that a test can see that its case was among them."""
    nodes, edges = graphs[0].nodes, graphs[0].edges
    node_effects = {name: hooks.node_effect(name) for name in nodes["name"]}
    edge_effects = {ends: hooks.edge_effect(*ends) for ends in zip(edges["sender"], edges["receiver"], strict=True)}
    assert max(map(abs, edge_effects.values())) > 0.01
    for graph in graphs:
        assert graph.nodes.set_index("name")["effect"].to_dict() == pytest.approx(node_effects, abs=1e-4)
        assert graph.edges.set_index(["sender", "receiver"])["effect"].to_dict() == pytest.approx(
            edge_effects, abs=1e-4
        )
    return {receiver.partition(".")[0] for receiver in edges["receiver"]}


def on_both_routes(family, item, **options):
    return [interp.explain(tiny.model(family, engine), item, **options) for engine in ("auto", "plain")]


@pytest.mark.parametrize(
    ("family", "item", "units"),
    [
        pytest.param("gpt2", TEXT, "component"),
        pytest.param("gemma2", PAIR, "neuron"),
        pytest.param("gpt2", UNEQUAL, "neuron", marks=slow),
        pytest.param("olmo2", PAIR, "component", marks=slow),
        pytest.param("neox", PAIR, "component", marks=slow),
    ],
)
def test_every_node_and_edge_equals_hooks(family, item, units):
    graphs = on_both_routes(family, item, units=units, nodes=12, edges=24)
    receivers = assert_exact(graphs, by_hooks.of_prompt(family, item))
    assert receivers >= {"v", "logits", "neuron" if units == "neuron" else "mlp"}
    assert receivers & {"q", "k"}


@pytest.mark.parametrize(
    ("family", "item", "site", "is_transcoder"),
    [
        pytest.param("gpt2", PAIR, "mlp_out", True, marks=slow),
        pytest.param("olmo2", TEXT, "resid_post", False, marks=slow),
    ],
)
def test_features_and_errors_equal_hooks(family, item, site, is_transcoder):
    coder = by_hooks.Coder(is_transcoder)
    basis = coder if site == "mlp_out" else [interp.Site(site, layer, basis=coder) for layer in (0, 1)]
    graphs = on_both_routes(family, item, basis=basis, nodes=16, edges=24)
    assert assert_exact(graphs, by_hooks.of_prompt(family, item, coder=coder, coded=site)) >= {site, "error"}


@slow
def test_a_dialogue_has_nodes_among_its_scored_tokens():
    family, model = "gpt2", tiny.model()
    graph = interp.explain(model, DIALOGUES[0], nodes=5, edges=6)
    (item,) = runner_and_items(model, DIALOGUES[:1])[1]
    ids, corrupt, scored = (
        list(item.texts["clean"].ids),
        list(item.texts["corrupt"].ids),
        item.spans["clean"]["followup"],
    )
    hooks = by_hooks.ByHooks(family, ids, corrupt, lambda logits: by_hooks.logprobs(logits, ids, scored).mean())
    assert "logits" in assert_exact([graph], hooks)
    assert graph.nodes["position"].max() >= scored[0]


@pytest.mark.parametrize("item", [TEXT["clean"], UNEQUAL])
def test_a_name_is_a_site_for_patch_alone_and_together(item):
    model = tiny.model()
    graph = interp.explain(model, item, nodes=3, edges=0)
    options = {"direction": "necessity", "replace_with": graph.replace_with}
    sets = [*graph.nodes["name"], *graph.together["names"][:2]]
    patched = [interp.patch(model, graph.records(), sites, **options).table["effect"][0] for sites in sets]
    np.testing.assert_allclose([*graph.nodes["effect"], *graph.together["effect"][:2]], patched, atol=1e-5)


def test_estimates_are_those_of_a_sweep_and_choose_the_nodes():
    model = tiny.model()
    graph = interp.explain(model, PAIR, nodes=12, edges=0)
    swept = interp.sweep(model, [PAIR], ["embed", "head", "mlp_out"], direction="necessity", method="relevance").table
    embeddings, others = swept[swept["site"] == "embed"], swept[swept["site"] != "embed"]
    np.testing.assert_allclose(graph.tokens["estimate"], embeddings["effect"], atol=1e-5)
    # Two of the places are kept for late heads.
    shown = sorted(graph.nodes["estimate"][graph.nodes["site"] != "embed"], key=abs)[2:]
    np.testing.assert_allclose(shown, sorted(others["effect"], key=abs)[-len(shown) :], atol=1e-5)


@slow
def test_a_recurrent_mixer_is_one_node_and_is_estimated_by_plain_gradients():
    graph = interp.explain(tiny.model("qwen3_5"), PAIR, nodes=8, edges=10)
    assert "plain gradient" in graph.describe()
    assert "attn" in assert_exact([graph], by_hooks.of_prompt("qwen3_5", PAIR))
