"""What all probes do with their arguments and their items' columns."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd

from interp.arguments import Idle, listed, only_with
from interp.backend.sites import as_at
from interp.edits.alignment import Aligned, naming, tokenise
from interp.edits.options import At, ablates
from interp.edits.read_items import tokenise_to_read
from interp.engine.runner import Runner
from interp.errors import InputError, require_choice
from interp.methods.options import PairSource
from interp.model import Model, runner_of
from interp.results.columns import input_column_name
from interp.stimuli.items import column_value
from interp.stimuli.joins import doubtful_space
from interp.stimuli.pair_files import read_pairs
from interp.stimuli.pairs import SIDES, Pair, Pairs, trimmed
from interp.stimuli.regions import Regions, as_single_texts
from interp.stimuli.tables import TableLike
from interp.stimuli.texts import read_texts
from interp.stimuli.words import WordPair, WordPairs, read_word_pairs

# Of the probes that patch. An ablation is always of the clean run, and only resampling draws anything.
PATCHING_IDLE = {
    "direction": Idle(lambda call: ablates(call["replace_with"]), "an ablation is of the clean run", "necessity"),
    "seed": only_with("replace_with", "resample"),
}
GREEDY = Idle(lambda call: call["temperature"] == 0, "at temperature=0 nothing is drawn")
AT_IDLE = Idle(
    lambda call: all("@" in str(site) for site in listed("sites", call["sites"])),
    "every site has positions of its own",
)


def as_pairs(source: PairSource) -> Pairs:
    """Each text or list of token ids in a list is a single item, with nothing to be read after it."""
    if isinstance(source, Pair):
        return Pairs([source])
    if isinstance(source, Regions):
        raise InputError("This needs pairs. Make them of two conditions, with to_pairs(clean=, corrupt=, measure=).")
    if not isinstance(source, str | PathLike | pd.DataFrame | Pairs | Mapping):
        source = list(source.tolist() if hasattr(source, "tolist") else source)
        if source and all(isinstance(entry, list | tuple) or hasattr(entry, "tolist") for entry in source):
            return _singles_of_ids(source)
    if isinstance(source, Pairs | list | tuple) and all(isinstance(pair, Pair) for pair in source):
        if not source:
            raise InputError("There are no pairs.")
        return Pairs(source)
    return read_pairs(source)


def _singles_of_ids(entries: Sequence[Any]) -> Pairs:
    # With its number beside it, an empty entry is refused, where an empty row would be passed over.
    pairs = read_pairs([{"id": number, "clean_ids": entry} for number, entry in enumerate(entries, 1)])
    return Pairs(replace(pair, numbered=True, read_as={}) for pair in pairs)


def as_items(source: PairSource) -> Pairs:
    """As `as_pairs`, but that a .txt file has a text on each line, and that regions are texts with spans."""
    if isinstance(source, Regions):
        return as_pairs(as_single_texts(source))
    is_lines = isinstance(source, str | PathLike) and str(source).lower().endswith(".txt")
    return as_pairs(read_texts(source) if is_lines else source)


def prepare(model: Model, source: PairSource, masked: bool = False) -> tuple[Runner, list[Aligned]]:
    runner = runner_of(model, masked)
    return runner, tokenise(runner, as_pairs(source))


def text_as_pair(text: str, id: str, where: str) -> Pair:
    return Pair(id, text, text, id, "sentence", where=where, numbered=True)


def one_text(runner: Runner, text: str | Pair, side: str, answer: str | None = None) -> Aligned:
    """Tokenise the one text or pair that a probe reads."""
    require_choice("side", side, SIDES)
    if isinstance(text, str) and text.strip():
        text = text_as_pair(text, "1", "The text")
    if not isinstance(text, Pair):
        raise InputError("Give a text that is not empty, or one pair, such as pairs[0].")
    if answer is not None:
        if not answer:
            raise InputError("The answer is empty. Give a text, or leave it out.")
        if text.kind == "dialogue":
            raise InputError("A dialogue has a follow-up, and takes no answer.")
        if "join" not in text.record() and doubtful_space([getattr(text, side)], [answer]):
            raise InputError(
                f'The answer "{answer}" could follow the text with a space or without one. For a space, write '
                f'answer=" {answer}". For none, give a pair that was read with join="".'
            )
        text = replace(text, kind="prompt", answers=(trimmed(answer) if text.join == " " else answer,))
    return tokenise_to_read(runner, [text], with_lone_space=True)[0]


def one_position(item: Aligned, at: At | None, side: str) -> int | None:
    """The token that a finding about one text describes."""
    with naming(item.where):
        if at is not None and len(positions := item.positions(as_at(at), side)) != 1:
            raise InputError(f'at="{at}" is {len(positions)} tokens. Name one, as "last" or "SPAN:last" does.')
    return None if at is None else positions[0]


def column_of(pairs: Sequence[Pair], name: str) -> list[str]:
    """Each item's value, which must not be empty."""
    values = [str(column_value(pair, name)) for pair in pairs]
    if "" in values:
        raise InputError(f'{pairs[values.index("")].where}: "{name}" is empty. Fill it in or remove the row.')
    return values


def pairs_of(items: Iterable[Aligned]) -> list[Pair]:
    return [item.pair for item in items]


def records(items: Iterable[Aligned]) -> list[dict[str, Any]]:
    return [item.pair.record() for item in items]


def with_columns(table: pd.DataFrame, pairs: Sequence[Pair] | Sequence[WordPair], extra: bool = True) -> pd.DataFrame:
    """Replace the column `index`, a place in `pairs`, by the pair's id, group and extra columns.

    An extra column that is named like one of the table's own is prefixed with `input_`.
    """
    rows = np.asarray(table.pop("index"), dtype=int)

    def column(values: list[str]) -> Any:
        return pd.array(values, dtype="str").take(rows)

    table.insert(0, "id", column([pair.id for pair in pairs]))
    table["group"] = column([pair.group for pair in pairs])
    for name in dict.fromkeys(name for pair in pairs for name in pair.extra) if extra else ():
        table[input_column_name(name, table.columns)] = column([pair.extra.get(name, "") for pair in pairs])
    return table


def as_word_pairs(source: TableLike) -> WordPairs:
    if not (pairs := read_word_pairs(source)):
        raise InputError("There are no word pairs.")
    return pairs


def with_word_columns(table: pd.DataFrame, pairs: Sequence[WordPair]) -> pd.DataFrame:
    """As `with_columns`, and with the word and people's judgements: `same` is 1, 0 or null."""
    for place, (name, kind) in enumerate((("word", "str"), ("human", float), ("same", float))):
        table.insert(
            place, name, pd.Series([getattr(pair, name) for pair in pairs], dtype=kind).array.take(table["index"])
        )
    return with_columns(table, pairs)
