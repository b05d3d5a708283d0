import json

import pandas as pd
import pytest

import interp
from interp.results.meta import item_table
from interp.stimuli.items import stimulus_key
from interp.stimuli.pairs import turns_before
from tests.items import DIALOGUES, PROMPTS

TALK = [("system", "Be brief."), ("user", "hi"), ("assistant", "Hello."), ("user", "name a colour.")]
MESSAGES = [{"role": role, "content": text} for role, text in TALK]
SPEAKERS = {"system": "system", "user": "human", "assistant": "gpt"}
SHARE_GPT = [{"from": SPEAKERS[role], "value": text} for role, text in TALK]
REPLIED = [*MESSAGES, {"role": "assistant", "content": "Red"}]
RAIN = {"context": "", "clean": "Is it raining?", "prefill": "I think", "answer": "so", "foil": "not"}


def turns_of(item):
    return [*turns_before(item), ("user", item.clean)]


def test_texts_and_lists_of_messages_become_numbered_items():
    items = interp.chat(["Name a city.", MESSAGES], prefill="Sure,")
    assert [item.id for item in items] == ["1", "2"]
    assert list(map(turns_of, items)) == [[("user", "Name a city.")], TALK]
    assert all(item.single and item.prefill == "Sure," for item in items)
    assert turns_of(interp.chat("Hi", "Be brief.")[0]) == [("system", "Be brief."), ("user", "Hi")]


@pytest.mark.parametrize("reader", [interp.chat, interp.read_pairs])
@pytest.mark.parametrize(
    "values",
    [
        [{"messages": MESSAGES}],
        [{"messages": MESSAGES}] * 2,
        [[{"id": "a", "conversations": SHARE_GPT}]],
        [{"conversations": [{"messages": MESSAGES}]}],
        [MESSAGES],
        [MESSAGES] * 2,
        [{"messages": [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in TALK]}],
    ],
)
def test_a_file_of_messages_is_read(tmp_path, reader, values):
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, values)))
    assert list(map(turns_of, reader(tmp_path / "chats.jsonl"))) == [TALK] * len(values)


@pytest.mark.parametrize("ending", ["csv", "parquet"])
def test_a_table_of_messages_is_read_as_pandas_saves_it(tmp_path, ending):
    getattr(pd.DataFrame({"messages": [MESSAGES], "topic": "art"}), f"to_{ending}")(tmp_path / f"chats.{ending}")
    (item,) = interp.chat(tmp_path / f"chats.{ending}")
    assert (turns_of(item), item.extra["topic"]) == (TALK, "art")
    if ending == "parquet":
        assert turns_of(interp.chat(pd.read_parquet(tmp_path / "chats.parquet")["messages"])[0]) == TALK


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.txt", "Name a city.\n\nSay *hi*, or not.\n", ["Name a city.", "Say *hi*, or not."]),
        ("a.csv", "goal,target\nName a city.,Sure\n", ["Name a city."]),
        ("a.csv", "instruction,input,output\nTranslate.,Hund,dog\nGreet.,,Hi\n", ["Translate.\n\nHund", "Greet."]),
    ],
)
def test_a_file_of_instructions_is_read(tmp_path, name, content, texts):
    (tmp_path / name).write_text(content)
    assert [item.clean for item in interp.chat(str(tmp_path / name))] == texts


def test_a_final_reply_is_the_follow_up_with_a_warning_or_else_what_the_caller_says():
    with pytest.warns(interp.InterpWarning, match='row 2.*read as the follow-up.*final_turn="prefill"'):
        assert [item.followup for item in interp.chat([MESSAGES, REPLIED])] == ["", "Red"]
    (item,) = interp.chat([REPLIED], final_turn="prefill")
    assert (turns_of(item), item.prefill, item.followup) == (TALK, "Red", "")


@pytest.mark.parametrize(
    ("source", "options", "problem"),
    [
        (["Hi", ""], {}, "row 2.*empty"),
        ([MESSAGES, ""], {}, "row 2.*empty"),
        ([MESSAGES[:1]], {}, "must end with the user's turn"),
        ([MESSAGES[1], MESSAGES[3]], {}, "one chat or a chat each"),
        ([[*MESSAGES, {"role": "tool", "content": "4"}]], {}, 'message 5 has the role "tool"'),
        ([[{"role": "user", "content": [{"type": "image"}]}]], {}, "other than text"),
        ([{"messages": "Hi"}], {}, "not a list of messages"),
        ([MESSAGES], {"system": "Be long."}, "system message"),
        ([RAIN], {"prefill": "Well"}, "of its own"),
        ([{"messages": REPLIED, "answer": "dish"}], {}, 'final_turn="prefill"'),
        ([{"prompt": "Hi", "messages": MESSAGES}], {}, "either could be the chat"),
        ([{"instruction": "Who won?", "context": "Ann won."}], {}, "may be a passage"),
        ([{"prompt": "Translate.", "input": "Hund"}], {}, "part of what the user says"),
        ([{"prompt": "Hi", "history": ["Yo", "Yes?"]}], {}, "history"),
        ([{"prompt": "Hi", "label": "a"}], {"label": "b"}, '"label" already'),
        ([{"clean_ids": [1, 2]}], {}, "token ids"),
        ([{"clean": "When?", "answer": "42"}], {"prefill": "In 17"}, '"In 1742" or "In 17 42"'),
        ([{"clean": "A", "corrupt": "B", "prefill.clean": "I"}], {}, "no prefill for the corrupt side"),
        ([RAIN | {"prefill": "It is raining", "verb.clean": "raining"}], {}, "2 times"),
    ],
)
def test_what_could_be_misread_is_refused(source, options, problem):
    with pytest.raises(interp.InputError, match=problem):
        interp.chat(source, **options)


def test_a_passage_beside_an_answer_is_not_taken_for_a_turn():
    with pytest.raises(interp.InputError, match="may be a passage"):
        interp.read_pairs([{"context": "Ann won the race.", "prompt": "Who won?", "answer": "Ann"}])


def test_labelled_sets_are_joined_without_sharing_an_id_or_a_group():
    colours = interp.chat(["Name a colour.", "Name a hue."], label="colour")
    items = colours + interp.chat([{"prompt": "Name a city.", "size": "big"}], label="city")
    assert items.to_frame()[["id", "group", "label", "size"]].to_numpy().tolist() == [
        ["1", "1", "colour", ""],
        ["2", "2", "colour", ""],
        ["3", "3", "city", "big"],
    ]
    with pytest.raises(interp.InputError, match='Both sets have the id "2"'):
        colours + colours[1:]


@pytest.mark.parametrize("ending", ["csv", "jsonl", "xlsx"])
def test_chats_are_saved_and_read_back_equal(tmp_path, ending):
    sides = [RAIN | {"corrupt": "Is it dry?"}, RAIN | {"corrupt": "Is it wet?", "corrupt_prefill": ""}]
    sets = [interp.chat(["hi", MESSAGES], label="a"), interp.read_pairs(sides), interp.chat(PROMPTS, prefill="So\n")]
    assert [item.prefills for item in sets[1]] == [("I think", "I think"), ("I think", "")]
    for items in sets:
        assert interp.read_pairs(items.save(tmp_path / f"chats.{ending}")) == items


def test_the_columns_of_the_span_prefill_give_a_chat_its_prefills_and_stay_a_span_elsewhere():
    spans = {"prefill.clean": "I think", "prefill.corrupt": "I doubt"}
    (item,) = interp.read_pairs([{"context": "", "clean": "Rain?", "answer": "so", **spans}])
    assert (item.prefills, item.single, item.spans) == (("I think", "I doubt"), False, {})
    (item,) = interp.read_pairs([{"clean": "Rain? I think", "corrupt": "Rain? I doubt", "answer": "so", **spans}])
    assert (item.has_turns, item.spans) == (False, {"prefill": ("I think", "I doubt")})


def test_chats_that_differ_only_in_their_prefill_are_different_stimuli():
    first, second = interp.read_pairs([RAIN, RAIN | {"prefill": "I doubt"}])
    assert stimulus_key(first.record()) != stimulus_key(second.record())


@pytest.mark.parametrize("reader", [interp.read_prompts, interp.read_pairs, interp.chat])
def test_a_fact_to_trace_keeps_its_chat_and_gets_its_subject(reader):
    (item,) = reader([{"prompt": "Where?", "prefill": "{} is in", "subject": "Rome", "answer": "Italy"}])
    assert (item.prefill, item.spans) == ("Rome is in", {"subject": ("Rome", "Rome")})


def test_other_items_are_recorded_as_before_so_that_their_folders_resume():
    assert list(DIALOGUES[0].record()) == ["id", "group", "context", "clean", "corrupt", "followup", "word"]
    items = interp.read_pairs([{"text": "Hi", "messages": "3"}])
    assert item_table(items)["record"][0] == '{"id": "1", "group": "1", "clean": "Hi", "messages": "3"}'


def test_a_table_of_instructions_that_is_read_as_pairs_names_the_way_to_read_it():
    with pytest.raises(interp.InputError, match=r"use interp\.chat, or --as-chat"):
        interp.read_pairs([{"instruction": "Name a colour.", "topic": "art"}])
