"""The commands that are not a probe on a file."""

from pathlib import Path
from typing import Annotated, Any

import typer

import interp
from interp.cli.inputs import READER_FLAGS, read, resolved
from interp.cli.options import FILE, MODEL, named, take, with_flags
from interp.cli.running import load, show
from interp.errors import InputError, warn


def demo(
    model: Annotated[str, typer.Option(help="A hub id or a folder.")] = "openai-community/gpt2",
    out: Annotated[Path, typer.Option(help="Where the figures and the report go.")] = Path("interp-demo"),
) -> None:
    """Score and sweep the samples that ship with interp, and say what was found."""
    from interp.cli.demo import walk_through

    for paragraph in walk_through(model, out):
        typer.echo(paragraph + "\n")


@with_flags(*MODEL[1:])
def check(
    model: Annotated[str, typer.Argument(help="A hub id or a folder.", show_default=False)], **flags: Any
) -> None:
    """Say which route a model takes and why, which sites it has, and how far each is from whole passes."""
    typer.echo(repr(interp.check(load(flags | {"model": model}))))


@with_flags("seed", "language", "encoding")
def mine(
    corpus: Annotated[
        str, typer.Argument(help="DailyDialog's format, JSON Lines with messages, or dataset:dailydialog.")
    ],
    word: Annotated[list[str], typer.Option(help="The word to delete, or to replace, as in just=only. Repeats.")],
    out: Annotated[Path, typer.Option(help="The pair file to write: .csv, .tsv, .jsonl or .xlsx.")] = Path("pairs.csv"),
    exclude: Annotated[
        list[str] | None, typer.Option(help='Leave out utterances with this, such as "even if". Repeats.')
    ] = None,
    repeated: Annotated[str, typer.Option(help="If the word repeats: skip, first or last.")] = "skip",
    context: Annotated[int, typer.Option(help="Earlier turns to keep.")] = 3,
    control: Annotated[str | None, typer.Option(help="Make controls instead: other_word or shuffle.")] = None,
    **flags: Any,
) -> None:
    """Make dialogue pairs from a corpus by deleting or replacing a word."""
    if out.exists():
        raise InputError(f"{out} is already there, perhaps pruned by hand. Choose another --out, or delete it.")
    options: dict[str, Any] = {"exclude": exclude or (), "repeated": repeated, "context": context, "control": control}
    pairs = interp.mine(resolved(corpus), word, out=out, **options, **take(flags))
    typer.echo(f"Wrote {len(pairs):,} pairs to {out}.")
    for reason, count in pairs.left_out.items():
        typer.echo(f"Left out {count:,}: {reason}")


@with_flags(*FILE, "out")
def agreement(
    ratings: Annotated[str, typer.Argument(help="A file of rater, item and value, or dataset:particle_ratings.")],
    scores: Annotated[list[str] | None, typer.Option(help="NAME=DIR, a saved result of score. Repeats.")] = None,
    by: Annotated[str | None, typer.Option(help="A column of the ratings to test by, such as word.")] = None,
    neutral: Annotated[float, typer.Option(help="The rating that prefers neither side.")] = 4,
    **flags: Any,
) -> None:
    """Set people's ratings beside models' scores."""
    models = {name: interp.open_result(folder) for name, folder in named(scores or [], "--scores NAME=DIR").items()}
    table = interp.read_ratings(resolved(ratings), **take(flags, *FILE))
    show(interp.agreement(table, models, by=by, neutral=neutral, out=flags["out"]), flags["out"])


@with_flags("basis", *READER_FLAGS["read_pairs"], *MODEL[1:])
def explore(
    source: Annotated[str | None, typer.Argument(help="A pair file, or a folder of saved results.")] = None,
    model: Annotated[str | None, typer.Option(help="A hub id or a folder. Not needed for saved results.")] = None,
    port: Annotated[int, typer.Option(help="The port on 127.0.0.1.")] = 8050,
    out: Annotated[Path, typer.Option(help="Where the page saves views.")] = Path("interp-explorer"),
    proxy: Annotated[str | None, typer.Option(help="The page's address behind a proxy.")] = None,
    **flags: Any,
) -> None:
    """Explore a model, or saved results, in the browser."""
    if source is not None and Path(source).is_dir():
        if given := take(flags | {"model": model}):
            warn(f"--{next(iter(given)).replace('_', '-')} does nothing here: saved results need no model or file.")
        interp.explore(source, port=port, proxy=proxy)
        return
    if model is None:
        raise InputError("Give --model to explore a model, or a folder of saved results to browse.")
    reading = take(flags, *READER_FLAGS["read_pairs"])
    if source is None and reading:
        raise InputError(f"{next(iter(reading))}= is for a pair file, and none is given.")
    pairs = None if source is None else read("read_pairs", source, reading)
    basis = take(flags, "basis")
    interp.explore(load(flags | {"model": model}), pairs, **basis, port=port, out=out, proxy=proxy)
