"""Chats, prefills and answers inside the reply, against transformers' own template and plain forward passes."""

import pandas as pd
import pytest

import interp
from interp.backend.rendering import render
from tests import loops, tiny, tiny_encoders

# With a plain template, one that wants the user first, one that thinks, and none.
FAMILIES = ("llama", "mistral", "qwen3", "gpt2")
RAIN = {"context": "", "clean": "is it raining?", "prefill": "I think", "answer": "so", "foil": "not"}
ROWS = [
    {
        "clean": f"Did {name} go to the store?",
        "corrupt": f"Did {other} go to the store?",
        "prefill": f"Yes, {name} went",
        "corrupt_prefill": f"Yes, {other} went",
        "answer": "to",
        "foil": "a",
        "verb.clean": "went",
        "verb.corrupt": "went",
    }
    for name, other in [("Kevin", "Laura"), ("Laura", "Kevin"), ("Dan", "Zoë"), ("Zoë", "Dan")]
]
CHATS = interp.read_pairs(ROWS)


def template_ids(family, text, reply=""):
    """Give transformers' tokens for a user's text and the start of the reply."""
    tokenizer, messages = tiny.original(family)[1], [{"role": "user", "content": text}]
    if not tokenizer.chat_template:
        return loops.encode(family, f"Speaker 1: {text}\nSpeaker 2: {reply}".removesuffix(" "))
    messages += [{"role": "assistant", "content": reply}] if reply else []
    ending = {"continue_final_message" if reply else "add_generation_prompt": True}
    return tokenizer.apply_chat_template(messages, enable_thinking=False, **ending)["input_ids"]


def margin(family, text, prefill, answer, foil, changes=None):
    prompt = template_ids(family, text, prefill)
    wholes = (template_ids(family, text, f"{prefill} {word}".lstrip()) for word in (answer, foil))
    first, second = (loops.logprob(family, prompt, ids[len(prompt) :], changes) for ids in wholes)
    return float(first - second)


def rendered(family, item, side="clean"):
    return render(tiny.model(family)._runner.tokenizer, item, side)


def span_text(family, text, name):
    return tiny.original(family)[1].decode([text.ids[position] for position in text.spans[name]]).strip()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("prefill", ["", "I think"])
def test_a_chat_has_the_templates_tokens_and_is_read_at_the_last(family, prefill):
    items, ids = interp.chat(["is it raining?"], prefill=prefill), template_ids(family, "is it raining?", prefill)
    assert list(rendered(family, items[0]).ids) == ids
    read = interp.collect(tiny.model(family), items, "resid_post", layers=1, at="last")["resid_post", 1][0]
    assert read == pytest.approx(loops.activation(family, ids, "resid_post", 1)[-1].numpy(), abs=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("prefill", ["", "I think"])
def test_an_answer_and_a_foil_are_scored_inside_the_reply(family, prefill):
    scores = interp.score(tiny.model(family), [RAIN | {"prefill": prefill}]).table.set_index("span")["logp_clean"]
    expected = margin(family, RAIN["clean"], prefill, "so", "not")
    assert scores["answer"] - scores["foil"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_patch_at_a_span_of_the_prefill_equals_hooks(family):
    row = ROWS[2]
    sides = {"clean": (row["clean"], row["prefill"]), "corrupt": (row["corrupt"], row["corrupt_prefill"])}
    clean, corrupt = (template_ids(family, *texts) for texts in sides.values())
    source = loops.activation(family, clean, "resid_pre", 1)
    changes = {("resid_pre", 1): loops.putting(source, {len(corrupt) - 1: len(clean) - 1})}
    expected = margin(family, *sides["corrupt"], "to", "a", changes) - margin(family, *sides["corrupt"], "to", "a")
    assert abs(expected) > 1e-3
    for at in ("last", "prefill:last", "verb:last"):
        effect = interp.patch(tiny.model(family), CHATS[2], "resid_pre.1", at=at).table["effect"][0]
        assert effect == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_spans_lie_in_the_users_turn_or_in_the_prefill(family):
    (item,) = interp.read_pairs([ROWS[2] | {"noun.clean": "store", "noun.corrupt": "store"}])
    text = rendered(family, item, "corrupt")
    spans = {name: span_text(family, text, name) for name in ("utterance", "noun", "prefill", "verb")}
    assert spans == {"utterance": item.corrupt, "noun": "store", "prefill": "Yes, Zoë went", "verb": "went"}


@pytest.mark.parametrize("prefill", ["<think>Clouds mean rain.", "<think>Clouds.</think>I think"])
def test_a_reasoning_trace_takes_the_place_of_the_templates_empty_thought(prefill):
    tokenizer, messages = tiny.original("qwen3")[1], [{"role": "user", "content": "Rain?"}]
    opened = tokenizer.apply_chat_template(messages, add_generation_prompt=True, enable_thinking=True, tokenize=False)
    text = rendered("qwen3", interp.chat("Rain?", prefill=prefill)[0])
    assert list(text.ids) == tokenizer.encode(opened + prefill.removeprefix("<think>"), add_special_tokens=False)
    assert span_text("qwen3", text, "prefill") == prefill


def test_a_trace_that_is_closed_but_was_not_opened_is_refused():
    with pytest.raises(interp.InputError, match="Start the prefill with <think>"):
        interp.tokens(tiny.model("qwen3"), interp.chat("Rain?", prefill="Clouds.</think>Yes"))


def test_a_follow_up_goes_on_from_the_prefill():
    (item,) = interp.chat([{"clean": "Rain?", "followup": "it is so"}], prefill="I think")
    text = rendered("llama", item)
    assert list(text.ids) == template_ids("llama", "Rain?", "I think it is so")
    assert span_text("llama", text, "followup") == "it is so"


def test_a_sampled_response_goes_on_from_the_prefill():
    items = interp.chat([{"clean": "Rain?", "corrupt": "Sun?"}], prefill="I think")
    responses = interp.sample(tiny.model("llama"), items, 3, max_tokens=2)
    for pair in responses.to_pairs():
        assert rendered("llama", pair).encoded.string.endswith(f"assistant\nI think{pair.followup}")
    assert interp.read_pairs([pair.record() for pair in responses.to_pairs()]) == responses.to_pairs()


def test_the_lens_takes_an_answer_to_a_chat():
    table = interp.logit_lens(tiny.model("llama"), interp.chat("Rain?", prefill="Go")[0], answer="to").table
    prompt, whole = (template_ids("llama", "Rain?", reply) for reply in ("Go", "Go to"))
    expected = loops.logits("llama", prompt)[-1].softmax(-1)[whole[len(prompt)]]
    assert table["answer_probability"].iloc[-1] == pytest.approx(float(expected), abs=1e-5)


def test_a_masked_model_has_no_reply_to_score_in():
    with pytest.raises(interp.InputError, match="writes no reply"):
        interp.score(tiny_encoders.loaded(), [RAIN])


def test_a_chat_without_an_answer_is_measured_at_the_token_that_predicts_the_reply():
    model, items = tiny.model("llama"), interp.chat(["Rain?"], prefill="I think")
    ids = template_ids("llama", "Rain?", "I think")
    before = loops.logits("llama", ids)[-1].log_softmax(-1)
    after = loops.logits("llama", ids, {("mlp_out", 1): lambda x: x * 0})[-1].log_softmax(-1)
    table = interp.patch(model, items, "mlp_out.1", replace_with="zero", metric="kl").table
    assert abs(table["effect"][0]) == pytest.approx(float(before.exp() @ (before - after)), abs=1e-4)
    with pytest.raises(interp.InputError, match='Add an answer column, or use metric="kl"'):
        interp.patch(model, items, "mlp_out.1", replace_with="zero")


def test_a_description_says_whether_the_template_was_used():
    model = tiny.model("llama")
    assert "no chat template was used, although the model has one" in str(interp.score(model, ["Rain?"]).describe())
    described = " ".join(str(interp.score(model, [RAIN]).describe()).split())
    assert "Chats were put in the model's chat template. The input was 1 chat with a prefill, an answer" in described
    assert "assistant↵I think⟨" in described
    assert "no chat template" not in described


CALLS = {
    "sweep": lambda model, items: interp.sweep(model, items, "resid_pre", at="each", layers=1),
    "localize": lambda model, items: interp.localize(model, items, "attn_out", at="last", k=1),
    "path_patch": lambda model, items: interp.path_patch(model, items, "q.1.0"),
    "circuit": lambda model, items: interp.circuit(model, items[:2], held_out=items[2:], edges=5),
    "check_circuit": lambda model, items: interp.check_circuit(model, items[:2], ["head.1.1", "mlp.2@last"]),
    "logit_attribution": lambda model, items: interp.logit_attribution(model, items[:1]),
    "trace": lambda model, items: interp.trace(model, items[:1], span="last", layers=0, draws=1, only_correct=False),
    "subspace": lambda model, items: interp.subspace(model, items, layers=1, epochs=1),
    "linear_probe": lambda model, items: interp.linear_probe(model, items, layers=1),
    "explain": lambda model, items: interp.explain(model, items[0], nodes=3, edges=3),
    "steer": lambda model, items: interp.steer(model, items, "mlp_out.1"),
    "generate": lambda model, items: interp.generate(model, items[:2], "mlp_out.1", max_tokens=2),
    "logit_lens": lambda model, items: interp.logit_lens(model, items[0]),
    "attention": lambda model, items: interp.attention(model, items[0], 1, 0),
}


@pytest.mark.slow
@pytest.mark.parametrize("probe", CALLS)
def test_a_probe_gives_on_chats_what_it_gives_on_the_templates_token_ids(probe):
    chats = [*ROWS[:2], ROWS[0] | {"prefill": "No, Kevin went"}, ROWS[1] | {"prefill": "No, Laura went"}]
    as_ids = [
        {
            "clean_ids": template_ids("llama", row["clean"], row["prefill"]),
            "corrupt_ids": template_ids("llama", row["corrupt"], row["corrupt_prefill"]),
            "answer": "to",
            "foil": "a",
        }
        for row in chats
    ]
    found, expected = (CALLS[probe](tiny.model("llama"), interp.read_pairs(rows)) for rows in (chats, as_ids))
    assert "chat template" in found.paragraph()
    values = [name for name in (*expected.columns.values, "steered") if name in expected.table]
    found_rows, expected_rows = (
        result.table.query("paired_by == 'position'") if probe == "sweep" else result.table
        for result in (found, expected)
    )
    pd.testing.assert_frame_equal(
        found_rows[values].reset_index(drop=True), expected_rows[values].reset_index(drop=True), atol=1e-4
    )
