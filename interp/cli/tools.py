"""The commands that need a model or a corpus, but do not run a method."""

from pathlib import Path
from typing import Annotated, Any

import typer

import interp
from interp.cli.demo import walk_through
from interp.cli.flags import BASIS, LOADING, MODEL, OUT, SEED, flag, named, take, with_flags
from interp.cli.inputs import ENCODING, READER_FLAGS, TABLE, File, path_or_dataset, read
from interp.cli.running import show
from interp.errors import InputError, warn


def demo(
    model: Annotated[str, typer.Option(help="A hub id or a folder.")] = "openai-community/gpt2",
    out: Annotated[Path, typer.Option(help="Where the figures and the report go.")] = Path("interp-demo"),
) -> None:
    """Score and sweep the samples that ship with interp, and say what was found."""
    for paragraph in walk_through(model, out):
        typer.echo(paragraph + "\n")


@with_flags(*LOADING)
def check(
    model: Annotated[str, typer.Argument(help="A hub id or a folder.", show_default=False)], **flags: Any
) -> None:
    """Say which route a model takes and why, which sites it has, and how far each is from whole passes."""
    typer.echo(repr(interp.check(interp.load(model, **take(flags)))))


@with_flags(*READER_FLAGS["read_pairs"], MODEL, *LOADING)
def tokens(file: File, **flags: Any) -> None:
    """Show the pairs' tokens, spans and alignment."""
    pairs = read("read_pairs", file, take(flags, *READER_FLAGS["read_pairs"]))
    typer.echo(repr(interp.tokens(interp.load(flags.pop("model"), **take(flags)), pairs)))


@with_flags(
    SEED, flag("language", str, "The corpus's language, such as en or de. Chinese needs zh, and Japanese ja."), ENCODING
)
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
    place: Annotated[
        list[str] | None,
        typer.Option(help="Keep only this place of the word in its sentence: first, middle, last or alone. Repeats."),
    ] = None,
    context: Annotated[int, typer.Option(help="Earlier turns to keep.")] = 3,
    control: Annotated[str | None, typer.Option(help="Make controls instead: other_word or shuffle.")] = None,
    **flags: Any,
) -> None:
    """Make dialogue pairs from a corpus by deleting or replacing a word."""
    if out.exists():
        raise InputError(f"{out} is already there, perhaps pruned by hand. Choose another --out, or delete it.")
    options: dict[str, Any] = {"exclude": exclude or (), "repeated": repeated, "context": context, "control": control}
    options["place"] = place or None
    pairs = interp.mine(path_or_dataset(corpus), word, out=out, **options, **take(flags))
    typer.echo(f"Wrote {len(pairs):,} pairs to {out}.")
    for reason, count in pairs.left_out.items():
        typer.echo(f"Left out {count:,}: {reason}")


RATINGS = (
    *TABLE,
    flag("wide", list[str], "In a wide table, a column that holds ratings. It repeats."),
    flag("lists", Path, "The file of `interp lists`, which gives each rating the condition that its list had."),
)


@with_flags(*RATINGS, OUT)
def agreement(
    ratings: Annotated[str, typer.Argument(help="A file of rater, item and value, or dataset:particle_ratings.")],
    scores: Annotated[
        list[str] | None, typer.Option(help="NAME=DIR, a saved result of score or of surprisal. Repeats.")
    ] = None,
    by: Annotated[str | None, typer.Option(help="A column of the ratings to test by, such as word.")] = None,
    neutral: Annotated[float, typer.Option(help="The rating that prefers neither side.")] = 4,
    region: Annotated[str | None, typer.Option(help="For results of surprisal, the region to compare.")] = None,
    **flags: Any,
) -> None:
    """Set people's ratings beside models' scores."""
    models = {name: interp.open_result(folder) for name, folder in named(scores or [], "--scores NAME=DIR").items()}
    table = interp.read_ratings(path_or_dataset(ratings), **take(flags, *RATINGS))
    show(interp.agreement(table, models, by=by, neutral=neutral, region=region, out=flags["out"]), flags["out"])


@with_flags(BASIS, *READER_FLAGS["read_pairs"], *LOADING)
def explore(
    source: Annotated[str | None, typer.Argument(help="A pair file, or a folder of saved results.")] = None,
    model: Annotated[str | None, typer.Option(help="A hub id or a folder. Not needed for saved results.")] = None,
    port: Annotated[int, typer.Option(help="The port on 127.0.0.1.")] = 8050,
    out: Annotated[Path, typer.Option(help="Where the page saves views.")] = Path("interp-explorer"),
    proxy: Annotated[str | None, typer.Option(help="The page's address behind a proxy.")] = None,
    texts: Annotated[
        Path | None,
        typer.Option(help="A file of texts, in which a clicked neuron's or feature's top examples are sought."),
    ] = None,
    **flags: Any,
) -> None:
    """Explore a model, or saved results, in the browser."""
    if source is not None and Path(source).is_dir():
        if needless := take(flags | {"model": model, "texts": texts}):
            warn(f"--{next(iter(needless)).replace('_', '-')} does nothing here: saved results need no model or file.")
        interp.explore(source, port=port, proxy=proxy)
        return
    if model is None:
        raise InputError("Give --model to explore a model, or a folder of saved results to browse.")
    reading = take(flags, *READER_FLAGS["read_pairs"])
    if source is None and reading:
        raise InputError(f"{next(iter(reading))}= is for a pair file, and none is given.")
    pairs = None if source is None else read("read_pairs", source, reading)
    basis = take(flags, BASIS)
    interp.explore(interp.load(model, **take(flags)), pairs, **basis, texts=texts, port=port, out=out, proxy=proxy)
