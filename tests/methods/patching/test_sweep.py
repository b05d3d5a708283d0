import numpy as np
import pytest
import torch

import interp
from interp import Site
from interp.backend.sites import SITES
from tests import loops, tiny
from tests.items import DIALOGUES, IOI, PROMPTS, one_pair

DELETION = one_pair(id="gap", clean="Dan went to a store, and gave", corrupt="Dan went to store, and gave", answer="to")
NAMED = one_pair(
    clean="Zoë went to the store",
    corrupt="Dan went to the store",
    answer="to",
    **{"who.clean": "Zoë", "who.corrupt": "Dan"},
)


def patched_by_hand(pair, into, places):
    source = "clean" if into == "corrupt" else "corrupt"
    donor = loops.activation("gpt2", loops.encode("gpt2", getattr(pair, source)), "resid_post", 0)
    ids = loops.encode("gpt2", f"{getattr(pair, into)} {pair.answer}")
    return loops.logprob("gpt2", ids[:-1], ids[-1:], {("resid_post", 0): loops.putting(donor, places)}).item()


def test_every_form_of_at_picks_its_tokens_on_each_side():
    pair = NAMED[0]
    clean, corrupt = (len(loops.encode("gpt2", text)) - 1 for text in ("Zoë", "Dan"))
    forms = {
        "who:last": {corrupt: clean},
        "who:first": {1: 1},
        "who": {corrupt - back: clean - back for back in range(corrupt)},
        "suffix:first": {corrupt + 1: clean + 1},
        "last": {corrupt + 4: clean + 4},
        corrupt + 2: {corrupt + 2: clean + 2},
    }
    for at, places in forms.items():
        row = interp.sweep(tiny.model(), NAMED, "resid_post", at=at, layers=0).table.iloc[0]
        assert row["metric_patched"] == pytest.approx(patched_by_hand(pair, "corrupt", places), abs=1e-4)
        assert row[["position", "unit"]].isna().all()


def test_a_token_with_no_partner_has_no_cell_and_effects_have_the_stated_sign():
    necessity, sufficiency = (
        interp.sweep(tiny.model(), DELETION, layers=1, direction=d).table for d in ("necessity", "sufficiency")
    )
    assert "".join(necessity["token"]) == "".join(sufficiency["token"]) == "<s>Dan went to store, and gave"
    assert necessity["position"].max() == sufficiency["position"].max() + 1
    np.testing.assert_allclose(necessity["effect"], necessity["metric_clean"] - necessity["metric_patched"])
    np.testing.assert_allclose(sufficiency["effect"], sufficiency["metric_patched"] - sufficiency["metric_corrupt"])


def test_sentences_are_measured_after_the_edit_and_patched_up_to_it():
    pairs = one_pair(clean="Dan went to the store", corrupt="Dan gave to the store")
    table = interp.sweep(tiny.model(), pairs, layers=0).table
    ids = loops.encode("gpt2", pairs[0].corrupt)
    assert "".join(table["token"]) == "<s>Dan gave"
    assert table["metric_corrupt"][0] == pytest.approx(loops.logprob("gpt2", ids[:-3], ids[-3:]).item() / 3, abs=1e-4)


def test_items_of_one_shape_are_summarised_by_position_and_others_by_anchor():
    alike = interp.sweep(
        tiny.model(),
        [{"clean": f"When {a} went", "corrupt": "When to went", "answer": "a"} for a in ("a", "the")],
        layers=0,
    )
    assert list(alike.summary()["token"]) == ["<s>", "When", " to", " went"]
    assert list(alike.figure().data[0].x) == ["&lt;s&gt; (0)", "When (1)", "to (2)", "went (3)"]
    mixed = interp.sweep(tiny.model("llama"), DIALOGUES[:3], layers=0)
    assert set(mixed.summary(by="span")["span"]) == {"prefix", "context", "utterance", "suffix"}
    assert {"utterance:last", "suffix:first", "last"} <= set(mixed.summary()["anchor"])
    assert mixed.figure().data[0].x[-1] == "last"


def test_a_window_patches_neighbouring_layers_together():
    table = interp.sweep(tiny.model(), PROMPTS[0], "mlp_out", at="all", window=3).table
    joint = [
        interp.patch(tiny.model(), PROMPTS[0], [Site("mlp_out", layer) for layer in layers]).table["effect"][0]
        for layers in ([0, 1], [0, 1, 2], [1, 2])
    ]
    np.testing.assert_allclose(table["effect"], joint, atol=1e-5)


def test_a_site_may_have_positions_of_its_own_and_next_tokens_are_those_of_the_patched_run():
    result = interp.patch(tiny.model(), NAMED, ["resid_post.2@last", "mlp_out.0@who"], at="prefix", next_tokens=3)
    expected = loops.logits("gpt2", loops.encode("gpt2", NAMED[0].clean))[-1].softmax(-1).topk(3).values
    np.testing.assert_allclose(result.next_tokens.query("run == 'patched'")["probability"], expected, atol=1e-6)


def test_pairing_unlike_last_tokens_warns():
    pairs = one_pair(context="", clean="I am not", corrupt="I am", followup="Oh.")
    with pytest.warns(interp.InterpWarning, match="two different tokens"):
        interp.sweep(tiny.model(), pairs, at="utterance:last", layers=0)


@pytest.mark.parametrize(
    ("pairs", "options", "message"),
    [
        (PROMPTS, {"sites": "heads"}, "resid_pre, q, k"),
        (PROMPTS, {"at": "subject"}, "id longer.*full, prefix, edit, suffix"),
        (PROMPTS, {"at": "edit:middle"}, "SPAN:first"),
        (PROMPTS, {"layers": [3]}, "0 to 2"),
        (PROMPTS, {"layers": [-1]}, "at least 0"),
        (PROMPTS, {"layers": []}, "empty"),
        (PROMPTS, {"direction": "up"}, "sufficiency, necessity"),
        (PROMPTS, {"metric": "loss"}, "prob_diff"),
        (PROMPTS, {"verify": 3}, "checks estimates"),
        (PROMPTS, {"metric": lambda logits, pair: logits[0]}, "one number"),
        (PROMPTS[:1], {"replace_with": "resample"}, "two groups"),
        (DELETION, {"at": "edit"}, "id gap.*suffix:first"),
        (DELETION, {"metric": "prob_diff"}, "needs a foil"),
        (one_pair(clean="Dan went", corrupt="Dan gave"), {}, "answer column"),
        (IOI[[0, 0]], {}, "more than one item"),
    ],
)
def test_a_mistake_gets_a_message_that_names_the_way_out(pairs, options, message):
    with pytest.raises(interp.InputError, match=message):
        interp.sweep(tiny.model(), pairs, **options)


def estimate_by_hooks(family, pair, site, layer, fractions):
    """(clean - corrupt) × the gradient, summed over tokens, with the site moved by each fraction."""
    ids = {side: loops.encode(family, getattr(pair, side)) for side in ("clean", "corrupt")}
    clean, corrupt = (loops.activation(family, tokens, site, layer) for tokens in ids.values())
    change = loops.putting(clean, loops.partners(ids["corrupt"], ids["clean"]))(corrupt) - corrupt
    nudge = torch.zeros_like(change, requires_grad=True)
    for fraction in fractions:

        def moved(x, fraction=fraction):
            return torch.cat([x[: len(change)] + fraction * change + nudge, x[len(change) :]])

        loops.difference(family, pair, "corrupt", {(site, layer): moved}).backward()
    return (change * nudge.grad).sum(0).reshape(change.shape[1], -1).sum(1) / len(fractions)


@pytest.mark.parametrize("family", ["gpt2", "neox", "gemma2", "qwen3_5"])
@pytest.mark.parametrize(("method", "fractions"), [("attribution", [0]), ("integrated", [0.25, 0.75])])
def test_estimates_equal_gradients_taken_by_hooks(family, method, fractions):
    table = interp.sweep(
        tiny.model(family), PROMPTS, ["head", "neuron", "k"], at="prompt", layers=1, method=method, steps=2
    ).table
    for (name, site), rows in table.groupby(["id", "site"]):
        np.testing.assert_allclose(
            rows["effect"], estimate_by_hooks(family, PROMPTS.filter(id=name)[0], site, 1, fractions), atol=1e-4
        )


@pytest.mark.parametrize("family", ["mistral", "qwen3_moe"])
@pytest.mark.sampled(every=2)
def test_estimates_agree_between_the_paths_at_every_site_and_token(family):
    sites = [site for site in SITES if tiny.model(family)._runner.network.layers_with(site)]
    replay, plain = (
        interp.sweep(tiny.model(family, engine), PROMPTS, sites, method="attribution").table
        for engine in ("auto", "plain")
    )
    assert (replay.groupby("site")["effect"].std() > 0).all()
    np.testing.assert_allclose(replay["effect"], plain["effect"], atol=1e-4)


def test_estimates_are_marked_and_the_top_ones_can_be_verified():
    result = interp.sweep(tiny.model(), IOI[:4], "head", at="all", method="attribution", verify=3)
    exact = interp.sweep(tiny.model(), IOI[:4], "head", at="all").summary()
    checked = result.verification().merge(exact, on=["layer", "unit"])
    assert sorted(checked["effect_x"].abs()) == sorted(result.summary()["effect"].abs())[-3:]
    np.testing.assert_allclose(checked["exact_effect"], checked["effect_y"], atol=1e-5)
    assert set(result.table["estimate"]) == set(result.summary()["estimate"]) == {"attribution"}
    assert "estimate" in result.figure().layout.title.text
    assert "relative error" in result.finding()
    assert "estimate" not in exact
