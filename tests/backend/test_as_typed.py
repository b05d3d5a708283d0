"""No character, role or token is changed or lost on its way to the model without a word."""

import warnings
from unittest import mock

import pytest
from tokenizers import normalizers

import interp
from interp.backend.rendering import render, render_request
from interp.engine.decoding.generate import continue_draws
from tests import loops, tiny
from tests.items import DIALOGUES, PROMPTS, one_pair


def with_template(template, family="llama", **options):
    bridge = tiny.fresh(family).bridge
    bridge.tokenizer.chat_template = template
    return interp.load(bridge, **options)


def string_of(model, pair, **options):
    return render(model._runner.tokenizer, pair, "clean", **options).encoded.string


@pytest.mark.filterwarnings("ignore:.*tokenised apart")
@pytest.mark.parametrize("family", ["gpt2", "mistral"])
@pytest.mark.parametrize(
    ("typed", "answer", "prompt", "rest"),
    [
        ("Dan went\n", "Yes", "Dan went\n", "Yes"),
        ("Dan went\n\n", " Yes ", "Dan went\n\n", "Yes"),
        ("Dan went\t", "Yes", "Dan went\t", "Yes"),
        ("Dan went:\n    ", "to", "Dan went:\n   ", " to"),
        ("Dan went", "\n", "Dan went", "\n"),
        ("Dan went ", "\n", "Dan went ", "\n"),
        ("Dan went", "to\n", "Dan went", " to\n"),
        ("Dan went", [" "], "Dan went", " "),
    ],
)
def test_whitespace_between_prompt_and_answer_is_scored_as_typed(family, typed, answer, prompt, rest):
    ids, whole = loops.encode(family, prompt), loops.encode(family, prompt + rest)
    pairs = one_pair(clean=typed, corrupt="Kevin went", answer=answer)
    found = interp.score(tiny.model(family), pairs).table.set_index("span").loc["answer", "logp_clean"]
    assert found == pytest.approx(loops.logprob(family, ids, whole[len(ids) :]).item(), abs=1e-4)


def test_generate_and_the_lens_keep_a_closing_line_break():
    model = tiny.model()
    written = interp.generate(model, PROMPTS, "mlp_out.0", on=["Dan went\n"], max_tokens=1).table.iloc[0]
    top = loops.logits("gpt2", loops.encode("gpt2", "Dan went\n"))[-1].argmax().item()
    assert (written["prompt"], written["unsteered"]) == ("Dan went\n", model._runner.tokenizer.label(top))
    lens = interp.logit_lens(model, "Dan went\n", answer="\n").table.iloc[-1]
    expected = loops.logprob("gpt2", loops.encode("gpt2", "Dan went\n"), loops.encode("gpt2", "\n")[1:]).exp()
    assert (lens["token"], lens["answer_probability"]) == ("\n", pytest.approx(expected.item(), rel=1e-3))


SYSTEM, USER, ASSISTANT = ({"role": role, "content": f"The {role}."} for role in ("system", "user", "assistant"))


@pytest.mark.parametrize(
    ("cells", "messages"),
    [
        ({"context": [SYSTEM]}, [SYSTEM]),
        ({"context": "", "System Message": " The system. "}, [SYSTEM]),
        ({"context": [SYSTEM, USER, ASSISTANT]}, [SYSTEM, USER, ASSISTANT]),
        ({"context": [ASSISTANT, USER]}, [ASSISTANT, USER]),
        ({"context": [USER | {"role": "Human"}, USER, ASSISTANT]}, [USER, USER, ASSISTANT]),
        ({"context": [USER | {"role": "Ann"}, ASSISTANT | {"role": "Bo"}]}, [USER, ASSISTANT]),
    ],
)
def test_turns_keep_their_roles_also_through_a_file(cells, messages, tmp_path):
    pairs = one_pair(**cells, clean="Only you.", corrupt="You.", followup="Me?")
    whole = [*messages, USER | {"content": "Only you."}, ASSISTANT | {"content": "Me?"}]
    assert string_of(tiny.model("llama"), pairs[0]) == tiny.original("llama")[1].apply_chat_template(
        whole, tokenize=False
    )
    for name in ("pairs.csv", "pairs.jsonl", "pairs.xlsx"):
        assert interp.read_pairs(pairs.save(tmp_path / name)) == pairs


def test_a_system_message_without_a_template_is_a_line_of_its_own():
    (pair,) = one_pair(context=[SYSTEM, USER], clean="Go.", corrupt="Stay.")
    expected = "System: The system.\nSpeaker 1: The user.\nSpeaker 1: Go.\nSpeaker 2:"
    assert string_of(tiny.model(), pair, open_ended=True) == expected


def test_roles_that_cannot_be_kept_are_refused():
    sides = {"clean": "Go.", "corrupt": "Stay."}
    with pytest.raises(interp.InputError, match="Leave out the system message"):
        interp.score(tiny.model("mistral"), one_pair(context=[SYSTEM], **sides))
    with pytest.raises(interp.InputError, match="are: user, tool"):
        one_pair(context=[USER, {"role": "tool", "content": "7"}], **sides)
    with pytest.raises(interp.InputError, match="Keep one"):
        one_pair(context=[SYSTEM], system_message="Another.", **sides)
    with pytest.warns(interp.InterpWarning, match="only a dialogue has a system message"):
        one_pair(answer="a", system_message="Unused.", **sides)


def test_accents_in_the_context_stay_as_typed():
    assert one_pair(context="Zoe\u0308 __eou__ Hi", clean="a", corrupt="b")[0].context == ("Zoe\u0308", "Hi")


def test_the_bos_may_be_any_token_and_compare_warns_of_another():
    ids = [1, *loops.encode("llama", PROMPTS[0].clean)[1:]]
    found = interp.score(interp.load(tiny.model("llama").bridge, bos="</s>"), PROMPTS)
    assert found.table["logp_clean"][0] == pytest.approx(loops.logprob("llama", ids[:1], ids[1:]).item(), abs=1e-4)
    with pytest.warns(interp.InterpWarning, match="start with <s> and the second's with </s>"):
        interp.compare(interp.score(tiny.model("llama"), PROMPTS), found)
    with pytest.raises(interp.InputError, match="not one token"):
        interp.load(tiny.model("llama").bridge, bos="<|nothing|>")


def test_a_bos_that_is_a_chat_marker_warns_on_plain_text_unless_it_was_chosen():
    bridge = with_template(tiny.TEMPLATES["qwen3"].replace("<|turn|>", "<s>")).bridge
    with pytest.warns(interp.InterpWarning, match="chat marker") as caught:
        interp.score(interp.load(bridge), PROMPTS)
    assert len(caught) == 1
    with warnings.catch_warnings(action="error", category=interp.InterpWarning):
        interp.score(interp.load(bridge), DIALOGUES)
        interp.score(interp.load(bridge, bos=True), PROMPTS)
        interp.score(tiny.model("llama"), PROMPTS)


def test_a_token_beyond_the_embedding_is_refused():
    bridge = tiny.fresh().bridge
    bridge.tokenizer.add_special_tokens({"bos_token": "<new>"})
    with pytest.raises(interp.InputError, match="embeds only"):
        interp.load(bridge)
    with pytest.raises(interp.InputError, match=r"row 1.*embeds only"):
        interp.score(interp.load(bridge, bos=False), one_pair(clean="a <new>", corrupt="a b"))


@pytest.mark.parametrize("family", ["gpt2", "mistral"])
@pytest.mark.parametrize("answer", ["咖啡 和 茶", "👩‍🔬 שלום", "10\u00a0km away"])
def test_an_answers_words_and_labels_come_from_its_text(family, answer):
    pairs = one_pair(clean="<s>Dan went", corrupt="Kevin went", answer=answer)
    result = interp.score(tiny.model(family), pairs, surprisal=True)
    words, tokens = (table.query("side == 'clean'") for table in (result.words, result.tokens))
    assert words["word"].tolist() == ["Dan", "went", *answer.split(" ")]
    assert words["logp"][2:].sum() == pytest.approx(result.table.set_index("span").loc["answer", "logp_clean"])
    assert words["logp"].notna().all()
    for labels in (tokens["token"], interp.tokens(tiny.model(family), pairs).table["token_clean"].dropna()):
        assert "".join(labels).replace("⋯", "").endswith(f"went {answer}")


def test_a_template_is_given_a_fixed_date_which_is_saved():
    model = with_template("{{ strftime_now('%d %b %Y') }}" + tiny.TEMPLATES["llama"])
    assert string_of(model, DIALOGUES[0]).startswith("26 Jul 2024")
    assert interp.score(model, DIALOGUES[:1]).meta["date"] == "2024-07-26"


def test_a_reply_is_drawn_where_a_finished_turns_text_starts():
    model = with_template(
        tiny.TEMPLATES["qwen3"].replace(
            "enable_thinking is false else '<think>') }}{% endif", "false else '<think>') }}{% endif"
        )
    )
    messages = [{"role": "user", "content": "Hi."}]
    assert model.bridge.tokenizer.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True, enable_thinking=False
    ).endswith("\n<think>")
    assert render_request(model._runner.tokenizer, "Hi.").string.endswith("<think></think>")
    with mock.patch("interp.methods.generation.sample.continue_draws", wraps=continue_draws) as drawing:
        interp.sample(model, DIALOGUES[:1], 1, max_tokens=2)
    assert model._runner.tokenizer.decode(drawing.call_args.args[1][0].prompt).endswith("<think></think>")


@pytest.mark.parametrize(
    ("family", "cells", "message"),
    [
        ("qwen3", {"context": ["<think>a</think>Hello."]}, "rewrites an earlier turn"),
        ("llama", {"context": ["Hello.<|end|>"]}, "special token"),
        ("llama", {"context": "", "clean": "go.", "corrupt": "Go."}, "reads the same tokens"),
        ("llama", {"answer": '["Paris",'}, "starts like a list"),
    ],
)
def test_what_the_model_does_not_read_as_typed_is_announced(family, cells, message):
    with pytest.warns(interp.InterpWarning, match=message):
        interp.score(tiny.model(family), [{"clean": "Only you.", "corrupt": "You."} | cells])


def test_characters_that_the_tokenizer_drops_are_announced():
    model = tiny.fresh()
    model.bridge.tokenizer.backend_tokenizer.normalizer = normalizers.Replace("猫", "")
    with pytest.warns(interp.InterpWarning, match="no token for some of the characters"):
        interp.score(model, one_pair(clean="Dan 猫 went", corrupt="Kevin went"))


def test_an_accent_that_is_merged_into_its_letter_is_not_taken_for_dropped():
    tokenizer = tiny.fresh()._runner.tokenizer
    tokenizer._hf.backend_tokenizer.normalizer = normalizers.NFC()
    assert tokenizer.lost_characters(tokenizer.encode("The cafe\u0301 is open")) == ""
