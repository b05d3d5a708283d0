"""A command for each probe that reads a file and runs a model."""

import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

import interp
from interp.cli.edits import FROM_FILES, with_edit
from interp.cli.inputs import READER_FLAGS, File, Files, read
from interp.cli.options import JOB, MODEL, named, take, with_flags
from interp.cli.running import load, run, run_each, short_names, show
from interp.errors import InputError
from interp.stimuli.formats import existing_file, has_table_ending

EDIT = "replace_with add remove set scale source_model source_layer source_at"
PATCHING = f"at direction {EDIT} metric seed"
STEERING = f"sites at direction {EDIT} every_step seed basis"
# name: (its reader, its help, its own flags). Importing the probes for their signatures would load torch for `--help`,
# so a test holds these lists to them.
PROBES = {
    "score": ("read_pairs", "Does the model notice the difference?", "surprisal"),
    "surprisal": ("read_regions", "How unexpected is each region or word?", "window stride space_correction"),
    "sweep": (
        "read_pairs",
        "Patch one cell at a time.",
        f"sites layers {PATCHING} method steps verify window keys basis",
    ),
    "patch": ("read_pairs", "Patch several sites together.", f"sites {PATCHING} next_tokens basis"),
    "sample": (
        "read_pairs",
        "Draw next turns from both sides, and score them.",
        "n temperature top_p top_k max_tokens max_draws seed",
    ),
    "localize": (
        "read_pairs",
        "Choose sites on some pairs, and test them on the others.",
        f"sites layers {PATCHING} k controls folds rank_by rank_on method interval keys basis",
    ),
    "path_patch": ("read_pairs", "Patch the direct paths into some receivers.", f"receivers senders {PATCHING}"),
    "circuit": (
        "read_pairs",
        "Find the edges that the task needs.",
        "edges steps controls metric seed method level places nodes updates held_out",
    ),
    "check_circuit": (
        "read_pairs",
        "Is a given circuit faithful, complete and minimal?",
        "circuit size places subsets controls metric seed",
    ),
    "logit_attribution": ("read_pairs", "What each head and MLP adds to the answer's logit.", ""),
    "trace": (
        "read_prompts",
        "Causal tracing, with noise on a span.",
        "sites layers span noise draws window only_correct metric seed",
    ),
    "steer": ("read_pairs", "Score with sites shifted, patched or ablated.", f"{STEERING} metric"),
    "generate": (
        "read_pairs",
        "Write, with any sites shifted, patched or ablated.",
        f"{STEERING} max_tokens temperature top_p",
    ),
    "collect": ("read_items", "Save activations.", "sites layers at pool side basis"),
    "subspace": (
        "read_pairs",
        "Fit a few directions of a site, and test them on held-out pairs.",
        "sites layers places method rank label folds epochs batch_size learning_rate seed",
    ),
    "linear_probe": ("read_items", "Read a label off the activations.", "sites layers at label folds seed"),
    "similarity": (
        "read_word_pairs",
        "Cosines between a word's vectors in two sentences.",
        "reading correction multi_token seed basis layers",
    ),
    "rate": ("read_word_pairs", "Ask the model how alike two senses are.", "method prompt max_tokens seed"),
    "anisotropy": ("read_texts", "The mean cosine of random tokens, by layer.", "pairs correction generate seed"),
}


def command(name: str) -> Callable[..., None]:
    reader, text, own = PROBES[name]

    @with_flags(*own.split(), "by", *READER_FLAGS[reader], "models", *MODEL[1:], *JOB)
    def probe(files: Files, **flags: Any) -> None:
        only_texts = name == "generate" and (not flags["sites"] or any(flags[own] for own in FROM_FILES))
        reading, kind = take(flags, *READER_FLAGS[reader]), "read_items" if only_texts else reader
        items = {short: read(kind, file, reading) for short, file in short_names(files).items()}
        if name in ("patch", "steer") and not flags["sites"]:
            raise InputError("Name at least one site, as in --site head.9.9.")
        models, by, loading = flags.pop("models"), flags.pop("by"), {name: flags.pop(name) for name in MODEL[1:]}
        given = with_edit(take(flags), take(dict(loading)))
        if "held_out" in given:
            given["held_out"] = read(
                reader, given["held_out"], {key: own for key, own in reading.items() if key != "where"}
            )
        if "circuit" in given:
            first, *more = given["circuit"]
            given["circuit"] = (
                given["circuit"] if more else interp.open_result(first) if Path(first).is_dir() else first
            )
        if "scale" in given and name not in ("steer", "generate"):
            raise InputError("--scale multiplies the vector of --add. Give that too, or leave it out.")
        show(run_each(getattr(interp, name), models, loading, items, **given), given.get("out"), by)

    probe.__name__, probe.__doc__ = name, text
    return probe


@with_flags("values", "by", "chunk_size", *READER_FLAGS["read_items"], *MODEL, *JOB)
def run_probe(
    function: Annotated[str, typer.Argument(help="FILE.py:NAME, a function of yours. The file is run.")],
    file: File,
    **flags: Any,
) -> None:
    """Run a probe of your own."""
    path, _, name = function.rpartition(":")
    if not path or not flags["values"]:
        raise InputError("Name the function as FILE.py:NAME, and a column of its rows with --value.")
    items = read("read_items", file, take(flags, *READER_FLAGS["read_items"]))
    if not callable(own := runpy.run_path(str(existing_file(path))).get(name)):
        raise InputError(f'{path} has no function "{name}".')
    out = flags["out"]
    show(run(interp.run_probe, own, load(flags), items, **take(flags)), out)


@with_flags("controls", "basis", "by", *EDIT.split(), *READER_FLAGS["read_pairs"], *MODEL, *JOB)
def transfer(
    found: Annotated[list[str], typer.Option(help="NAME=DIR, a saved result of localize or subspace. Repeats.")],
    on: Annotated[list[str], typer.Option(help="NAME=FILE, pairs to try the sites on. Repeats.")],
    **flags: Any,
) -> None:
    """Try the sites found on one set of pairs on others. --where NAME:COLUMN=VALUE narrows only that one of --on."""
    by, where = flags.pop("by"), flags.pop("where") or []
    reading = take(flags, *READER_FLAGS["read_pairs"])
    sources = {name: interp.open_result(folder) for name, folder in named(found, "--found NAME=DIR").items()}
    files, targets = named(on, "--on NAME=FILE"), {}
    for name, file in files.items():
        own = [entry.removeprefix(f"{name}:") for entry in where if entry.partition(":")[0] not in set(files) - {name}]
        targets[name] = read("read_pairs", file, reading | {"where": own})
    loading = {name: flags.pop(name) for name in MODEL}
    given = with_edit(take(flags), take(dict(loading)))
    show(run(interp.transfer, load(loading), sources, targets, **given), given.get("out"), by)


@with_flags(*READER_FLAGS["read_pairs"], *MODEL)
def tokens(file: File, **flags: Any) -> None:
    """Show the pairs' tokens, spans and alignment."""
    pairs = read("read_pairs", file, take(flags, *READER_FLAGS["read_pairs"]))
    typer.echo(repr(interp.tokens(load(flags), pairs)))


Text = Annotated[str, typer.Argument(help="A text; or a pair file, of which --where chooses one.", show_default=False)]


def _of_one_text(probe: Callable[..., Any], text: str, flags: dict[str, Any]) -> None:
    reading, item = take(flags, *READER_FLAGS["read_items"]), text
    if text.startswith("dataset:") or has_table_ending(text):
        item, *others = read("read_items", text, reading)
        if others:
            raise InputError(
                f"{text} has {len(others) + 1} items. Choose one, as in --where id={getattr(item, 'id', 1)}."
            )
    elif reading:
        raise InputError(f"{next(iter(reading))}= is for a file, and this is a text.")
    out = flags["out"]
    show(run(probe, load(flags), item, **take(flags)), out)


@with_flags("answer", "side", "at", *READER_FLAGS["read_items"], *MODEL, *JOB)
def logit_lens(text: Text, **flags: Any) -> None:
    """What would each layer predict?"""
    _of_one_text(interp.logit_lens, text, flags)


@with_flags("layer", "heads", "side", "at", *READER_FLAGS["read_items"], *MODEL, *JOB)
def attention(text: Text, **flags: Any) -> None:
    """Where do a layer's heads look?"""
    _of_one_text(interp.attention, text, flags)
