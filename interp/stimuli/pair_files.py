"""Read minimal pairs, and single prompts for causal tracing.

This file checks the table as a whole, and `pair_rows` makes a pair of each row.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from interp.arguments import Idle, checked
from interp.errors import warn
from interp.stimuli import doubts, notation, tables
from interp.stimuli.formats import Quotes, column_key
from interp.stimuli.items import first_few
from interp.stimuli.pair_rows import has_join, is_single, pair_of_row, prompt_of_row
from interp.stimuli.pairs import RESERVED_SPANS, Pair, PairKind, Pairs, mark_in, occurrences, sign_on_one_version
from interp.stimuli.records import Schema
from interp.stimuli.tables import ALREADY_READ, ENCODING_IDLE, QUOTES_IDLE, Row, TableLike

_ROLES_WITH_IDS = ("clean", "corrupt", "answer", "foil")
_FOIL_ALIASES = ("foils", "wrong_answer", "wrong_answers")
_PAIRS = Schema(
    required={
        "clean": ("w_word", "sentence_good", "text", "prompt", "sentence"),
        "corrupt": ("corrupted", "wo_word", "sentence_bad"),
    },
    optional={
        "id": (),
        "group": (),
        "answer": ("answers",),
        "foil": _FOIL_ALIASES,
        "join": (),
        "context": (),
        "followup": (),
        "system_message": (),
        **{f"{name}_ids": () for name in _ROLES_WITH_IDS},
    },
    role_endings=(".clean", ".corrupt"),
    alternatives={"clean": "clean_ids", "corrupt": "corrupt_ids"},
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
_IDLE = {
    "encoding": ENCODING_IDLE,
    "quotes": QUOTES_IDLE,
    "columns": ALREADY_READ,
    "join": Idle(lambda call: call["join"] != " " and ALREADY_READ.when(call), ALREADY_READ.reason),
}


@checked(**_IDLE)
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
    """
    if isinstance(source, Pairs):
        return source
    rows = [
        _with_span_roles(row) for row in tables.with_ids(tables.read_rows(source, _PAIRS, columns, encoding, quotes))
    ]
    rows = _texts_or_ids(rows)
    doubts.require_one_column_each(rows, _PAIRS)
    rows = doubts.require_settled(rows, doubts.about_pairs(rows))
    kind, span_names = _kind(rows[0]), _span_names(rows[0])
    if _has_subjects_to_fill_in(rows, kind):
        return read_prompts(source, columns=columns, join=join, encoding=encoding, quotes=quotes)
    pairs = _finish(rows, [pair_of_row(row, kind, span_names, join) for row in rows], join)
    if any("system_message" in pair.extra for pair in pairs):
        pairs = Pairs(
            replace(pair, extra={**pair.extra, "system_message": pair.extra.get("system_message", "")})
            for pair in pairs
        )
    if kind != "dialogue":
        unused = [pair for pair in pairs if pair.extra.get("system_message")]
        _warn_about(unused, "only a dialogue has a system message, so the model does not read this one")
    if join not in (None, " ") and (kind != "prompt" or all(map(has_join, rows))):
        warn(f"join= does nothing here: the pairs have {'a join column' if kind == 'prompt' else 'no answer'}.")
    identical = [pair for pair in pairs if pair.clean == pair.corrupt and not pair.single]
    _warn_about(identical, "clean and corrupt are identical")
    no_contrast = [pair for pair in pairs if pair.foils and set(pair.answers) == set(pair.foils)]
    _warn_about(no_contrast, "the answer is the foil, so every margin is zero")
    return pairs


@checked(**_IDLE)
def read_prompts(
    source: TableLike | Pairs,
    *,
    columns: Mapping[str, Any] | None = None,
    join: str | None = None,
    encoding: str = "utf-8",
    quotes: Quotes = "csv",
) -> Pairs:
    """Read `prompt, subject, answer` rows as pairs whose sides are equal, with the span `subject`.

    `{}` in a prompt is filled with the subject. The arguments are those of `read_pairs`.
    """
    if isinstance(source, Pairs):
        return source
    rows = tables.with_ids(tables.read_rows(source, _PROMPTS, columns, encoding, quotes))
    doubts.require_one_column_each(rows, _PROMPTS)
    rows = doubts.require_settled(rows, doubts.about_the_foil(rows))
    pairs = _finish(rows, [prompt_of_row(row, join) for row in rows], join)
    repeating = [pair for pair in pairs if len(occurrences(pair.clean, pair.spans["subject"][0])) > 1]
    _warn_about(repeating, "the subject stands in the prompt more than once, and its first place is used")
    return pairs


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
        if not has_join(row) and (file_uses_marks or are_two_sentences or sign_on_one_version(pair)):
            raise row.error(
                f'the item has "{mark}", which the model would read. If that says how acceptable a version is, or '
                'divides regions, remove it. To keep it, read the input first with read_pairs and join=" ".'
            )


def _finish(rows: Sequence[Row], pairs: Sequence[Pair], join: str | None) -> Pairs:
    """Check the pairs for linguists' marks, and note in each which columns were read as what."""
    if join is None:
        _require_no_marks(rows, pairs)
    read_as, unused, stated = rows[0].read_as, rows[0].unused, frozenset(rows[0].stated)
    if pairs[0].kind != "dialogue" and "system_message" in rows[0].column_of:
        unused += (rows[0].column_of["system_message"],)
        read_as = rows[0].without("system_message").read_as
    return Pairs(replace(pair, read_as=read_as, unused=unused, stated=stated) for pair in pairs)


def _has_subjects_to_fill_in(rows: Sequence[Row], kind: PairKind) -> bool:
    """Whether these are prompts for causal tracing, as in "The {} is in", whose braces the model must not see."""
    subject = next((column for column in rows[0].extra if column_key(column) == "subject"), None)
    templates = [row for row in rows if "{}" in row.label("clean")]
    if subject is None or not templates:
        return False
    # Where it names a school subject, say, the column has nothing to do with the braces in a few of the texts.
    if sum("{}" in row.label("clean") or row.extra[subject] in row.label("clean") for row in rows) < len(rows) / 2:
        return False
    is_like_prompts = column_key(rows[0].column_of["clean"]) in ("prompt", "clean") and "clean" not in rows[0].stated
    if kind == "prompt" and is_like_prompts and set(rows[0].cells) <= {"clean", *_PROMPTS.names}:
        return True
    raise templates[0].error(
        f'the text has {{}}, which may stand for the column "{subject}" or be meant as it is. Write the subject '
        f'in its place, or leave the column out with columns={{"{subject}": None}}.'
    )


def _warn_about(pairs: Sequence[Pair], problem: str) -> None:
    if not pairs:
        return
    message = f"{pairs[0].where}: {problem}."
    if others := [pair.id for pair in pairs[1:]]:
        message += f" Likewise in {len(others)} more: {first_few(others, 5)}."
    warn(message)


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
    dialogue = [name for name in ("context", "followup") if name in row.cells]
    if dialogue and {"clean_ids", "corrupt_ids"} & set(row.cells):
        raise row.file_error(f'has token ids, which are used as they are, so it can have no "{dialogue[0]}".')
    if row.has("answer") and dialogue:
        raise row.file_error(
            f'has both "answer", for prompts, and "{dialogue[0]}", for dialogues. Leave one out, '
            f'as in columns={{"{dialogue[0]}": None}}.'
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
        for side in ["clean"] if is_single(row) else ["clean", "corrupt"]:
            if f"{name}.{side}" not in row.cells:
                raise row.file_error(f'has no column "{name}.{side}". A named span needs one for each side.')
    return names
