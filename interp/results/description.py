"""The sentences of `Result.describe()` that every probe shares: the model, the items and their columns."""

from collections.abc import Mapping, Sequence
from typing import Any

from interp.results.text import counted

Meta = Mapping[str, Any]
Records = Sequence[Mapping[str, Any]]
MEAN_INTERVALS = (
    "Values were averaged within each group of items and then over the groups, with 95% intervals by Student's t."
)
MASKINGS = {
    "word": "Each token of a text was scored with itself and the rest of its word masked.",
    "token": "Each token of a text was scored with only itself masked.",
}
CORRELATION_INTERVALS = "Correlations and AUCs have 95% intervals from a jackknife that leaves out one group at a time."
STANDING_EDITS = {
    "zero": "zeroed",
    "add": "given an added vector",
    "set": "set to a vector",
    "remove": "cleared of a direction",
    "function": "changed by a function",
}


def and_list(names: Sequence[object], most: int = 8) -> str:
    """Join names as a sentence would: "a, b and c", or "a, b and 5 more"."""
    words = [str(name) for name in names[:most]]
    if len(names) > most:
        words.append(f"{len(names) - most:,} more")
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def layers_in_words(layers: Sequence[int]) -> str:
    """Such as "layer 3", "layers 0 to 11" or "layers 0, 4 and 8"."""
    layers = sorted(set(layers))
    if len(layers) > 2 and layers[-1] - layers[0] == len(layers) - 1:
        return f"layers {layers[0]} to {layers[-1]}"
    return f"layer{'' if len(layers) == 1 else 's'} {and_list(layers, 12)}"


def picking_in_words(candidate: str) -> str:
    """The test of `stats/picking.py`, for a finding that picks the largest of several means."""
    return (
        f"The largest {candidate} was tested against the largest in copies of the data with no effect, made by "
        "rotating the groups' values and by flipping their signs at random."
    )


def decoding_in_words(arguments: Meta) -> str:
    """Such as "at temperature 1, with top-p 0.9 and seed 0"."""
    if not arguments["temperature"]:
        return "greedily"
    limits = [
        f"top-{name} {arguments[f'top_{name}']}" for name in "pk" if arguments.get(f"top_{name}") not in (None, 1)
    ]
    return f"at temperature {arguments['temperature']:g}, with {and_list([*limits, 'seed ' + str(arguments['seed'])])}"


def function_name(recorded: object) -> str:
    """The name of a user's function, from what meta.json holds of it."""
    return str(recorded).rpartition(":")[0].rpartition(".")[2] or str(recorded)


def model_in_words(meta: Meta, records: Records) -> str:
    """Say which model ran, how it was changed, and what was put around the texts."""
    if "dtype" not in meta:
        return ""
    revision = f" at revision {meta['revision']}" if meta.get("revision") else ""
    sentences = [f"The model was {meta['model']}{revision}, in {meta['dtype']}."]
    if edits := meta.get("edits"):
        done = [f"{edit['site']} was {STANDING_EDITS.get(edit.get('replace_with'), 'edited')}" for edit in edits]
        sentences.append(f"In every run, {and_list(done)}.")
    return " ".join([*sentences, *_framing(meta, records)])


def _framing(meta: Meta, records: Records) -> list[str]:
    if "masking" in meta:
        return [
            "It is a masked model, and read each text between its own special tokens.",
            *([MASKINGS[meta["masking"]]] if meta["probe"] in ("score", "surprisal") else []),
        ]
    sentences = []
    is_asked = meta["probe"] == "rate"
    dialogues = len(records) if is_asked else sum("context" in record for record in records)
    as_ids = sum("clean_ids" in record for record in records)
    if dialogues and meta.get("chat"):
        sentences.append(f"{'Requests' if is_asked else 'Dialogues'} were put in the model's chat template.")
    elif dialogues and not is_asked:
        sentences.append('Dialogues were written a turn to a line, as "Speaker 1: …", with no chat template.')
    if as_ids:
        sentences.append("Token ids were read as they were given.")
    if len(records) - as_ids > (dialogues if meta.get("chat") else 0):
        token = f"The token {meta['bos_token']}" if meta.get("bos_token") else "The BOS token"
        start = f"{token} was" if meta.get("bos") else "No BOS token was"
        untemplated = ", and no chat template was used" if meta.get("chat") else ""
        sentences.append(f"{start} put before each text{untemplated}.")
    return sentences


def items_in_words(records: Records) -> str:
    """Such as "The input was 8 pairs of prompts, in 4 groups of items that are not independent"."""
    kinds: dict[tuple[str, str], int] = {}
    for record in records:
        kinds[_kind(record)] = kinds.get(_kind(record), 0) + 1
    listed = and_list([counted(count, noun) + detail for (noun, detail), count in kinds.items()])
    groups = len({record.get("group", record["id"]) for record in records})
    grouped = f", in {counted(groups, 'group')}" if groups < len(records) else ""
    return f"The input was {listed}{grouped}." if records else ""


def _kind(record: Mapping[str, Any]) -> tuple[str, str]:
    """A noun for an item, and the words that follow it."""

    def has(name: str) -> bool:
        return bool(record.get(name) or record.get(f"{name}_ids"))

    if not has("clean"):
        return ("pair", " of sentences that share a word") if has("first") and has("second") else ("text", "")
    noun = "dialogue" if "context" in record else "prompt" if has("answer") else "text"
    detail = "" if noun != "prompt" else " with an answer and a foil" if has("foil") else " with an answer"
    is_pair = has("corrupt") and (record.get("corrupt") != record.get("clean") or "corrupt_ids" in record)
    return ("pair", f" of {noun}s{detail}") if is_pair else (noun, detail)


def columns_in_words(meta: Meta) -> str:
    """Say which of the input's columns were read as what, and which the model never saw."""
    if not (columns := meta.get("columns")):
        return ""
    read = [f'"{header}"' + ("" if header == role else f" (as {role})") for header, role in columns["read"].items()]
    sentences = [f"The column{' read was' if len(read) == 1 else 's read were'} {and_list(read, 20)}."] if read else []
    labels = {meta["arguments"].get("label")}
    if unused := [f'"{name}"' for name in columns["unused"] if name not in labels]:
        subject = f"The column {unused[0]} was" if len(unused) == 1 else f"The columns {and_list(unused, 20)} were"
        sentences.append(f"{subject} not used, except to label the rows of the table.")
    return " ".join(sentences)
