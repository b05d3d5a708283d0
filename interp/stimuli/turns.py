"""The turns of a row that is a dialogue: its system message, its context, its prefill, or one list of `messages`.

A *prefill* is the start of the assistant's reply, which the model goes on from.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, Literal

from interp.errors import warn
from interp.stimuli.formats import as_text, column_key
from interp.stimuli.pairs import END_OF_TURN, alternating_roles
from interp.stimuli.tables import Row

# How an assistant's turn at the end of a list of messages is read.
FinalTurn = Literal["followup", "prefill"]
# The columns that make a row a dialogue.
DIALOGUE_ROLES = ("context", "followup", "prefill", "corrupt_prefill", "messages")
# The role in a chat that each name of a speaker stands for.
_CHAT_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "model", "gpt", "chatgpt", "bot", "ai"), "assistant"),
}
_NOT_SPEAKERS = {"tool", "function", "ipython"}


def is_dialogue(row: Row) -> bool:
    return any(role in row.cells for role in DIALOGUE_ROLES)


def earlier_turns(row: Row) -> tuple[str, tuple[str, ...], tuple[str, ...]]:
    """Give the system message, the turns before the utterance, and their chat roles if they do not just alternate."""
    texts, messages = row.listed_texts("context"), row.as_list("context")
    if texts is None or messages is None:
        messages = texts = str(row.cells.get("context", "")).split(END_OF_TURN)
    turns = [(_chat_role(message), text.strip()) for message, text in zip(messages, texts, strict=True) if text.strip()]
    system_message = row.text("system_message").strip() if row.label("system_message") else ""
    if turns and turns[0][0] == "system":
        _, first_text = turns.pop(0)
        if system_message not in ("", first_text):
            raise row.error('the turns start with a system message, and "system_message" has another. Keep one.')
        system_message = first_text
    roles, alternating = tuple(role for role, _ in turns), alternating_roles(len(turns))
    if not set(roles) <= set(_CHAT_ROLES.values()):
        # Speakers with names such as "Ann", or with none, can stand for the user and the assistant if they alternate.
        speakers = set(roles) - {""}
        misplaced = any(role in _CHAT_ROLES and role != usual for role, usual in zip(roles, alternating, strict=True))
        speaks_twice = any(first and first == second for first, second in pairwise(roles))
        if misplaced or speaks_twice or len(speakers) > 2 or speakers & _NOT_SPEAKERS:
            listed = ", ".join(role or "none" for role in roles)
            raise row.error(f'the roles in "context" are: {listed}. Give each turn one of system, user and assistant.')
        roles = alternating
    return system_message, tuple(text for _, text in turns), () if roles == alternating else roles


def prefills_of(row: Row) -> tuple[str, ...]:
    """Give the prefill of each side, or nothing if the row has no place for one. An empty cell is no prefill."""
    if not is_dialogue(row) or not (row.has("answer") or row.has("prefill") or row.has("corrupt_prefill")):
        return ()
    clean, corrupt = (row.text(role).lstrip() if row.label(role) else "" for role in ("prefill", "corrupt_prefill"))
    # A row of JSON may lack the key that other rows have.
    return clean, corrupt if row.column_of.get("corrupt_prefill") in row.file_cells else clean


def with_prefill_roles(row: Row) -> Row:
    """In a dialogue, the columns of the span `prefill`, "prefill.clean" and "prefill.corrupt", give the prefills."""
    for span_role, role in (("prefill.clean", "prefill"), ("prefill.corrupt", "corrupt_prefill")):
        if span_role not in row.cells:
            continue
        if role in row.cells:
            raise row.file_error(f'has both "{row.column_of[role]}" and "{row.column_of[span_role]}". Keep one.')
        cell, column, row = row.cells[span_role], row.column_of[span_role], row.without(span_role)
        row = replace(row, cells={**row.cells, role: cell}, column_of={**row.column_of, role: column})
    column = row.column_of.get("prefill", "")
    if "clean" in column.casefold() and row.has("corrupt") and not row.has("corrupt_prefill"):
        raise row.file_error(
            f'has "{column}", but no prefill for the corrupt side. Add "corrupt_prefill", or name it "prefill".'
        )
    return row


def with_messages_split(rows: Sequence[Row], final_turn: FinalTurn | None) -> list[Row]:
    """Put the context, the last user's turn and any reply to it in the place of each row's `messages`."""
    if "messages" not in rows[0].cells:
        return list(rows)
    if "context" in rows[0].cells:
        raise rows[0].file_error(
            f'has both "{rows[0].column_of["messages"]}" and "{rows[0].column_of["context"]}", and either could hold '
            'the earlier turns. Leave one out, as in columns={"context": None}.'
        )
    split, replied = [], []
    for row in rows:
        messages, cells = _messages(row), {"prefill": "", **row.cells}
        if messages and messages[-1]["role"] == "assistant":
            role = final_turn or "followup"
            if row.label(role) or (role == "followup" and row.has("answer")):
                other = role if row.label(role) else "answer"
                advice = 'Pass final_turn="prefill" if the answer follows it.' if other == "answer" else "Keep one."
                raise row.error(f"the messages end with the assistant's turn, and there is also its {other}. {advice}")
            cells[role] = messages.pop()["content"]
            replied.append(row)
        if not messages or messages[-1]["role"] != "user":
            raise row.error("the messages must end with the user's turn, or with one reply to it.")
        split.append(replace(row, cells={**cells, "context": messages[:-1], "clean": messages[-1]["content"]}))
    if replied and final_turn is None:
        more = f" (and {len(replied) - 1:,} more)" if len(replied) > 1 else ""
        warn(
            f"{replied[0].where}{more}: the messages end with the assistant's turn. It is read as the follow-up, which "
            "is scored, and which `generate` leaves out. For the model to go on from it, read the input first with "
            'interp.chat and pass final_turn="prefill". With final_turn="followup" there is no warning.'
        )
    return split


def _messages(row: Row) -> list[dict[str, str]]:
    """Read messages of `role` and `content`, or of ShareGPT's `from` and `value`."""
    entries = row.as_list("messages")
    if entries is None or not all(isinstance(entry, Mapping) for entry in entries):
        raise row.error(
            f'"{row.column_of["messages"]}" is not a list of messages. Write it like '
            '[{"role": "user", "content": "Hi"}].'
        )
    messages = []
    for number, entry in enumerate(entries, 1):
        fields = _fields(entry)
        role, content = _chat_role(entry), fields.get("content") or fields.get("value")
        if role not in _CHAT_ROLES or as_text(fields.get("toolcalls") or fields.get("functioncall")):
            problem = "calls a tool" if role in _CHAT_ROLES else f'has the role "{role}"' if role else 'has no "role"'
            raise row.error(f"message {number} {problem}. Only texts of the system, user and assistant are read.")
        if "content" not in fields and "value" not in fields:
            raise row.error(f'message {number} has no "content". Put its text under that name.')
        text = _content_text(row, number, content)
        if text.strip():
            messages.append({"role": role, "content": text})
        elif role != "system" and not (role == "assistant" and number == len(entries)):
            raise row.error(f"message {number} is empty. Fill it in or remove it.")
    return messages


def _content_text(row: Row, number: int, content: Any) -> str:
    """A content is a text, or a list of parts like {"type": "text", "text": "Hi"}, which templates join as they are."""
    if content is None or isinstance(content, str | int | float):
        return as_text(content)
    parts = [content] if isinstance(content, Mapping) else list(content)
    texts = [part.get("text") if isinstance(part, Mapping) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise row.error(f"message {number} holds something other than text. Remove that, or describe it in words.")
    return "".join(map(str, texts))


def _fields(message: object) -> dict[str, Any]:
    return {column_key(str(name)): value for name, value in message.items()} if isinstance(message, Mapping) else {}


def _chat_role(message: object) -> str:
    fields = _fields(message)
    speaker = str(fields.get("role") or fields.get("from") or "").strip().casefold()
    return _CHAT_ROLES.get(speaker, speaker)
