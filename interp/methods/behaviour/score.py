"""Does the model notice the difference?"""

import math
import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, groupby, pairwise
from typing import Unpack

import pandas as pd
from scipy.special import logsumexp

from interp.arguments import checked
from interp.backend.rendering import Text
from interp.backend.tokenizer import Encoded
from interp.edits.alignment import Aligned, naming
from interp.edits.metrics import tree_and_chains
from interp.engine.cells import Scored
from interp.engine.runner import Runner
from interp.errors import InputError
from interp.jobs.chunks import chunked
from interp.jobs.old import JobOptions, run_job
from interp.methods.behaviour.score_result import ScoreResult
from interp.methods.inputs import PairSource, pairs_of, prepare, with_columns
from interp.methods.marking import mark_score
from interp.model import Model
from interp.results.files import Tables
from interp.stimuli.pairs import SIDES
from interp.stimuli.tables import FILE_PREFIX

# A text's log-probabilities, NaN for the first token, and then those of each answer and each foil.
Logprobs = list[list[float]]
# No-break spaces join. Spaces that end a text have no word to count for, and stand for themselves.
WORD = re.compile(r"\S(?:\S|[\u00a0\u2007\u202f]+(?=\S))*|\s+\Z")


@checked()
def score(model: Model, pairs: PairSource, *, surprisal: bool = False, **job: Unpack[JobOptions]) -> ScoreResult:
    """The log-probability of every span on both sides. `surprisal` adds the tables `tokens` and `words`.

    On a masked model, the answer and the foil fill the text's blank, `[MASK]` or `___`, if it has one.
    """
    runner, items = prepare(model, pairs, masked=True)
    for item in items:
        with naming(item.where):
            _require_scorable(item)
    keep = runner.route.name == "replay" and runner.could_cache(sum(item.size for item in items))
    # In this order, pairs that start alike meet in a batch and share their first tokens.
    ordered = sorted(items, key=lambda item: item.texts["clean"].ids)
    chunks = chunked(ordered, (lambda item: item.size, 4096))
    task = partial(_score, keep=keep, surprisal=surprisal)
    shown = mark_score(runner, items[0])
    return run_job(
        ScoreResult,
        "score",
        runner,
        pairs_of(items),
        {"surprisal": surprisal},
        len(items),
        lambda job: job.map("table", task, chunks),
        job,
        shown=shown,
        tables=("tokens", "words") if surprisal else (),
        kinds=sorted({item.pair.kind for item in items}),
    )


def _require_scorable(item: Aligned) -> None:
    blanked = [side for side, text in item.texts.items() if text.has_blank]
    if blanked and not item.pair.answers:
        raise InputError('the text has a blank, but nothing to fill it with. Add a column "answer", and maybe "foil".')
    if len(blanked) == 1:
        raise InputError(f"only the {blanked[0]} text has a blank. Give both texts one, or neither.")
    unread = [column for column in item.pair.extra if not column.startswith(FILE_PREFIX)]
    # Whoever has left out the corrupt text or the answer means each text to be scored alone.
    if item.is_bare and unread and not item.pair.stated & {"corrupt", "answer"}:
        raise InputError(
            f'there is no corrupt text and no answer, and the column "{unread[0]}" was not read. If a column holds '
            'one of them, map it with columns=. To score each text alone, read them with columns={"corrupt": None}.'
        )


def _score(runner: Runner, items: Sequence[Aligned], keep: bool, surprisal: bool) -> Tables:
    found = iter((_cached if keep else _uncached)(runner, items))
    rows, tokens, words = [], [], []
    for index, item in enumerate(items):
        logprobs = {side: next(found) for side in SIDES}
        if runner.network.is_causal:
            # The shared start is one computation, whichever batches the two sides were in.
            logprobs["corrupt"][0][: item.prefix] = logprobs["clean"][0][: item.prefix]
        clean, corrupt = (_span_totals(item, side, logprobs[side]) for side in SIDES)
        if item.pair.single:
            corrupt = dict.fromkeys(clean, (math.nan, 0))
        rows += [(index, name, *clean[name], *corrupt[name]) for name in clean if _is_there(item, name)]
        for side in SIDES[: 1 if item.pair.single else 2] if surprisal else ():
            text = item.texts[side]
            whole = text.continued.get("answer", text.encoded)
            labels = runner.tokenizer.labels(whole)
            values = [value for part in logprobs[side][: 1 + bool(text.answers)] for value in part]
            tokens += [(index, side, *entry) for entry in zip(range(len(labels)), labels, values, strict=True)]
            words += [(index, side, *entry) for entry in _words(whole, values)]
    table = pd.DataFrame(rows, columns=["index", "span", "logp_clean", "n_clean", "logp_corrupt", "n_corrupt"])
    per_token = [table[f"logp_{side}"] / table[f"n_{side}"].where(table[f"n_{side}"] > 0) for side in SIDES]
    tables = {
        "table": table.assign(delta=per_token[0] - per_token[1], delta_sum=table["logp_clean"] - table["logp_corrupt"])
    }
    if surprisal:
        for name, unit, entries in (("tokens", "token", tokens), ("words", "word", words)):
            frame = pd.DataFrame(entries, columns=["index", "side", "position", unit, "logp"])
            tables[name] = frame.assign(surprisal=-frame["logp"] / math.log(2))
    return {name: with_columns(frame, [item.pair for item in items]) for name, frame in tables.items()}


def _is_there(item: Aligned, name: str) -> bool:
    """Whether a span holds any text on either side. The BOS alone is no text."""
    if (item.pair.single and name == "prefix") or (name == "blank" and item.texts["clean"].has_blank):
        return False
    return name in ("full", "answer", "foil") or any(
        item.texts[side].encoded.offsets[position] != (0, 0) for side in SIDES for position in item.spans[side][name]
    )


def _uncached(runner: Runner, items: Sequence[Aligned]) -> Iterator[Logprobs]:
    texts = [item.texts[side] for item in items for side in SIDES]
    wanted = []
    for text in texts:
        following = () if text.has_blank else text.answers + text.foils
        wanted.append([(text.ids, 1), *((text.ids + tokens, len(text.ids)) for tokens in following)])
    entries = [(ids, start, text.words[ids]) for text, parts in zip(texts, wanted, strict=True) for ids, start in parts]
    found, filled = iter(runner.logprobs(*zip(*entries, strict=True))), _in_blanks(runner, texts)
    for text, parts in zip(texts, wanted, strict=True):
        tokens, answers = [math.nan, *next(found)], [next(found) for _ in parts[1:]]
        if text.has_blank:
            tokens = [math.nan if at in text.spans["blank"] else value for at, value in enumerate(tokens)]
            answers = [[next(filled) for _ in option] for option in text.answers + text.foils]
        yield [tokens, *answers]


def _in_blanks(runner: Runner, texts: Sequence[Text]) -> Iterator[float]:
    """The log-probability of each token of each answer and foil that fills a blank, from left to right."""
    fillings = [text.fillings[option] for text in texts if text.has_blank for option in text.answers + text.foils]
    # Each token is given as a word by itself, since the masks after it are in place already.
    steps = [Scored(ids, at, at + 1, range(len(ids))) for filling in fillings for ids, at in filling.steps()]
    return iter([float(values[0, 0]) for values in runner.predictions(steps, ())] if steps else [])


def _cached(runner: Runner, items: Sequence[Aligned]) -> Iterator[Logprobs]:
    trees, chains = [], []
    for item in items:
        for side in SIDES:
            tree, continuations = tree_and_chains(item, side)
            trees.append(tree)
            chains.append([list(enumerate(item.texts[side].ids[1:])), *continuations])
    passes = runner.passes(trees, runner.usual_sites())
    found = runner.cached_logprobs(passes, [[pick for chain in own for pick in chain] for own in chains])
    for own, values in zip(chains, found, strict=True):
        text, *answers = (values[start:end] for start, end in pairwise(accumulate(map(len, own), initial=0)))
        yield [[math.nan, *text], *answers]


def _span_totals(item: Aligned, side: str, logprobs: Logprobs) -> dict[str, tuple[float, int]]:
    text, (tokens, *continuations) = item.texts[side], logprobs
    totals, blank = {}, text.spans["blank"] if text.has_blank else ()
    for name, positions in item.spans[side].items():
        positions = [position for position in positions if position not in blank]
        scored = [tokens[position] for position in positions if position]
        totals[name] = (math.fsum(scored) if scored or not positions else math.nan), len(scored)
    for name, options in (("answer", continuations[: len(text.answers)]), ("foil", continuations[len(text.answers) :])):
        if options:
            totals[name] = float(logsumexp([math.fsum(option) for option in options])), len(options[0])
    return {name: totals[name] for name in sorted(totals, key=lambda name: name in ("prefix", "edit", "suffix"))}


def _words(text: Encoded, logprobs: list[float]) -> Iterator[tuple[int, str, float]]:
    """A token counts for the word that it ends in, or, if it ends in a space, for the next one."""
    found = list(WORD.finditer(text.string, text.start))
    word_ends = [word.end() for word in found]
    # Some tokenizers leave spaces out of a token's characters, so its end may lie before an earlier token's.
    ends = accumulate((end for _, end in text.offsets), max)
    tokens = [(bisect_left(word_ends, end), value) for end, value in zip(ends, logprobs, strict=True) if end]
    for word, own in groupby(tokens, lambda token: token[0]):
        yield word, found[word][0], math.fsum(value for _, value in own)
