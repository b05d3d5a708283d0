"""Which nodes and edges an explanation has, what it says of them, and its export."""

import json
from functools import cache

import jsonschema
import pandas as pd
import pytest

import interp
from interp.methods.explanation import job, neuronpedia
from tests import loops, tiny
from tests.items import IOI, PROMPTS
from tests.methods.explanation.by_hooks import Coder, parsed

TEXT = "When Dan went to the"


@cache
def graph_of_text():
    return interp.explain(tiny.model("llama"), TEXT, nodes=14, edges=30)


def reached(edges, starts, origin, end):
    found = set(starts)
    while more := set(edges[edges[origin].isin(found)][end]) - found:
        found |= more
    return found


def test_a_text_is_explained_by_its_top_token_in_tables_with_the_documented_columns():
    graph, ids = graph_of_text(), loops.encode("llama", TEXT)
    logprobs = loops.logits("llama", ids)[-1].log_softmax(-1)
    assert graph.records()[0]["answer_ids"] == [int(logprobs.argmax())]
    assert graph.table["metric_clean"][0] == pytest.approx(float(logprobs.max()), abs=1e-4)
    assert list(graph.tokens) == ["position", "token", "estimate"]
    assert list(graph.nodes)[:7] == ["site", "layer", "unit", "position", "token", "estimate", "effect"]
    assert list(graph.edges)[:4] == ["sender", "receiver", "estimate", "effect"]
    assert (len(graph.tokens), len(graph.nodes), len(graph.edges)) == (len(ids), 14, 30)
    assert "top token" in graph.finding()
    assert graph.items().iloc[0][["clean", "answer"]].tolist() == [TEXT, graph.answer]
    assert "setting it to zero" in graph.describe()
    assert "relevance patching" in graph.describe()


def test_every_edge_leads_forwards_into_a_node_that_reads_its_receiver():
    graph = graph_of_text()
    names = set(graph.nodes["name"])
    crossing = 0
    for edge in graph.edges[graph.edges["receiver"] != "logits"].itertuples():
        assert {edge.sender, edge.target} <= names
        (site, layer, unit, position), target = parsed(edge.receiver), parsed(edge.target)
        assert position == parsed(edge.sender)[3]
        assert layer == target[1] >= parsed(edge.sender)[1]
        if site in ("k", "v"):
            # Two heads share each key and value.
            assert (target[0], target[2] // 2) == ("head", unit)
            assert target[3] >= position
            crossing += target[3] > position
        else:
            assert target == ({"q": "head", "mlp": "mlp_out"}[site], layer, unit, position)
    assert crossing


def test_few_edges_still_join_as_many_nodes_to_the_tokens_and_the_logits_as_all_do():
    few, every = (interp.explain(tiny.model("llama"), TEXT, nodes=10, edges=count) for count in (20, 1000))
    assert len(every.edges) > 30
    embeddings = few.nodes["name"][few.nodes["site"] == "embed"]
    for direction in ((embeddings, "sender", "target"), (["logits"], "target", "sender")):
        assert reached(few.edges, *direction) == reached(every.edges, *direction)
    assert "logits" in reached(few.edges, embeddings, "sender", "target")


def test_the_random_nodes_are_as_many_others_of_the_same_kinds():
    graph = graph_of_text()
    shown, *draws = graph.together["names"]
    assert set(shown) == set(graph.nodes["name"][graph.nodes["site"] != "embed"])
    assert len(set(map(frozenset, draws))) > 1
    for names in draws:
        assert len(set(names) - set(shown)) == len(shown)
        assert sorted(parsed(name)[0] for name in names) == sorted(parsed(name)[0] for name in shown)
    for effect in (graph.together["effect"][0], graph.together["effect"][1:].mean()):
        assert f"{effect:.3g}" in graph.finding()


def test_a_token_with_no_partner_has_no_estimate_and_the_shared_start_has_no_node():
    with pytest.warns(interp.InterpWarning, match="start with the same token"):
        graph = interp.explain(tiny.model("llama"), PROMPTS[1], nodes=60, edges=0)
    # The answer and the foil start with a lone space, which is the last token that can have nodes.
    clean, corrupt = (loops.encode("llama", f"{text} ") for text in (PROMPTS[1].clean, PROMPTS[1].corrupt))
    partners = loops.partners(clean, corrupt)
    assert set(graph.tokens.dropna()["position"]) == set(partners) != set(range(len(clean)))
    assert set(graph.nodes["position"]) == {at for at, partner in partners.items() if at != partner}
    assert "The corrupt text has no token in the place of" in graph.finding()
    assert graph.edges.empty
    assert graph.figure().data


def test_the_finding_names_the_corrupt_tokens_that_give_no_value():
    pair = {"clean": "When Dan went to", "corrupt": "When Dan and Kevin went to", "answer": "the"}
    finding = interp.explain(tiny.model("llama"), pair, nodes=3, edges=0).finding()
    assert 'The clean text has no token in the place of "and"' in finding
    assert "add a corrupt text" not in finding
    assert "add a corrupt text" in graph_of_text().finding()


@pytest.mark.parametrize(("random_effect", "is_weak"), [(0.01, False), (-100.0, True)])
def test_the_finding_says_when_a_random_set_does_as_much(random_effect, is_weak, monkeypatch):
    graph = graph_of_text()
    together = graph.together.assign(effect=[1.0, random_effect] + [0.0] * 9)
    monkeypatch.setattr(type(graph), "together", together)
    assert ("may explain little" in graph._state_together()) == is_weak


@pytest.mark.filterwarnings("ignore:At mlp_out")
def test_weak_features_and_their_error_are_still_shown_and_the_key_says_how_to_read_them():
    coder = Coder()
    decode = coder.decode
    coder.decode = lambda features: 1e-3 * decode(features)
    graph = interp.explain(tiny.model("llama"), TEXT, basis={1: coder}, nodes=10, edges=5)
    assert graph.table["kind"].value_counts()[["feature", "error"]].tolist() == [2, 1]
    unit = graph.table.query("kind == 'feature' and unit != 1")["unit"].iloc[0]
    key = {note.text for note in graph.figure().layout.annotations}
    assert {f"f1.{unit} is feature {unit} of layer 1", "supports the answer"} <= key


@pytest.mark.parametrize(
    ("item", "options", "message"),
    [
        ("", {}, "The text is empty"),
        (IOI[:2], {}, "takes one item, and this has 2"),
        ({"clean": "Dan went", "corrupt": "Dan went", "answer": "to"}, {}, "the same tokens in both"),
        (TEXT, {"basis": interp.Site("attn_out", 1, basis=Coder())}, "Features of attn_out cannot be nodes"),
        (TEXT, {"basis": interp.Site("mlp_out", 1)}, "must have a basis"),
        (TEXT * 3, {}, "more than the limit of 12"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*are identical")
def test_refusals(item, options, message, monkeypatch):
    monkeypatch.setattr(job, "MOST_TOKENS", 12)
    with pytest.raises(interp.InputError, match=message):
        interp.explain(tiny.model("llama"), item, **options)


def test_a_folder_of_another_text_is_refused_in_plain_words(tmp_path):
    interp.explain(tiny.model("llama"), TEXT, nodes=2, edges=0, out=tmp_path)
    with pytest.raises(interp.InputError, match="what is explained changed") as refusal:
        interp.explain(tiny.model("llama"), "When Dan", nodes=2, edges=0, out=tmp_path)
    assert "{" not in str(refusal.value)


def exported(graph, path):
    with pytest.warns(interp.InterpWarning, match="cannot hold") as caught:
        written = json.loads(graph.to_neuronpedia(path).read_text())
    assert str(caught[0].message) in written["metadata"]["info"]["description"]
    return written


def test_the_export_has_every_node_and_the_summed_effect_between_each_two(tmp_path):
    graph = graph_of_text()
    written = exported(graph, tmp_path / "graph.json")
    ids = [node["node_id"] for node in written["nodes"]]
    name_of = dict(zip(ids, [*graph.nodes["name"], "logits"], strict=True))
    links = {(name_of[link["source"]], name_of[link["target"]]): link["weight"] for link in written["links"]}
    assert links == pytest.approx(graph.edges.groupby(["sender", "target"])["effect"].sum().to_dict())
    assert len(links) < len(graph.edges)
    assert "sum of their effects" in written["metadata"]["info"]["description"]
    assert ids[-1] == f"4_{graph.records()[0]['answer_ids'][0]}_{len(graph.tokens) - 1}"


def test_an_error_and_a_feature_of_layer_0_get_different_ids():
    nodes = pd.DataFrame(
        {"name": ["mlp_out.0.2@0", "error.2@0", "neuron.1.3@0"], "kind": ["feature", "error", "neuron"]}
    )
    nodes = nodes.assign(layer=[0, 2, 1], unit=[2, None, 3], position=0, effect=[2.0, -1, 1]).astype({"unit": "Int64"})
    explained = {"layers": 3, "token": 7, "answer": "a", "position": 0, "answer_length": 1}
    tokens = pd.DataFrame({"token": ["日", "⋯"], "token_id": [5, 6]})
    graph, _ = neuronpedia.as_graph(nodes, graph_of_text().edges[:0], tokens, explained, "tiny", "")
    entries = [(node["node_id"], node["feature"], node["influence"]) for node in graph["nodes"]]
    assert entries == [("0_2_0", 5, 0.5), ("error-0_2_0", -1, 0.75), ("1_3_0", 13, 1), ("4_7_0", 7, None)]
    assert graph["metadata"]["prompt"] == "日"


@pytest.mark.filterwarnings("ignore:At mlp_out")
def test_the_export_passes_neuronpedias_schema(shared, tmp_path):
    schema = json.loads((shared / "data/neuronpedia/graph-schema.json").read_text())
    coded = interp.explain(tiny.model("llama"), TEXT, units="neuron", basis={1: Coder()}, nodes=30, edges=10)
    assert set(coded.table["kind"]) == {"embed", "head", "neuron", "feature", "error"}
    for graph in (graph_of_text(), coded):
        jsonschema.validate(exported(graph, tmp_path / "graph.json"), schema)


@pytest.mark.slow
@pytest.mark.reproduction
def test_gpt2s_graphs_have_the_published_heads():
    model = interp.load("openai-community/gpt2", device="cpu")
    graph = interp.explain(model, IOI[0])
    last = len(graph.tokens) - 1
    movers, inhibitors = ["9.9", "9.6", "10.0"], ["7.3", "7.9", "8.6", "8.10"]
    assert {f"head.{head}@{last}" for head in movers + inhibitors[1:]} <= set(graph.nodes["name"])
    effects = graph.edges.set_index(["sender", "receiver"])["effect"]
    for head in inhibitors[1:]:
        assert effects[f"head.{head}@{last}", f"q.9.9@{last}"] > 0.05
    fact = {
        "clean": "The capital of France is",
        "corrupt": "The capital of Italy is",
        "answer": "Paris",
        "foil": "Rome",
    }
    nodes = interp.explain(model, fact).nodes
    assert nodes[nodes["site"] == "head"]["name"].iloc[0] == "head.9.8@5"
