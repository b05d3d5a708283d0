"""How unexpected is each region or word?"""

from collections.abc import Sequence
from functools import partial
from typing import Any, Unpack

import numpy as np
import pandas as pd

from interp.arguments import checked, require_type
from interp.engine.runner import MOST_TOKENS, Runner
from interp.errors import InputError, require_choice, require_count, warn
from interp.jobs.chunks import chunked
from interp.jobs.old import Job, JobOptions, run_job
from interp.methods.behaviour.pieces import Tokenised, Windows, tokenised
from interp.methods.behaviour.surprisal_result import SurprisalResult
from interp.methods.marking import mark_regions
from interp.model import Model, runner_of
from interp.results.files import Tables
from interp.stimuli.formats import names_a_file
from interp.stimuli.region_files import read_regions
from interp.stimuli.regions import Regions
from interp.stimuli.tables import TableLike

CHUNK_TOKENS = 4096
LABELS = ("suite", "item", "condition", "region", "text")


@checked()
def surprisal(
    model: Model,
    regions: Any,
    window: int | None = None,
    stride: int | None = None,
    correction: str | None = None,
    **job: Unpack[JobOptions],
) -> SurprisalResult:
    """Each piece's surprisal, and the entropy before its first token, in bits.

    Args:
        regions: what `read_regions` takes or gives; or texts, which are split at spaces.
        window: a longer text is read so many tokens at a time, the BOS among them. By default, the model's context.
        stride: how far each window advances. By default, half of it.
        correction: "space" counts the probability that a word ends for that word, and not for the next.
    """
    runner, passages = runner_of(model, masked=True), _as_regions(regions)
    window = min(runner.network.context, MOST_TOKENS) if window is None else window
    require_count("window", window, least=2, most=min(runner.network.context, MOST_TOKENS))
    require_count("stride", stride := window // 2 if stride is None else stride)
    if stride >= window:
        raise InputError(f"stride must be under the window of {window}, or some tokens would get no score.")
    if correction is not None:
        require_choice("correction", correction, ("space",))
        _require_spaces(runner, passages)
    texts = tokenised(runner, passages)
    runner.require_fits(min(max(len(text.encoded.ids) for text in texts), window), "A window")
    if texts[0].owners[0] >= 0:
        warn("No BOS comes before a text's first token, so its first piece has no surprisal.")
    windows = Windows(window, stride, correction is not None)
    names = list(dict.fromkeys(name for text in passages for piece in text.pieces for name in piece.cells))

    def work(job: Job) -> Tables:
        # In this order, an item's conditions meet in a batch and share their first tokens.
        ordered = sorted(texts, key=lambda text: text.encoded.ids)
        chunks = chunked(ordered, (lambda text: len(text.encoded.ids), CHUNK_TOKENS))
        tables = job.map("table", partial(_surprisal, windows=windows, names=names), chunks)
        rows = np.argsort([piece.row for text in passages for piece in text.pieces], kind="stable")
        return job.finished or {"table": tables["table"].take(rows).reset_index(drop=True)}

    arguments = {"window": window, "stride": stride, "correction": correction}
    cells = sum(len(text.pieces) for text in passages)
    shown = mark_regions(runner, texts[0])
    return run_job(SurprisalResult, "surprisal", runner, passages, arguments, cells, work, job, shown=shown)


def _as_regions(source: Any) -> Regions:
    if isinstance(source, str) and not names_a_file(source):
        source = [source]
    if hasattr(source, "tolist"):
        source = source.tolist()
    require_type("regions", source, TableLike)
    if not (found := read_regions(source)):
        raise InputError("There are no texts.")
    return found


def _require_spaces(runner: Runner, passages: Regions) -> None:
    if not runner.network.is_causal:
        raise InputError('A masked model sees where a word ends, so correction="space" has no meaning for it.')
    later = [own for text in passages for own in [piece for piece in text.pieces if piece.text][1:]]
    if later and not any(piece.join[:1].isspace() for piece in later):
        raise InputError('correction="space" is for words that spaces divide, and these pieces are joined without any.')


def _surprisal(runner: Runner, texts: Sequence[Tokenised], windows: Windows, names: Sequence[str]) -> Tables:
    values = windows.table(runner, texts)
    pieces = [(text.passage, number, own) for text in texts for number, own in enumerate(text.passage.pieces)]

    def column(name: str) -> pd.Series:
        return pd.Series([piece.cells.get(name, "") for _, _, piece in pieces], dtype="str")

    table = pd.DataFrame({"id": [text.id for text, _, _ in pieces], "piece": [number for _, number, _ in pieces]})
    table = table.assign(**{name: column(name) for name in LABELS if name in names}).join(values)
    table["group"] = [text.group for text, _, _ in pieces]
    for name in (name for name in names if name not in (*LABELS, "group")):
        free = name
        while free in table:
            free = f"input_{free}"
        table[free] = column(name)
    return {"table": table}
