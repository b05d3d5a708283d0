"""Read minimal pairs, and single prompts for causal tracing: check the table as a whole, then make each row's pair."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from interp.arguments import Idle, checked
from interp.errors import InputError, warn
from interp.stimuli import doubts, notation, tables, turns
from interp.stimuli.formats import Quotes, as_python, as_text, column_key
from interp.stimuli.items import Ids, first_few
from interp.stimuli.notation import require_clear_space
from interp.stimuli.pairs import (
    RESERVED_SPANS,
    SIDES,
    Pair,
    PairKind,
    Pairs,
    locate,
    mark_in,
    occurrences,
    sign_on_one_version,
    trimmed,
    with_prefill,
)
from interp.stimuli.records import Schema, as_ids
from interp.stimuli.tables import ALREADY_READ, ENCODING_IDLE, QUOTES_IDLE, Row, TableLike

_ROLES_WITH_IDS = ("clean", "corrupt", "answer", "foil")
_TEXT_IDS = ("clean_ids", "corrupt_ids")
_FOIL_ALIASES = ("foils", "wrong_answer", "wrong_answers")
_CHAT_COLUMNS = {
    "context": (),
    "system_message": (),
    "prefill": ("clean_prefill", "prefill_clean"),
}
PAIRS = Schema(
    required={
        "clean": ("w_word", "sentence_good", "text", "prompt", "sentence"),
        "corrupt": ("corrupted", "wo_word", "sentence_bad"),
    },
    optional={
        "id": (),
        "group": (),
        "answer": ("answers",),
        "foil": _FOIL_ALIASES,
        **dict.fromkeys(("join", "context", "followup"), ()),
        **_CHAT_COLUMNS,
        "corrupt_prefill": ("prefill_corrupt", "corrupted_prefill"),
        "messages": ("conversations", "conversation"),
        **{f"{name}_ids": () for name in _ROLES_WITH_IDS},
    },
    role_endings=(".clean", ".corrupt"),
    alternatives={"clean": "clean_ids", "corrupt": "corrupt_ids"},
    stand_ins={"messages": "clean"},
    may_lack=("corrupt",),
    plain_text_role="clean",
)
_PROMPTS = Schema(
    required={
        "prompt": ("requested_rewrite.prompt", "clean"),
        "subject": ("requested_rewrite.subject", "subject.clean"),
        "answer": ("answers", "requested_rewrite.target_true.str", "attribute"),
    },
    optional={"id": ("case_id", "known_id"), "group": (), "foil": _FOIL_ALIASES, "join": ()},
    reserved=("clean", "corrupt", "context", "followup", "subject.clean", "subject.corrupt"),
)
_CHAT_PROMPTS = replace(_PROMPTS, optional={**_PROMPTS.optional, **_CHAT_COLUMNS})
_JOIN_IDLE = Idle(lambda call: call["join"] != " " and ALREADY_READ.when(call), ALREADY_READ.reason)


@checked(encoding=ENCODING_IDLE, quotes=QUOTES_IDLE, columns=ALREADY_READ, join=_JOIN_IDLE)
def read_pairs(
    source: TableLike | Pairs,
    *,
    columns: Mapping[str, Any] | None = None,
    join: str | None = None,
    encoding: str = "utf-8",
    quotes: Quotes = "csv",
) -> Pairs:
    """Read prompt, dialogue or sentence pairs. Without a column `corrupt`, each item is a single text.

    Args:
        source: a file, a DataFrame, a list of dicts or a list of texts. A `.txt` file may have a text a line.
        columns: maps our names to the file's, as in `{"clean": "good"}`. `{"answer": None}` leaves a column out.
        join: what goes before the answer. By default that is a space, and a row where it may not be meant is refused.
        encoding: that of a text file.
        quotes: "text" reads the quotes in a CSV or TSV file as part of its cells.
    Returns: The `Pairs`.
    Example:
        >>> interp.read_pairs([{"clean": "The keys", "corrupt": "The key", "answer": "are", "foil": "is"}])[0].kind
        'prompt'
    """
    if isinstance(source, Pairs):
        return source
    rows = turns.with_messages_split(settled_rows(source, PAIRS, columns, encoding, quotes), final_turn=None)
    if has_subjects_to_fill_in(rows):
        return read_prompts(source, columns=columns, join=join, encoding=encoding, quotes=quotes)
    pairs = pairs_of_rows(rows, join)
    warn_of_no_contrast(pairs)
    return pairs


def settled_rows(
    source: TableLike,
    schema: Schema,
    columns: Mapping[str, Any] | None,
    encoding: str,
    quotes: Quotes,
    are_chats: bool = False,
) -> list[Row]:
    """Read the rows, with their ids and the roles of their spans. Columns that could mean two things are refused."""
    rows = tables.with_ids(tables.read_rows(source, schema, columns, encoding, quotes))
    rows = _texts_or_ids([_with_span_roles(row) for row in rows])
    if are_chats or turns.is_dialogue(rows[0]):
        rows = [turns.with_prefill_roles(row) for row in rows]
    doubts.require_one_column_each(rows, schema)
    return doubts.require_settled(rows, doubts.about_pairs(rows, are_chats))


def pairs_of_rows(rows: Sequence[Row], join: str | None) -> Pairs:
    kind, span_names = _kind(rows[0]), _span_names(rows[0])
    pairs = _checked_pairs(rows, [_pair_of_row(row, kind, span_names, join) for row in rows], join)
    if any("system_message" in pair.extra for pair in pairs):
        pairs = Pairs(
            replace(pair, extra={**pair.extra, "system_message": pair.extra.get("system_message", "")})
            for pair in pairs
        )
    unused = [pair for pair in pairs if pair.extra.get("system_message") and not pair.has_turns]
    _warn_about(unused, "only a dialogue has a system message, so the model does not read this one")
    joins_something = kind == "prompt" or any(any(pair.prefills) for pair in pairs)
    if join not in (None, " ") and (not joins_something or all(map(_has_join, rows))):
        warn(f"join= does nothing here: the pairs have {'a join column' if joins_something else 'no answer'}.")
    return pairs


def warn_of_no_contrast(pairs: Pairs) -> None:
    identical = [pair for pair in pairs if pair.clean == pair.corrupt and len(set(pair.prefills)) < 2]
    _warn_about([pair for pair in identical if not pair.single], "clean and corrupt are identical")
    no_contrast = [pair for pair in pairs if pair.foils and set(pair.answers) == set(pair.foils)]
    _warn_about(no_contrast, "the answer is the foil, so every margin is zero")


@checked(encoding=ENCODING_IDLE, quotes=QUOTES_IDLE, columns=ALREADY_READ, join=_JOIN_IDLE)
def read_prompts(
    source: TableLike | Pairs,
    *,
    columns: Mapping[str, Any] | None = None,
    join: str | None = None,
    encoding: str = "utf-8",
    quotes: Quotes = "csv",
) -> Pairs:
    """Read `prompt, subject, answer` rows. `{}` in a prompt is filled with the subject.

    Args:
        source, columns, join, encoding, quotes: as in `read_pairs`.
    Returns: `Pairs` whose two sides are equal, with the span `subject`.
    Example:
        >>> interp.read_prompts([{"prompt": "{} is in", "subject": "The Louvre", "answer": "Paris"}])[0].clean
        'The Louvre is in'
    """
    if isinstance(source, Pairs):
        return source
    rows = tables.with_ids(tables.read_rows(source, _PROMPTS, columns, encoding, quotes))
    if _are_chats(rows):
        rows = tables.with_ids(tables.read_rows(source, _CHAT_PROMPTS, columns, encoding, quotes))
    doubts.require_one_column_each(rows, _PROMPTS)
    rows = doubts.require_settled(rows, doubts.about_the_foil(rows))
    pairs = _checked_pairs(rows, [_prompt_of_row(row, join) for row in rows], join)
    texts = (with_prefill(pair.clean, pair.prefill) for pair in pairs)
    repeating = [
        pair for pair, text in zip(pairs, texts, strict=True) if occurrences(text, pair.spans["subject"][0])[1:]
    ]
    _warn_about(repeating, "the subject stands in the prompt more than once, and its first place is used")
    return pairs


def _are_chats(rows: Sequence[Row]) -> bool:
    """Whether prompts have a prefill, or a context that is empty or lists turns. Any other context is only a label."""
    columns = {column_key(column): column for column in rows[0].header}
    if "prefill" in columns:
        return True
    return "context" in columns and all(row.file_text(columns["context"]).strip()[:1] in ("", "[") for row in rows)


def _require_no_marks(rows: Sequence[Row], pairs: Sequence[Pair]) -> None:
    """Refuse marks that are meant for people, such as the star of "*The key are". A model would read them."""
    marked = [(row, pair, mark) for row, pair in zip(rows, pairs, strict=True) if (mark := mark_in(pair))]
    if not marked:
        return
    # Among prompts or lines of running text, one may have a slash or a footnote's star of its own.
    texts = [pair.clean for pair in pairs]
    file_uses_marks = notation.judgement(texts, in_conditions=False) or notation.region_mark(texts, in_conditions=False)
    for row, pair, mark in marked:
        are_two_sentences = pair.kind == "sentence" and not pair.single
        if not _has_join(row) and (file_uses_marks or are_two_sentences or sign_on_one_version(pair)):
            raise row.error(
                f'the item has "{mark}", which the model would read. If that says how acceptable a version is, or '
                'divides regions, remove it. To keep it, read the input first with read_pairs and join=" ".'
            )


def _checked_pairs(rows: Sequence[Row], pairs: Sequence[Pair], join: str | None) -> Pairs:
    """Check the pairs for linguists' marks, and note in each which columns were read as what."""
    if join is None:
        _require_no_marks(rows, pairs)
    read_as, unused, stated = rows[0].read_as, rows[0].unused, frozenset(rows[0].stated)
    if not pairs[0].has_turns and "system_message" in rows[0].column_of:
        unused += (rows[0].column_of["system_message"],)
        read_as = rows[0].without("system_message").read_as
    return Pairs(replace(pair, read_as=read_as, unused=unused, stated=stated) for pair in pairs)


def has_subjects_to_fill_in(rows: Sequence[Row]) -> bool:
    """Whether these are prompts for causal tracing, as in "The {} is in", whose braces the model must not see."""
    subject = next((column for column in rows[0].extra if column_key(column) == "subject"), None)
    texts = [with_prefill(row.label("clean"), row.label("prefill")) for row in rows]
    templates = [row for row, text in zip(rows, texts, strict=True) if "{}" in text]
    if subject is None or not templates or "messages" in rows[0].cells:
        return False
    # Where it names a school subject, say, the column has nothing to do with the braces in a few of the texts.
    if sum("{}" in text or row.extra[subject] in text for row, text in zip(rows, texts, strict=True)) < len(rows) / 2:
        return False
    schema = _CHAT_PROMPTS if _are_chats(rows) else _PROMPTS
    is_like_prompts = column_key(rows[0].column_of["clean"]) in ("prompt", "clean") and "clean" not in rows[0].stated
    if rows[0].has("answer") and is_like_prompts and set(rows[0].cells) <= {"clean", *schema.names}:
        return True
    raise templates[0].error(
        f'the text has {{}}, which may stand for the column "{subject}" or be meant as it is. Write the subject '
        f'in its place, or leave the column out with columns={{"{subject}": None}}.'
    )


def _warn_about(pairs: Sequence[Pair], problem: str) -> None:
    if others := [pair.id for pair in pairs[1:]]:
        warn(f"{pairs[0].where}: {problem}. Likewise in {len(others)} more: {first_few(others, 5)}.")
    elif pairs:
        warn(f"{pairs[0].where}: {problem}.")


def _texts_or_ids(rows: list[Row]) -> list[Row]:
    """Where a file has both a text and its ids, read the text unless `columns=` names the ids. The other is extra."""
    for role in _ROLES_WITH_IDS:
        ids = f"{role}_ids"
        if role not in rows[0].cells or ids not in rows[0].cells:
            continue
        if ids in rows[0].stated:
            unread, extra_name = role, tables.set_aside(role)
        else:
            warn(f'There are both "{role}" and "{ids}", and the text is read. For the ids, map them in columns=.')
            unread, extra_name = ids, ids
        rows = [replace(row.without(unread), extra={**row.extra, extra_name: row.label(unread)}) for row in rows]
    return rows


def _kind(row: Row) -> PairKind:
    dialogue = [name for name in turns.DIALOGUE_ROLES if name in row.cells]
    if dialogue and any(role in row.cells for role in _TEXT_IDS):
        raise row.file_error(f'has token ids, which are used as they are, so it can have no "{dialogue[0]}".')
    if row.has("answer") and row.has("followup"):
        raise row.file_error(
            'has both "answer" and "followup", and only one of them can be scored. Leave one out, '
            'as in columns={"followup": None}.'
        )
    if row.has("foil") and not row.has("answer"):
        raise row.file_error(
            f'has the foil "{row.column_of.get("foil") or row.column_of["foil_ids"]}" but no "answer". Map one, as in '
            'columns={"answer": "its name in the file"}, or leave the foil out with columns={"foil": None}.'
        )
    if row.has("answer"):
        return "prompt"
    return "dialogue" if dialogue else "sentence"


def _with_span_roles(row: Row) -> Row:
    """Give roles to the extra columns `NAME.clean` and `NAME.corrupt`, and to `NAME.clean_at` and `NAME.corrupt_at`."""
    cells, extra, column_of = dict(row.cells), {}, dict(row.column_of)
    for column, text in row.extra.items():
        name, dot, side = column.rpartition(".")
        if dot and column_key(side) in ("clean", "corrupt", "corrupted"):
            role = f"{name.strip()}.{column_key(side).removesuffix('ed')}"
        elif dot and column_key(side) in ("cleanat", "corruptat"):
            role = f"{name.strip()}.{column_key(side).removesuffix('at')}_at"
        else:
            extra[column] = text
            continue
        cells.setdefault(role, text)
        column_of.setdefault(role, column)
    return replace(row, cells=cells, extra=extra, column_of=column_of)


def _span_names(row: Row) -> list[str]:
    names = list(dict.fromkeys(column.rpartition(".")[0] for column in row.cells if "." in column))
    for name in names:
        if name in RESERVED_SPANS or ":" in name or not name:
            raise row.file_error(f'names a span "{name}", which already has a meaning in at=. Rename it.')
        for side in ["clean"] if _is_single(row) else ["clean", "corrupt"]:
            if f"{name}.{side}" not in row.cells:
                raise row.file_error(f'has no column "{name}.{side}". A named span needs one for each side.')
    return names


def _pair_of_row(row: Row, kind: PairKind, span_names: Sequence[str], join: str | None) -> Pair:
    corrupt_side = "clean" if _is_single(row) else "corrupt"
    ids = {role: _checked_ids(row, role, _id_entries(row, role)) for role in _TEXT_IDS if role in row.cells}
    clean_ids, corrupt_ids = ids.get("clean_ids", ()), ids.get(f"{corrupt_side}_ids", ())
    clean = _ids_as_text(clean_ids) if clean_ids else row.text("clean")
    corrupt = _ids_as_text(corrupt_ids) if corrupt_ids else row.text(corrupt_side)
    if turns.is_dialogue(row):
        clean, corrupt = clean.strip(), corrupt.strip()
    pair = _pair_with_texts(row, kind, clean, corrupt, join)

    spans, starts = {}, {}
    clean, corrupt = map(with_prefill, (clean, corrupt), pair.prefills or ("", ""))
    for name in span_names:
        side = "corrupt" if f"{name}.corrupt" in row.cells else "clean"
        spans[name] = _span_text(row, name, "clean", clean), _span_text(row, name, side, corrupt)
        if f"{name}.clean_at" in row.cells or f"{name}.corrupt_at" in row.cells:
            starts[name] = _span_start(row, name, "clean", clean), _span_start(row, name, side, corrupt)

    single = _is_single(row) and not row.has("corrupt_prefill")
    single = single and all(first == second for first, second in spans.values())
    return replace(pair, single=single, clean_ids=clean_ids, corrupt_ids=corrupt_ids, spans=spans, span_starts=starts)


def _prompt_of_row(row: Row, join: str | None) -> Pair:
    """Make a pair for causal tracing: the prompt is on both sides, and has the span "subject"."""
    template, subject = row.text("prompt"), row.text("subject").strip()
    prompt = template.replace("{}", subject)
    pair = _pair_with_texts(row, "prompt", prompt, prompt, join)
    template = with_prefill(template, pair.prefill)
    span = locate(template.replace("{}", subject), subject)
    if span is None:
        raise row.error(f'the subject "{subject}" is not in the prompt. Write it there, or put {{}} in its place.')
    if "{}" in template and span[0] != template.index("{}"):
        raise row.error(f'the subject "{subject}" stands elsewhere in the prompt than at {{}}. Lengthen it.')
    prefills = tuple(prefill.replace("{}", subject) for prefill in pair.prefills)
    return replace(pair, spans={"subject": (subject, subject)}, prefills=prefills)


def _is_single(row: Row) -> bool:
    """Whether the row has no corrupt text, or reads it from the same column as the clean one."""
    clean, corrupt = (row.column_of.get(side if side in row.cells else f"{side}_ids") for side in SIDES)
    return corrupt in (None, clean)


def _has_join(row: Row) -> bool:
    """Whether the row says what goes before its answer. An empty cell does, but a key that JSON lacks does not."""
    return row.column_of.get("join") in row.file_cells


def _pair_with_texts(row: Row, kind: PairKind, clean: str, corrupt: str, join: str | None) -> Pair:
    prefills = turns.prefills_of(row)
    if _has_join(row):
        join = str(row.cells["join"])
    elif join is None:
        join = " "
        _require_clear_spaces(row, *(prefills or (clean, corrupt)))
    followup = row.text("followup").rstrip() if "followup" in row.cells else ""
    system_message, context, roles = turns.earlier_turns(row)
    extra = dict(row.extra)
    if system_message or "system_message" in row.cells:
        extra["system_message"] = system_message
    answer_ids, foil_ids = _answer_ids(row, "answer_ids"), _answer_ids(row, "foil_ids")
    return Pair(
        id=row.label("id"),
        clean=clean,
        corrupt=corrupt,
        group=row.label("group") or row.label("id"),
        kind=kind,
        answers=_answers(row, "answer", join) or tuple(map(_ids_as_text, answer_ids)),
        foils=_answers(row, "foil", join) or tuple(map(_ids_as_text, foil_ids)),
        answer_ids=answer_ids,
        foil_ids=foil_ids,
        join=join,
        context=context,
        # After a prefill, a space at the follow-up's start is part of the reply.
        followup=followup if any(prefills) else followup.lstrip(),
        prefills=prefills,
        extra=extra,
        where=row.where,
        roles=roles,
        numbered=row.numbered,
    )


def _require_clear_spaces(row: Row, clean: str, corrupt: str) -> None:
    if "clean_ids" in row.cells:
        return
    prompts = [clean] if "corrupt_ids" in row.cells else [clean, corrupt]
    if row.has("followup") and (row.has("prefill") or row.has("corrupt_prefill")):
        require_clear_space(row.where, prompts, [row.text("followup")])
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
    span = f'the span "{name}" is "{part}"'
    if count == 0:
        remedy = 'For a chat\'s prefill, add a column "context".' if name == "prefill" else ""
        remedy = remedy or f"Set {name}.{side} for this row."
        raise row.error(f"{span}, which is not in the {side} text. {remedy}")
    if count > 1:
        remedy = f"Lengthen {name}.{side} with a neighbouring word."
        raise row.error(f"{span}, which stands in the {side} text {count} times. {remedy}")
    return part


def _span_start(row: Row, name: str, side: str, text: str) -> int:
    part, column = str(row.cells[f"{name}.{side}"]).strip(), f"{name}.{side}_at"
    start = row.label(column)
    if not start.isdecimal() or len(start) > 9 or not text.startswith(part, int(start)):
        raise row.error(f'"{column}" is "{start}", but "{part}" does not start at that character, counting from 0.')
    return int(start)


def _ids_as_text(ids: Ids) -> str:
    return str(list(ids))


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
