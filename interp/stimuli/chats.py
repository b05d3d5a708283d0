"""Instructions or lists of messages, as the items that a chat model replies to."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from interp.arguments import checked
from interp.errors import InputError, warn
from interp.stimuli.formats import MAX_ROWS, Quotes, names_a_file
from interp.stimuli.pair_files import (
    PAIRS,
    has_subjects_to_fill_in,
    pairs_of_rows,
    read_prompts,
    settled_rows,
    warn_of_no_contrast,
)
from interp.stimuli.pairs import Pair, Pairs
from interp.stimuli.records import INSTRUCTION_NAMES
from interp.stimuli.tables import ENCODING_IDLE, QUOTES_IDLE, Row
from interp.stimuli.turns import FinalTurn, with_messages_split

_CHATS = replace(
    PAIRS,
    required={**PAIRS.required, "clean": (*PAIRS.required["clean"], *INSTRUCTION_NAMES)},
    optional={**PAIRS.optional, "system_message": ("system", "system_prompt"), "input": ()},
)


@checked(encoding=ENCODING_IDLE, quotes=QUOTES_IDLE)
def chat(
    source: Any,
    system: str | None = None,
    prefill: str | None = None,
    *,
    label: str | int | None = None,
    final_turn: FinalTurn | None = None,
    columns: Mapping[str, Any] | None = None,
    join: str | None = None,
    encoding: str = "utf-8",
    quotes: Quotes = "csv",
) -> Pairs:
    """Make items that go through the model's chat template. Their "last" is the token that predicts the reply.

    Args:
        source: a list in which each is the user's text or a list of messages, like `[{"role": "user", "content":
            "Hi"}]`. It may also be one text, items that were read already, or a file or table with a column
            `messages`, `conversations`, `instruction` or `prompt`. Its further columns are read as by `read_pairs`,
            so an `answer` and a `foil` are scored inside the reply.
        system: the system message of every item. Without one, the template may add its own.
        prefill: the start of every reply, which the model goes on from. "last" is then its last token.
        label: what every item has in the column `label`, to tell this set from another that is joined to it with `+`.
        final_turn: how messages that end with the assistant's turn are read. As a "followup" that turn is scored, and
            as a "prefill" the model goes on from it. By default it is the follow-up, with a warning.
        columns, join, encoding, quotes: as in `read_pairs`.
    Returns: `Pairs`, with the ids 1, 2, ... unless the source has its own.
    Example:
        >>> items = interp.chat(["Name a colour."], label="colour") + interp.chat(["Name a city."], label="city")
        >>> [(item.id, item.clean, item.extra["label"]) for item in items]
        [('1', 'Name a colour.', 'colour'), ('2', 'Name a city.', 'city')]
    """
    if isinstance(source, Pair) or (isinstance(source, str) and not names_a_file(source, may_be_a_prompt=True)):
        source = [source]
    if isinstance(source, Iterator):
        # It may have to be read twice.
        source = list(islice(source, MAX_ROWS + 1))
    was_read = isinstance(source, Sequence) and all(isinstance(entry, Pair) for entry in source)
    rows = settled_rows(source, PAIRS if was_read else _CHATS, columns, encoding, quotes, are_chats=True)
    if not was_read and has_subjects_to_fill_in(rows):
        prompts = read_prompts(source, columns=columns, join=join, encoding=encoding, quotes=quotes)
        return chat(prompts, system, prefill, label=label)
    rows = _with_users_turns(rows, final_turn)
    for role, argument, text in (("system_message", "system", system), ("prefill", "prefill", prefill)):
        if text:
            rows = [_with_cell(row, role, argument, text) for row in rows]
    pairs = pairs_of_rows([replace(row, cells={"prefill": "", **row.cells}) for row in rows], join)
    if was_read:
        pairs = Pairs(map(_with_origin, pairs, source))
    else:
        warn_of_no_contrast(pairs)
    return pairs if label is None else Pairs(_labelled(pair, str(label)) for pair in pairs)


def _with_users_turns(rows: Sequence[Row], final_turn: FinalTurn | None) -> list[Row]:
    """Put all that the user says last in each row's `clean`, wherever the file has it."""
    if any(role in rows[0].cells for role in ("clean_ids", "corrupt_ids")):
        raise rows[0].file_error("has token ids, which are used as they are, so they cannot be put in a chat template.")
    if final_turn and "messages" not in rows[0].cells:
        warn("final_turn= does nothing here: there are no lists of messages.")
    return [_with_input(row) for row in with_messages_split(rows, final_turn)]


def _with_input(row: Row) -> Row:
    """Put a column `input`, which holds what an instruction is about, after it and a blank line."""
    if not row.label("input"):
        return row
    sides = [side for side in ("clean", "corrupt") if side in row.cells]
    texts = {side: f"{row.text(side).strip()}\n\n{row.text('input')}" for side in sides}
    return replace(row, cells={**row.cells, **texts})


def _with_cell(row: Row, role: str, argument: str, text: str) -> Row:
    """Give the row the text of an argument, unless it has another of its own."""
    if row.label(role) and row.text(role).strip() != text.strip():
        raise row.error(f'it has a "{role}" of its own, and {argument}= gives another. Leave one out.')
    return replace(row, cells={**row.cells, role: text})


def _with_origin(pair: Pair, original: Pair) -> Pair:
    """Keep what an item that was read before knows of its file."""
    kept = ("where", "numbered", "read_as", "unused", "stated", "language")
    return replace(pair, **{name: getattr(original, name) for name in kept})


def _labelled(pair: Pair, label: str) -> Pair:
    if "label" in pair.extra:
        raise InputError(f'{pair.where}: there is a column "label" already. Leave label= out, or rename the column.')
    unused = None if pair.unused is None else (*pair.unused, "label")
    return replace(pair, extra={**pair.extra, "label": label}, unused=unused)
