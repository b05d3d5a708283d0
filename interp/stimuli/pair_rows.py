"""Make a pair of one row of a table: its texts or token ids, its answers, its spans and a dialogue's turns."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from interp.errors import InputError
from interp.stimuli.formats import as_python, column_key
from interp.stimuli.items import Ids
from interp.stimuli.joins import require_clear_space
from interp.stimuli.pairs import END_OF_TURN, SIDES, Pair, PairKind, alternating_roles, locate, occurrences, trimmed
from interp.stimuli.records import as_ids, as_text
from interp.stimuli.tables import Row

# The role in a chat that each name of a speaker stands for.
_CHAT_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "model", "gpt", "bot", "ai"), "assistant"),
}
_NOT_SPEAKERS = {"tool", "function", "ipython"}


def pair_of_row(row: Row, kind: PairKind, span_names: Sequence[str], join: str | None) -> Pair:
    corrupt_side = "clean" if is_single(row) else "corrupt"
    clean_ids, corrupt_ids = _text_ids(row, "clean_ids"), _text_ids(row, f"{corrupt_side}_ids")
    clean = _ids_as_text(clean_ids) if clean_ids else row.text("clean")
    corrupt = _ids_as_text(corrupt_ids) if corrupt_ids else row.text(corrupt_side)
    if kind == "dialogue":
        clean, corrupt = clean.strip(), corrupt.strip()

    spans, span_starts = {}, {}
    for name in span_names:
        side = "corrupt" if f"{name}.corrupt" in row.cells else "clean"
        spans[name] = _span_text(row, name, "clean", clean), _span_text(row, name, side, corrupt)
        if f"{name}.clean_at" in row.cells or f"{name}.corrupt_at" in row.cells:
            span_starts[name] = _span_start(row, name, "clean", clean), _span_start(row, name, side, corrupt)

    pair = _pair_with_texts(row, kind, clean, corrupt, spans, join)
    answer_ids, foil_ids = _answer_ids(row, "answer_ids"), _answer_ids(row, "foil_ids")
    return replace(
        pair,
        single=is_single(row) and all(first == second for first, second in spans.values()),
        clean_ids=clean_ids,
        corrupt_ids=corrupt_ids,
        answers=tuple(map(_ids_as_text, answer_ids)) or pair.answers,
        answer_ids=answer_ids,
        foils=tuple(map(_ids_as_text, foil_ids)) or pair.foils,
        foil_ids=foil_ids,
        span_starts=span_starts,
    )


def prompt_of_row(row: Row, join: str | None) -> Pair:
    """Make a pair for causal tracing: the prompt is on both sides, and has the span "subject"."""
    template, subject = row.text("prompt"), row.text("subject").strip()
    prompt = template.replace("{}", subject)
    span = locate(prompt, subject)
    if span is None:
        raise row.error(f'the subject "{subject}" is not in the prompt. Write it there, or put {{}} in its place.')
    if "{}" in template and span[0] != template.index("{}"):
        raise row.error(f'the subject "{subject}" stands elsewhere in the prompt than at {{}}. Lengthen it.')
    return _pair_with_texts(row, "prompt", prompt, prompt, {"subject": (subject, subject)}, join)


def is_single(row: Row) -> bool:
    """Whether the row has no corrupt text, or reads it from the same column as the clean one."""
    clean, corrupt = (row.column_of.get(side if side in row.cells else f"{side}_ids") for side in SIDES)
    return corrupt in (None, clean)


def has_join(row: Row) -> bool:
    """Whether the row says what goes before its answer. An empty cell does, but a key that JSON lacks does not."""
    return row.column_of.get("join") in row.file_cells


def _pair_with_texts(
    row: Row, kind: PairKind, clean: str, corrupt: str, spans: Mapping[str, tuple[str, str]], join: str | None
) -> Pair:
    if has_join(row):
        join = str(row.cells["join"])
    elif join is None:
        join = " "
        _require_clear_spaces(row, clean, corrupt)
    system_message, context, roles = _turns(row)
    extra = dict(row.extra)
    if system_message or "system_message" in row.cells:
        extra["system_message"] = system_message
    return Pair(
        id=row.label("id"),
        clean=clean,
        corrupt=corrupt,
        group=row.label("group") or row.label("id"),
        kind=kind,
        answers=_answers(row, "answer", join),
        foils=_answers(row, "foil", join),
        join=join,
        context=context,
        followup=row.text("followup").strip() if "followup" in row.cells else "",
        spans=spans,
        extra=extra,
        where=row.where,
        roles=roles,
        numbered=row.numbered,
    )


def _require_clear_spaces(row: Row, clean: str, corrupt: str) -> None:
    if "clean_ids" in row.cells:
        return
    prompts = [clean] if "corrupt_ids" in row.cells else [clean, corrupt]
    for role in ("answer", "foil"):
        if role in row.cells:
            entries = row.as_list(role)
            answers = [row.cells[role]] if entries is None else entries
            require_clear_space(row.where, prompts, [as_text(answer) for answer in answers])


def _answers(row: Row, role: str, join: str) -> tuple[str, ...]:
    if role not in row.cells:
        return ()
    texts = row.listed_texts(role)
    if texts is None:
        texts = [str(row.cells[role])]
        if join == " " and texts[0] and not texts[0].strip(" \u00a0"):
            raise row.error(f'"{role}" is empty but for spaces. Fill it in, or write [" "] if a space is meant.')
    if join == " ":
        texts = list(map(trimmed, texts))
    if not texts or not all(texts):
        raise row.error(f'"{role}" is empty, or lists an empty text. Fill it in or remove the row.')
    if len(set(texts)) < len(texts):
        raise row.error(f'"{role}" lists a text twice, which would count its probability twice. Remove one.')
    return tuple(texts)


def _span_text(row: Row, name: str, side: str, text: str) -> str:
    if f"{name}.{side}_at" in row.cells:
        return str(row.cells[f"{name}.{side}"]).strip()
    part = row.text(f"{name}.{side}").strip()
    if f"{side}_ids" in row.cells:
        # The span is looked for later, once a tokenizer has decoded the ids.
        return part
    count = len(occurrences(text, part))
    if count == 0:
        raise row.error(
            f'the span "{name}" is "{part}", which is not in the {side} text. Set {name}.{side} for this row.'
        )
    if count > 1:
        raise row.error(
            f'the span "{name}" is "{part}", which stands in the {side} text {count} times. '
            f"Lengthen {name}.{side} with a neighbouring word."
        )
    return part


def _span_start(row: Row, name: str, side: str, text: str) -> int:
    part, column = str(row.cells[f"{name}.{side}"]).strip(), f"{name}.{side}_at"
    start = row.label(column)
    if not start.isdecimal() or len(start) > 9 or not text.startswith(part, int(start)):
        raise row.error(f'"{column}" is "{start}", but "{part}" does not start at that character, counting from 0.')
    return int(start)


def _turns(row: Row) -> tuple[str, tuple[str, ...], tuple[str, ...]]:
    """Give the system message, the turns before the utterance, and their chat roles if they do not just alternate."""
    texts, messages = row.listed_texts("context"), row.as_list("context")
    if texts is None or messages is None:
        messages = texts = str(row.cells.get("context", "")).split(END_OF_TURN)
    turns = [(_chat_role(message), text.strip()) for message, text in zip(messages, texts, strict=True) if text.strip()]
    system_message = row.text("system_message").strip() if row.label("system_message") else ""
    if turns and turns[0][0] == "system":
        _, first_text = turns.pop(0)
        if system_message not in ("", first_text):
            raise row.error('"context" starts with a system message, and "system_message" has another. Keep one.')
        system_message = first_text
    roles, alternating = tuple(role for role, _ in turns), alternating_roles(len(turns))
    if not set(roles) <= set(_CHAT_ROLES.values()):
        _require_two_speakers_in_turn(row, roles, alternating)
        roles = alternating
    return system_message, tuple(text for _, text in turns), () if roles == alternating else roles


def _chat_role(message: object) -> str:
    fields = {column_key(str(name)): value for name, value in message.items()} if isinstance(message, Mapping) else {}
    speaker = str(fields.get("role") or "").strip().casefold()
    return _CHAT_ROLES.get(speaker, speaker)


def _require_two_speakers_in_turn(row: Row, roles: tuple[str, ...], alternating: tuple[str, ...]) -> None:
    """Speakers with names such as "Ann", or with none, can stand for the user and the assistant if they alternate."""
    speakers = set(roles) - {""}
    known_roles_fit = all(role == usual for role, usual in zip(roles, alternating, strict=True) if role in _CHAT_ROLES)
    speaks_twice = any(first and first == second for first, second in pairwise(roles))
    if not known_roles_fit or speaks_twice or len(speakers) > 2 or speakers & _NOT_SPEAKERS:
        listed = ", ".join(role or "none" for role in roles)
        raise row.error(f'the roles in "context" are: {listed}. Give each turn one of system, user and assistant.')


def _ids_as_text(ids: Ids) -> str:
    return str(list(ids))


def _text_ids(row: Row, role: str) -> Ids:
    return _checked_ids(row, role, _id_entries(row, role)) if role in row.cells else ()


def _answer_ids(row: Row, role: str) -> tuple[Ids, ...]:
    """Read alternative answers. In [5, [6, 7]], one answer is the token 5 and the other has two tokens."""
    if role not in row.cells:
        return ()
    entries = map(as_python, _id_entries(row, role) or [[]])
    answers = [_checked_ids(row, role, entry if isinstance(entry, list | tuple) else [entry]) for entry in entries]
    if len(set(answers)) < len(answers):
        raise row.error(f'"{role}" lists an id twice, which would count its probability twice. Remove one.')
    return tuple(answers)


def _id_entries(row: Row, role: str) -> list[Any]:
    if (entries := row.as_list(role)) is not None:
        return entries
    cell = row.label(role)
    # A spreadsheet divides thousands by a comma, or by a space that does not break.
    if parts := re.fullmatch(r"([1-9][0-9]{0,2})[,\xa0\u202f\u2009]([0-9]{3})", cell):
        one, two = "".join(parts.groups()), ", ".join(parts.groups())
        raise row.error(f'"{role}" is "{cell}", which could be one id or two. Write {one} or [{two}].')
    return re.findall(r"[^\s,;]+", cell.removeprefix("[").removesuffix("]") if cell.endswith("]") else cell)


def _checked_ids(row: Row, role: str, values: Iterable[Any]) -> Ids:
    try:
        return as_ids(values)
    except InputError as error:
        raise row.error(f'in "{role}", {error}') from None
