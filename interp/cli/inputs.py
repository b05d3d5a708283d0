"""What a command's FILE stands for: a file, a named data set, or the responses of a saved sample."""

from pathlib import Path
from typing import Annotated, Any

import typer

import interp
from interp.cli.options import FILE
from interp.errors import InputError, require_choice

OF_SAMPLES = ("top", "per_item", "sampled_from")
READER_FLAGS = {
    "read_pairs": (*FILE, "join", "where", *OF_SAMPLES),
    "read_items": (*FILE, "join", "where"),
    "read_prompts": (*FILE, "join", "where"),
    "read_word_pairs": (*FILE, "labels", "where"),
    "read_regions": (*FILE, "join", "regions", "split", "where"),
    "read_texts": FILE,
}
DATASETS = (
    "ioi",
    "dialogues",
    "facts",
    "garden_paths",
    "word_senses",
    "particles",
    "polysemy",
    "particle_ratings",
    "dailydialog",
)
_FILE = "A file, a named data set such as dataset:ioi, or for pairs a folder of sampled responses."
File = Annotated[str, typer.Argument(help=_FILE, show_default=False)]
Files = Annotated[list[str], typer.Argument(help=f"{_FILE} Several give one table.", show_default=False)]


def resolved(file: str) -> Any:
    """A data set's items, or else the file's path."""
    if not file.startswith("dataset:"):
        return Path(file)
    name, _, paradigm = file.removeprefix("dataset:").partition("/")
    if name == "generated_ioi":
        return interp.datasets.generated_ioi(split=paradigm or "train")
    if name == "blimp":
        return interp.datasets.blimp(paradigm)
    require_choice("data set", file.removeprefix("dataset:"), (*DATASETS, "generated_ioi/SPLIT", "blimp/PARADIGM"))
    return getattr(interp.datasets, name)()


def read(reader: str, file: str, options: dict[str, Any]) -> Any:
    options, source = dict(options), resolved(file)
    wanted = _wanted(options.pop("where", []))
    sampling = {name: options.pop(name) for name in OF_SAMPLES if name in options}
    if reader == "read_pairs" and isinstance(source, Path) and (source / "meta.json").is_file():
        return _responses(source, sampling, options, wanted)
    if sampling:
        raise InputError(f"{next(iter(sampling))}= chooses among sampled responses. Give a folder of `interp sample`.")
    if reader == "read_items" and file.lower().endswith(".txt") and "join" not in options:
        reader = "read_texts"
    if reader == "read_texts" and (idle := [*["where"] * bool(wanted), *(set(options) - set(FILE))]):
        raise InputError(f"{idle[0]}= is for tables, and {file} has a text on each line.")
    items = getattr(interp, "read_pairs" if reader == "read_items" else reader)(source, **options)
    return items.filter(None, **wanted) if wanted else items


def _wanted(entries: list[str]) -> dict[str, list[str]]:
    """A column that is named again may have any of its values."""
    wanted: dict[str, list[str]] = {}
    for entry in entries:
        column, equals, value = entry.partition("=")
        if not equals or column in ("", "predicate", "side", "top", "per_item"):
            raise InputError(f'"{entry}" does not name a column and a value. Write --where COLUMN=VALUE.')
        wanted.setdefault(column, []).append(value)
    return wanted


def _responses(folder: Path, sampling: dict[str, Any], options: dict[str, Any], wanted: dict[str, list[str]]) -> Any:
    result: Any = interp.open_result(folder)
    if result.provenance.probe != "sample" or result.partial:
        state = "an unfinished result" if result.partial else "a result"
        raise InputError(f"{folder} holds {state} of {result.provenance.probe}. Only a finished sample gives pairs.")
    if options:
        raise InputError(f"{next(iter(options))}= is for files, and {folder} holds sampled responses.")
    return result.to_pairs(sampling.pop("sampled_from", "clean"), **sampling, **wanted)
