from unittest import mock

import pandas as pd
import pytest

import interp
from interp.backend.rendering import render
from tests import loops, tiny
from tests.items import DIALOGUES, PROMPTS, one_pair


def drawn(family, pairs=DIALOGUES[:3], n=4, **options):
    return interp.sample(tiny.model(family), pairs, n, **{"max_tokens": 3} | options)


def by_hand(family, pair, side, response):
    """The mean log-probability of a response's own tokens, from the template or from speaker labels."""
    _, tokenizer = tiny.original(family)
    turns = [*pair.context, getattr(pair, side)]
    if tokenizer.chat_template:
        messages = [
            {"role": "user" if (len(turns) - i) % 2 else "assistant", "content": turn} for i, turn in enumerate(turns)
        ]
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, enable_thinking=False, tokenize=False
        )
        before, whole = tokenizer([prompt, prompt + response], add_special_tokens=False)["input_ids"]
    else:
        prompt = (
            "".join(f"Speaker {i % 2 + 1}: {turn}\n" for i, turn in enumerate(turns)) + f"Speaker {len(turns) % 2 + 1}:"
        )
        before, whole = loops.encode(family, prompt), loops.encode(family, f"{prompt} {response}")
    # A token that is only the space before the response is no part of its text.
    has_lone_space = tokenizer.decode(whole[len(before)]) == " "
    before = whole[: len(before) + 1] if has_lone_space else whole[: len(before)]
    return loops.logprob(family, before, whole[len(before) :]).item() / (len(whole) - len(before))


@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen3_5"])
def test_advantages_equal_a_plain_transformers_loop(family):
    for row in drawn(family, DIALOGUES[:2]).table.itertuples():
        pair, other = DIALOGUES.filter(id=row.id)[0], "corrupt" if row.side == "clean" else "clean"
        on_its_side, elsewhere = (by_hand(family, pair, side, row.response) for side in (row.side, other))
        assert [row.logp_own, row.logp_other, row.advantage] == pytest.approx(
            [on_its_side, elsewhere, on_its_side - elsewhere], abs=1e-4
        )


def test_draws_depend_on_the_item_and_the_seed_and_not_on_order_or_chunks():
    def responses(*results):
        return pd.concat([result.table for result in results]).sort_values(["id", "side", "draw"])["response"].tolist()

    together = responses(drawn("llama"))
    assert (
        together
        == responses(drawn("llama", DIALOGUES[2::-1]))
        == responses(*(drawn("llama", pair) for pair in DIALOGUES[:3]))
    )
    assert together != responses(drawn("llama", seed=1))


def test_turns_end_at_a_newline_lose_their_label_and_are_distinct_and_a_shortfall_is_said():
    tokenizer = tiny.model()._runner.tokenizer
    script = [" Speaker 2: Yes, sir.\nNo.", " yes,  SIR.", " \n", " Maybe.</s>"]

    def scripted(runner, draws, *_):
        for number, draw in enumerate(draws):
            draw.tokens = list(tokenizer.encode(script[number % 4], templated=True).ids)
            draw.logprobs = [-1.0] * len(draw.tokens)

    with (
        mock.patch("interp.methods.generation.sample.continue_draws", scripted),
        pytest.warns(interp.InterpWarning, match=r"Fewer than 4 .* with 2"),
    ):
        table = drawn("gpt2", DIALOGUES[:1], max_draws=4).table
    assert table["response"].tolist() == ["Yes, sir.", "Maybe."] * 2


def test_a_base_prompt_ends_at_the_colon():
    pair = one_pair(context="Hi.", clean="Only you.", corrupt="You.")[0]
    assert render(tiny.model()._runner.tokenizer, pair, "clean", open_ended=True).encoded.string.endswith(
        "Only you.\nSpeaker 1:"
    )


def test_responses_become_pairs_in_their_items_groups(tmp_path):
    drawn("llama", out=tmp_path)
    result = interp.open_result(tmp_path)
    rows = result.table.query("side == 'corrupt'")
    pairs = result.to_pairs("corrupt")
    assert [(pair.followup, pair.group, pair.extra["item"]) for pair in pairs] == list(
        rows[["response", "group", "id"]].itertuples(index=False, name=None)
    )
    scored = interp.score(tiny.model("llama"), pairs).table.query("span == 'followup'")
    assert scored["delta"].tolist() == pytest.approx((-rows["advantage"]).tolist(), abs=1e-4)
    assert [pair.followup for pair in result.to_pairs("corrupt", top=2)] == rows.nlargest(2, "advantage")[
        "response"
    ].tolist()
    assert [pair.extra["item"] for pair in result.to_pairs(per_item=1)] == [pair.id for pair in DIALOGUES[:3]]


def test_only_dialogues_are_sampled():
    with pytest.raises(interp.InputError, match=r"id longer.*dialogues"):
        drawn("gpt2", PROMPTS)
