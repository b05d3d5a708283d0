"""A command for each probe that reads a file and runs a model."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

import interp
from interp.cli.options import FILE, JOB, MODEL, named, take, with_flags
from interp.errors import InputError, require_choice

PATCHING = "at direction replace_with metric seed"
STEERING = "sites at direction replace_with scale every_step seed"
# name: (its reader, its help, its own flags)
PROBES = {
    "score": ("read_pairs", "Does the model notice the difference?", "surprisal"),
    "sweep": ("read_pairs", "Patch one cell at a time.", f"sites layers {PATCHING} method steps verify window"),
    "patch": ("read_pairs", "Patch several sites together.", f"sites {PATCHING} next_tokens"),
    "sample": (
        "read_pairs",
        "Draw next turns from both sides, and score them.",
        "n temperature top_p top_k max_tokens max_draws seed",
    ),
    "localize": (
        "read_pairs",
        "Choose sites on some pairs, and test them on the others.",
        f"sites layers {PATCHING} k controls folds rank_by rank_on method interval",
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
        "Write with sites shifted, patched or ablated.",
        f"{STEERING} max_tokens temperature top_p",
    ),
    "similarity": (
        "read_word_pairs",
        "Cosines between a word's vectors in two sentences.",
        "reading correction multi_token seed",
    ),
    "rate": ("read_word_pairs", "Ask the model how alike two senses are.", "method prompt max_tokens seed"),
    "anisotropy": ("read_texts", "The mean cosine of random tokens, by layer.", "pairs correction generate seed"),
}
READER_FLAGS = {
    "read_pairs": (*FILE, "join"),
    "read_prompts": (*FILE, "join"),
    "read_word_pairs": (*FILE, "labels"),
    "read_texts": FILE,
}
DATASETS = ("ioi", "dialogues", "facts", "word_senses", "particles", "polysemy")
File = Annotated[str, typer.Argument(help="A file, or a named data set such as dataset:ioi.", show_default=False)]


def read(reader: str, file: str, options: dict[str, Any]) -> Any:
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
        items = read(reader, file, take(flags, *READER_FLAGS[reader]))
        if name in ("patch", "steer", "generate") and not flags["sites"]:
            raise InputError("Name at least one site, as in --site head.9.9.")
        run(getattr(interp, name), load(flags), items, **take(flags))

    probe.__doc__ = text
    return probe


@with_flags("controls", *READER_FLAGS["read_pairs"], *MODEL, *JOB)
def transfer(
    found: Annotated[list[str], typer.Option(help="NAME=DIR, a saved result of localize. Repeats.")],
    on: Annotated[list[str], typer.Option("--on", "--pairs", help="NAME=FILE, pairs to try the sites on. Repeats.")],
    **flags: Any,
) -> None:
    """Try the sites found on one set of pairs on others."""
    reading = take(flags, *READER_FLAGS["read_pairs"])
    sources = {name: interp.open_result(folder) for name, folder in named(found, "--found NAME=DIR").items()}
    targets = {name: read("read_pairs", file, reading) for name, file in named(on, "--on NAME=FILE").items()}
    run(interp.transfer, load(flags), sources, targets, **take(flags))


@with_flags(*READER_FLAGS["read_pairs"], *MODEL)
def tokens(file: File, **flags: Any) -> None:
    """Show the pairs' tokens, spans and alignment."""
    pairs = read("read_pairs", file, take(flags, *READER_FLAGS["read_pairs"]))
    typer.echo(repr(interp.tokens(load(flags), pairs)))
