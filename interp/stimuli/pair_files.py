"""Read minimal pairs, and single prompts for causal tracing."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from interp.arguments import Idle, checked
from interp.errors import warn
from interp.stimuli import doubts, notation
from interp.stimuli.formats import Quotes
from interp.stimuli.joins import require_clear_space
from interp.stimuli.pairs import (
    BUILT_IN_SPANS,
    POSITIONS,
    SIDES,
    Kind,
    Pair,
    Pairs,
    locate,
    mark_in,
    occurrences,
    sign_between_versions,
    trimmed,
)
from interp.stimuli.schema import Schema, column_key
from interp.stimuli.tables import (
    ALREADY_READ,
    ENCODING_IDLE,
    QUOTES_IDLE,
    Row,
    TableLike,
    read_rows,
    roles_of_columns,
    with_ids,
)
from interp.stimuli.token_ids import answer_ids, text_ids, written
from interp.stimuli.turns import read_turns

_WITH_IDS = ("clean", "corrupt", "answer", "foil")
_FOILS = ("foils", "wrong_answer", "wrong_answers")
_PAIRS = Schema(
    required={
        "clean": ("w_word", "sentence_good", "text", "prompt", "sentence"),
        "corrupt": ("corrupted", "wo_word", "sentence_bad"),
    },
    optional={
        "id": (),
        "group": (),
        "answer": ("answers",),
        "foil": _FOILS,
        "join": (),
        "context": (),
        "followup": (),
        "system_message": (),
        **{f"{name}_ids": () for name in _WITH_IDS},
    },
    endings=(".clean", ".corrupt"),
    instead={"clean": "clean_ids", "corrupt": "corrupt_ids"},
    spared=("corrupt",),
    of_texts="clean",
)
_PROMPTS = Schema(
    required={
        "prompt": ("requested_rewrite.prompt", "clean"),
        "subject": ("requested_rewrite.subject", "subject.clean"),
        "answer": ("answers", "requested_rewrite.target_true.str", "attribute"),
    },
    optional={"id": ("case_id", "known_id"), "group": (), "foil": _FOILS, "join": ()},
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
    rows = [_with_span_cells(row) for row in with_ids(read_rows(source, _PAIRS, columns, encoding, quotes))]
    rows = _texts_or_ids(rows)
    doubts.require_one_column_each(rows, _PAIRS)
    rows = doubts.settled(rows, doubts.about_pairs(rows))
    kind, spans = _kind(rows[0]), _span_columns(rows[0])
    if _has_subjects_to_fill_in(rows, kind):
        return read_prompts(source, columns=columns, join=join, encoding=encoding, quotes=quotes)
    pairs = _with_columns([_pair(row, kind, spans, join) for row in rows], rows[0])
    if join is None:
        _require_no_marks(rows, pairs)
    if any("system_message" in pair.extra for pair in pairs):
        pairs = Pairs(
            replace(pair, extra={**pair.extra, "system_message": pair.extra.get("system_message", "")})
            for pair in pairs
        )
    if kind != "dialogue":
        unused = [pair for pair in pairs if pair.extra.get("system_message")]
        _warn_about(unused, "only a dialogue has a system message, so the model does not read this one")
    if join not in (None, " ") and (kind != "prompt" or all(map(_has_own_join, rows))):
        warn(f"join= does nothing here: the pairs have {'a join column' if kind == 'prompt' else 'no answer'}.")
    _warn_about([p for p in pairs if p.clean == p.corrupt and not p.single], "clean and corrupt are identical")
    _warn_about(
        [p for p in pairs if p.foils and set(p.answers) == set(p.foils)],
        "the answer is the foil, so every margin is zero",
    )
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
    rows = with_ids(read_rows(source, _PROMPTS, columns, encoding, quotes))
    doubts.require_one_column_each(rows, _PROMPTS)
    rows = doubts.settled(rows, doubts.about_the_foil(rows))
    pairs = _with_columns([_prompt(row, join) for row in rows], rows[0])
    if join is None:
        _require_no_marks(rows, pairs)
    _warn_about(
        [pair for pair in pairs if len(occurrences(pair.clean, pair.spans["subject"][0])) > 1],
        "the subject stands in the prompt more than once, and its first place is used",
    )
    return pairs


def _require_no_marks(rows: Sequence[Row], pairs: Pairs) -> None:
    """A model would read the marks that are meant for people, and be surprised by them."""
    marked = [(row, pair, mark) for row, pair in zip(rows, pairs, strict=True) if (mark := mark_in(pair))]
    if not marked:
        return
    # Among prompts or lines of running text, one may have a slash or a footnote's star of its own.
    texts = [pair.clean for pair in pairs]
    are_in_use = notation.judgement(texts, in_conditions=False) or notation.region_mark(texts, in_conditions=False)
    for row, pair, mark in marked:
        are_two_sentences = pair.kind == "sentence" and not pair.single
        if not _has_own_join(row) and (are_in_use or are_two_sentences or sign_between_versions(pair)):
            raise row.error(
                f'the item has "{mark}", which the model would read. If that says how acceptable a version is, or '
                'divides regions, remove it. To keep it, read the input first with read_pairs and join=" ".'
            )


def _with_columns(pairs: Sequence[Pair], row: Row) -> Pairs:
    """Note in each pair which columns were read as what, and which were not."""
    sources, unused = dict(row.sources), row.unused
    if pairs[0].kind != "dialogue" and "system_message" in sources:
        unused += (sources.pop("system_message"),)
    read_as, stated = roles_of_columns(sources), frozenset(row.stated)
    return Pairs(replace(pair, read_as=read_as, unused=unused, stated=stated) for pair in pairs)


def _has_subjects_to_fill_in(rows: Sequence[Row], kind: Kind) -> bool:
    """Whether these are prompts for causal tracing, as in "The {} is in", whose braces the model must not see."""
    subject = next((column for column in rows[0].extra if column_key(column) == "subject"), None)
    templates = [row for row in rows if "{}" in row.label("clean")]
    if subject is None or not templates:
        return False
    # Where it names a school subject, say, the column has nothing to do with the braces in a few of the texts.
    if sum("{}" in row.label("clean") or row.extra[subject] in row.label("clean") for row in rows) < len(rows) / 2:
        return False
    is_like_prompts = column_key(rows[0].sources["clean"]) in ("prompt", "clean") and "clean" not in rows[0].stated
    if kind == "prompt" and is_like_prompts and set(rows[0].cells) <= {"clean", *_PROMPTS.names}:
        return True
    raise templates[0].error(
        f'the text has {{}}, which may stand for the column "{subject}" or be meant as it is. Write the subject '
        f'in its place, or leave the column out with columns={{"{subject}": None}}.'
    )


def _warn_about(pairs: Sequence[Pair], finding: str) -> None:
    if pairs:
        ids = ", ".join(pair.id for pair in pairs[1:6]) + (", …" if len(pairs) > 6 else "")
        warn(f"{pairs[0].where}: {finding}." + (f" Likewise in {len(pairs) - 1} more: {ids}." if ids else ""))


def _texts_or_ids(rows: list[Row]) -> list[Row]:
    """Of a text and its ids, the text is read unless the ids were asked for. The other is an extra column."""
    for name in _WITH_IDS:
        if name in rows[0].cells and (ids := f"{name}_ids") in rows[0].cells:
            if ids not in rows[0].stated:
                warn(f'There are both "{name}" and "{ids}", and the text is read. For the ids, map them in columns=.')
            unread, kept = (name, f"file_{name}") if ids in rows[0].stated else (ids, ids)
            rows = [
                replace(
                    row,
                    cells={column: cell for column, cell in row.cells.items() if column != unread},
                    extra={**row.extra, kept: row.label(unread)},
                    sources={role: header for role, header in row.sources.items() if role != unread},
                )
                for row in rows
            ]
    return rows


def _has(row: Row, name: str) -> bool:
    return name in row.cells or f"{name}_ids" in row.cells


def _is_single(row: Row) -> bool:
    """Whether the row has no corrupt text, or has the very column of the clean one as that."""
    clean, corrupt = (row.sources.get(side if side in row.cells else f"{side}_ids") for side in SIDES)
    return corrupt in (None, clean)


def _kind(row: Row) -> Kind:
    dialogue = [name for name in ("context", "followup") if name in row.cells]
    if dialogue and {"clean_ids", "corrupt_ids"} & set(row.cells):
        raise row.file_error(f'has token ids, which are used as they are, so it can have no "{dialogue[0]}".')
    if _has(row, "answer") and dialogue:
        raise row.file_error(
            f'has both "answer", for prompts, and "{dialogue[0]}", for dialogues. Leave one out, '
            f'as in columns={{"{dialogue[0]}": None}}.'
        )
    if _has(row, "foil") and not _has(row, "answer"):
        raise row.file_error(
            f'has the foil "{row.sources.get("foil") or row.sources["foil_ids"]}" but no "answer". Map one, as in '
            'columns={"answer": "its name in the file"}, or leave the foil out with columns={"foil": None}.'
        )
    return "prompt" if _has(row, "answer") else "dialogue" if dialogue else "sentence"


def _with_span_cells(row: Row) -> Row:
    """Move the columns `NAME.clean` and `NAME.corrupt` from the extra columns to the known ones."""
    cells, extra, sources = dict(row.cells), {}, dict(row.sources)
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
        sources.setdefault(role, column)
    return replace(row, cells=cells, extra=extra, sources=sources)


def _span_columns(row: Row) -> list[str]:
    names = list(dict.fromkeys(column.rpartition(".")[0] for column in row.cells if "." in column))
    for name in names:
        if name in BUILT_IN_SPANS + POSITIONS or ":" in name or not name:
            raise row.file_error(f'names a span "{name}", which already has a meaning in at=. Rename it.')
        for column in (f"{name}.clean", f"{name}.corrupt")[: 1 if _is_single(row) else 2]:
            if column not in row.cells:
                raise row.file_error(f'has no column "{column}". A named span needs one for each side.')
    return names


def _pair(row: Row, kind: Kind, spans: Sequence[str], join: str | None) -> Pair:
    single = _is_single(row)
    sides = ("clean", "clean") if single else SIDES
    ids = [text_ids(row, f"{side}_ids") for side in sides]
    clean, corrupt = (written(own) if own else row.text(side) for side, own in zip(sides, ids, strict=True))
    if kind == "dialogue":
        clean, corrupt = clean.strip(), corrupt.strip()
    other = {name: "corrupt" if f"{name}.corrupt" in row.cells else "clean" for name in spans}
    named = {name: (_span(row, name, "clean", clean), _span(row, name, other[name], corrupt)) for name in spans}
    starts = {
        name: (_start(row, name, "clean", clean), _start(row, name, other[name], corrupt))
        for name in spans
        if any(f"{name}.{side}_at" in row.cells for side in SIDES)
    }
    pair = _assembled(row, kind, clean, corrupt, named, join)
    answers, foils = answer_ids(row, "answer_ids"), answer_ids(row, "foil_ids")
    return replace(
        pair,
        single=single and all(first == second for first, second in named.values()),
        clean_ids=ids[0],
        corrupt_ids=ids[1],
        answers=tuple(map(written, answers)) or pair.answers,
        answer_ids=answers,
        foils=tuple(map(written, foils)) or pair.foils,
        foil_ids=foils,
        span_starts=starts,
    )


def _prompt(row: Row, join: str | None) -> Pair:
    template, subject = row.text("prompt"), row.text("subject").strip()
    prompt = template.replace("{}", subject)
    found = locate(prompt, subject)
    if found is None:
        raise row.error(f'the subject "{subject}" is not in the prompt. Write it there, or put {{}} in its place.')
    if "{}" in template and found[0] != template.index("{}"):
        raise row.error(f'the subject "{subject}" stands elsewhere in the prompt than at {{}}. Lengthen it.')
    return _assembled(row, "prompt", prompt, prompt, {"subject": (subject, subject)}, join)


def _assembled(
    row: Row, kind: Kind, clean: str, corrupt: str, spans: Mapping[str, tuple[str, str]], join: str | None
) -> Pair:
    if _has_own_join(row):
        join = str(row.cells["join"])
    if join is None:
        join = " "
        _require_clear_spaces(row, clean, corrupt)
    id = row.label("id")
    system, turns, roles = read_turns(row)
    return Pair(
        id=id,
        clean=clean,
        corrupt=corrupt,
        group=row.label("group", id),
        kind=kind,
        answers=_answers(row, "answer", join),
        foils=_answers(row, "foil", join),
        join=join,
        context=turns,
        followup=row.text("followup").strip() if "followup" in row.cells else "",
        spans=spans,
        extra={**row.extra, "system_message": system} if system or "system_message" in row.cells else row.extra,
        where=row.where,
        roles=roles,
        numbered=row.numbered,
    )


def _has_own_join(row: Row) -> bool:
    """An empty cell means that nothing is put between. A row of JSON that lacks the key does not say so."""
    return row.sources.get("join") in row.typed


def _require_clear_spaces(row: Row, clean: str, corrupt: str) -> None:
    prompts = [text for side, text in zip(SIDES, (clean, corrupt), strict=True) if f"{side}_ids" not in row.cells]
    for name in ("answer", "foil"):
        if name in row.cells and "clean_ids" not in row.cells:
            require_clear_space(row.where, prompts, row.texts(name))


def _answers(row: Row, name: str, join: str) -> tuple[str, ...]:
    if name not in row.cells:
        return ()
    texts = row.items(name)
    if texts is None:
        texts = [str(row.cells[name])]
        if join == " " and texts[0] and not texts[0].strip(" \u00a0"):
            raise row.error(f'"{name}" is empty but for spaces. Fill it in, or write [" "] if a space is meant.')
    if join == " ":
        texts = list(map(trimmed, texts))
    if not texts or not all(texts):
        raise row.error(f'"{name}" is empty, or lists an empty text. Fill it in or remove the row.')
    if len(set(texts)) < len(texts):
        raise row.error(f'"{name}" lists a text twice, which would count its probability twice. Remove one.')
    return tuple(texts)


def _start(row: Row, name: str, side: str, text: str) -> int:
    part, column = str(row.cells[f"{name}.{side}"]).strip(), f"{name}.{side}_at"
    if not (at := row.label(column)).isdecimal() or len(at) > 9 or not text.startswith(part, int(at)):
        raise row.error(f'"{column}" is "{at}", but "{part}" does not start at that character, counting from 0.')
    return int(at)


def _span(row: Row, name: str, side: str, text: str) -> str:
    if f"{name}.{side}_at" in row.cells:
        return str(row.cells[f"{name}.{side}"]).strip()
    part = row.text(f"{name}.{side}").strip()
    if f"{side}_ids" in row.cells:
        # It is looked for once the ids are decoded.
        return part
    places = len(occurrences(text, part))
    if places == 0:
        raise row.error(
            f'the span "{name}" is "{part}", which is not in the {side} text. Set {name}.{side} for this row.'
        )
    if places > 1:
        raise row.error(
            f'the span "{name}" is "{part}", which stands in the {side} text {places} times. '
            f"Lengthen {name}.{side} with a neighbouring word."
        )
    return part
