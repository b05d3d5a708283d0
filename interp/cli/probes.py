"""A command for each probe that reads a file and runs a model."""

import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

import interp
from interp.cli.edits import FROM_FILES, with_edit
from interp.cli.options import FILE, JOB, MODEL, named, take, with_flags
from interp.errors import InputError, require_choice
from interp.stimuli.formats import existing_file

EDIT = "replace_with add remove set scale source_model source_layer source_at"
PATCHING = f"at direction {EDIT} metric seed"
STEERING = f"sites at direction {EDIT} every_step seed basis"
# name: (its reader, its help, its own flags)
PROBES = {
    "score": ("read_pairs", "Does the model notice the difference?", "surprisal"),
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
    "circuit": ("read_pairs", "Find the edges that the task needs.", "edges steps controls metric seed"),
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
READER_FLAGS = {
    "read_pairs": (*FILE, "join"),
    "read_items": (*FILE, "join"),
    "read_prompts": (*FILE, "join"),
    "read_word_pairs": (*FILE, "labels"),
    "read_texts": FILE,
}
DATASETS = ("ioi", "dialogues", "facts", "word_senses", "particles", "polysemy")
File = Annotated[str, typer.Argument(help="A file, or a named data set such as dataset:ioi.", show_default=False)]


def read(reader: str, file: str, options: dict[str, Any]) -> Any:
    if reader == "read_items":
        reader = "read_texts" if file.lower().endswith(".txt") else "read_pairs"
    if not file.startswith("dataset:"):
        return getattr(interp, reader)(file, **options)
    require_choice("data set", name := file.removeprefix("dataset:"), DATASETS)
    return getattr(interp, reader)(getattr(interp.datasets, name)(), **options)


def load(flags: dict[str, Any]) -> Any:
    options = take(flags, *MODEL)
    return interp.load(options.pop("model"), **options)


def run(probe: Callable[..., Any], *inputs: Any, **flags: Any) -> None:
    if flags.pop("dry_run", False):
        typer.echo(interp.estimate(probe, *inputs, **flags))
        return
    try:
        show(probe(*inputs, **flags), flags.get("out"))
    except KeyboardInterrupt as stop:
        typer.echo(
            getattr(stop, "__notes__", ["Stopped. With --out, finished work would have been kept."])[0], err=True
        )
        raise


def show(result: object, out: Path | None) -> None:
    typer.echo(repr(result) + ("" if out is None else f"\n\nSaved in {out}."))


def command(name: str) -> Callable[..., None]:
    reader, text, own = PROBES[name]

    @with_flags(*own.split(), *READER_FLAGS[reader], *MODEL, *JOB)
    def probe(file: File, **flags: Any) -> None:
        only_texts = name == "generate" and (not flags["sites"] or any(flags[own] for own in FROM_FILES))
        items = read("read_items" if only_texts else reader, file, take(flags, *READER_FLAGS[reader]))
        if name in ("patch", "steer") and not flags["sites"]:
            raise InputError("Name at least one site, as in --site head.9.9.")
        loading = {name: flags.pop(name) for name in MODEL}
        given = with_edit(take(flags), take(dict(loading)))
        if "scale" in given and name not in ("steer", "generate"):
            raise InputError("--scale multiplies the vector of --add. Give that too, or leave it out.")
        run(getattr(interp, name), load(loading), items, **given)

    probe.__doc__ = text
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
    run(interp.run_probe, own, load(flags), items, **take(flags))


@with_flags("controls", "basis", *EDIT.split(), *READER_FLAGS["read_pairs"], *MODEL, *JOB)
def transfer(
    found: Annotated[list[str], typer.Option(help="NAME=DIR, a saved result of localize or subspace. Repeats.")],
    on: Annotated[list[str], typer.Option("--on", "--pairs", help="NAME=FILE, pairs to try the sites on. Repeats.")],
    **flags: Any,
) -> None:
    """Try the sites found on one set of pairs on others."""
    reading = take(flags, *READER_FLAGS["read_pairs"])
    sources = {name: interp.open_result(folder) for name, folder in named(found, "--found NAME=DIR").items()}
    targets = {name: read("read_pairs", file, reading) for name, file in named(on, "--on NAME=FILE").items()}
    loading = {name: flags.pop(name) for name in MODEL}
    given = with_edit(take(flags), take(dict(loading)))
    run(interp.transfer, load(loading), sources, targets, **given)


@with_flags(*READER_FLAGS["read_pairs"], *MODEL)
def tokens(file: File, **flags: Any) -> None:
    """Show the pairs' tokens, spans and alignment."""
    pairs = read("read_pairs", file, take(flags, *READER_FLAGS["read_pairs"]))
    typer.echo(repr(interp.tokens(load(flags), pairs)))
