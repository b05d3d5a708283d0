"""The job of `divergence`: two models read the same tokens, and their predictions are compared a few rows at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.backend.rendering import render
from interp.backend.sites import as_at
from interp.backend.tokenizer import Encoded
from interp.backend.unembedding import Unembedding
from interp.edits.alignment import Aligned, naming
from interp.edits.options import At
from interp.engine.batching import batches
from interp.engine.cells import Scored
from interp.engine.route import RunRequest
from interp.engine.runner import Runner
from interp.errors import InputError, warn
from interp.jobs.job import Job, Stage, Stages, chunked
from interp.loading import source_values
from interp.methods.inputs import as_items, pairs_of, with_columns
from interp.methods.marking import mark_text, shown_as
from interp.methods.reading.options import Divergence
from interp.methods.reading.texts import OfPair, report_left_out, selected_positions, tokenise_side
from interp.model import Source, runner_of
from interp.results.files import Tables

CHUNK_TOKENS = 3072
# So many numbers of a model's outputs are held at once, and so many logits are compared at once.
MOST_OUTPUTS, MOST_LOGITS = 1 << 25, 1 << 23
SAME_TOKENS = "A divergence compares two models' probabilities of the same tokens, so they need the same tokenizer."


@dataclass(frozen=True, slots=True)
class Predicted(OfPair):
    """A text, and the `positions` whose predictions are compared. One may lie just past the text's end."""

    text: Encoded
    positions: Sequence[int]


class DivergenceJob(Job):
    def __init__(self, options: Divergence) -> None:
        runner, at, side = runner_of(options.model), as_at(options.at), options.side
        # A `Source` is a second model that is recorded in the result, and that workers can load.
        source = source_values(runner, Source(options.other))
        assert source is not None
        other = source.model() if source.model else runner
        if other.network.kind != runner.network.kind:
            kinds = f"{runner.network.kind} and {other.network.kind}"
            raise InputError(f"The two models must predict a token from the same others, but their kinds are {kinds}.")
        n_compared = _require_same_vocabulary(runner, other)
        items = tokenise_side(runner, as_items(options.texts), at, side)
        _require_same_reading(runner, other, items, side)
        super().__init__(runner, pairs_of(items))
        predicted = _predicted_when_masked if runner.network.kind == "masked" else _predicted
        texts = [predicted(item, at, side) for item in items]
        left_out = [text.pair for text in texts if not text.positions]
        reason = "only the first token is selected, which nothing predicts"
        report_left_out(left_out, len(texts), reason, "Give longer texts, or choose other tokens with at=.")
        self.texts = [text for text in texts if text.positions]
        self.task = partial(_compare_texts, other=source.model, n_compared=n_compared)
        self.cells = sum(len(text.positions) for text in self.texts)
        self.arguments = {"at": at, **source.arguments}
        # A saved folder knows the second model by its weights, so that its name is free to change.
        self.arguments.get("source", {}).pop("model", None)
        first = self.texts[0]
        # A prediction past the text's end has no token to mark, so the one at which it is made is marked.
        is_at_end = at == "last" and predicted is _predicted
        marks = {"read": [first.positions[0] - 1]} if is_at_end else {"scored": set(first.positions)}
        lines = (
            {"input": mark_text(runner, runner.tokenizer.from_ids(first.text.source), {})} if first.text.source else {}
        )
        self.marked_item = shown_as(first.id, lines | {"text": mark_text(runner, first.text, dict(marks))})
        self.marked_item["other"] = {key: other.identity()[key] for key in ("model", "revision")}

    def stages(self) -> Stages:
        return (yield Stage("table", self.task, chunked(self.texts, (lambda text: text.positions[-1], CHUNK_TOKENS))))


def _predicted(item: Aligned, at: At, side: str) -> Predicted:
    text, positions = item.texts[side], selected_positions(item, at, side)
    with_answer = text.continued.get("answer", text.encoded)
    if at == "last":
        # An encoder-decoder's text has its answer in it already.
        last = item.positions("prompt", side)[-1] if text.encoded.source else positions[0]
        return Predicted(item.pair, with_answer, [last + 1])
    if at in ("all", "each"):
        return Predicted(item.pair, with_answer, range(_first_predicted(item, side), len(with_answer.ids)))
    return Predicted(item.pair, text.encoded, positions[1:] if 0 in positions[:1] else positions)


def _first_predicted(item: Aligned, side: str) -> int:
    return len(item.positions("prompt", side)) if item.texts[side].encoded.source else 1


def _predicted_when_masked(item: Aligned, at: At, side: str) -> Predicted:
    """A masked model predicts each token from all others, as in `score`. Its "last" is the token itself, or a blank."""
    text = item.texts[side]
    if at in ("all", "each"):
        whole = text.encoded if text.has_blank else text.continued.get("answer", text.encoded)
        return Predicted(item.pair, whole, list(range(1, len(whole.ids))))
    positions = selected_positions(item, at, side)
    return Predicted(item.pair, text.encoded, [position for position in positions if position > 0])


def _require_same_vocabulary(first: Runner, second: Runner) -> int:
    """Give how many logits are compared. Two models may pad one vocabulary to different sizes."""
    networks = first.network, second.network
    if networks[0].tokenizer is networks[1].tokenizer:
        return min(network.d_vocab for network in networks)
    ids = range(max(min(len(network.tokenizer), network.d_vocab) for network in networks))
    entries = zip(ids, first.tokenizer.vocabulary_entries(ids), second.tokenizer.vocabulary_entries(ids), strict=True)
    for token, *spellings in entries:
        ours, theirs = (
            repr(spelling) if spelling is not None and token < network.d_vocab else "no token"
            for spelling, network in zip(spellings, networks, strict=True)
        )
        if ours != theirs:
            raise InputError(
                f"The models' tokens differ: the id {token:,} is {ours} in {networks[0].name}, and {theirs} in "
                f"{networks[1].name}. {SAME_TOKENS}"
            )
    return min(network.d_vocab for network in networks)


def _require_same_reading(first: Runner, second: Runner, items: Sequence[Aligned], side: str) -> None:
    """Refuse a text that the second model cuts into other tokens, and warn if it would put others around them."""
    for item in items:
        second.require_fits(item.texts[side].longest, f"{item.where}, in the second model")
    if first.tokenizer is second.tokenizer:
        return
    for item in items:
        string = item.typed.texts[side].encoded.string
        with naming(item.where):
            if len({runner.tokenizer.encode(string, templated=True).ids for runner in (first, second)}) > 1:
                raise InputError(f"the models' tokens differ, as they cut this text in different ways. {SAME_TOKENS}")
    item = items[0]
    if not first.network.is_causal:
        return
    try:
        ours, theirs = (render(runner.tokenizer, item.pair, side, open_ended=True).ids for runner in (first, second))
    except InputError:
        # The second model's template cannot write this dialogue at all.
        ours, theirs = item.texts[side].ids, ()
    if ours != theirs:
        warn(
            "The second model has another BOS or chat template than the first. Both read the texts as the first one "
            "does, so that their tokens are the same."
        )


@torch.no_grad()
def _compare_texts(
    runner: Runner, texts: Sequence[Predicted], other: Callable[[], Runner] | None, n_compared: int
) -> Tables:
    second = other() if other else runner
    # Replay's outputs are what the unembedding reads, but those of a whole pass are logits.
    widths = [
        each.network.d_model if isinstance(each.route.unembedding, Unembedding) else each.network.d_vocab
        for each in (runner, second)
    ]
    most_rows = max(MOST_OUTPUTS // max(widths), 1)
    requests: list[RunRequest] = []
    rows = []
    for index, predicted in enumerate(texts):
        text, positions = predicted.text, predicted.positions
        requests += _requests(runner, predicted, most_rows)
        if positions[0] == len(text.ids):
            rows.append((index, positions[0], "", -1))
            continue
        labels = runner.tokenizer.labels(text, positions)
        # A mask is no token whose probability would mean anything.
        ids = [-1 if text.ids[at] == runner.tokenizer.mask else text.ids[at] for at in positions]
        rows += [(index, *token) for token in zip(positions, labels, ids, strict=True)]
    table = pd.DataFrame(rows, columns=["index", "position", "token", "token_id"])
    tokens = table.pop("token_id").to_numpy()

    parts, done = [], 0
    with second.working():
        for batch in batches(requests, [len(request.reads) for request in requests], most_rows):
            count = sum(len(request.reads) for request in batch)
            parts.append(_compare_batch(runner, second, batch, tokens[done : done + count].clip(0), n_compared))
            done += count
    values = torch.cat(parts).cpu().numpy().astype(float)
    values[tokens < 0, 1:] = np.nan
    table[["kl", "logp_first", "logp_second"]] = values
    return {"table": with_columns(table, [text.pair for text in texts])}


def _requests(runner: Runner, predicted: Predicted, most_reads: int) -> Iterator[RunRequest]:
    text, positions = predicted.text, predicted.positions
    if runner.network.kind == "masked":
        for position in positions:
            yield from runner.predicting(Scored(text.ids, position, position + 1, text.words))
        return
    for start in range(0, len(positions), most_reads):
        reads = [position - 1 for position in positions[start : start + most_reads]]
        yield RunRequest(runner.line_to(text.ids, reads[-1], text.source), reads)


def _compare_batch(
    first: Runner, second: Runner, requests: Sequence[RunRequest], tokens: Int[np.ndarray, " read"], n_compared: int
) -> Float[Tensor, "read 3"]:
    """Give, at each read, the divergence and each model's log-probability of the token."""
    device, step = first.network.device, max(MOST_LOGITS // n_compared, 1)
    outputs = [torch.cat(runner.route.run(requests)) for runner in (first, second)]

    def logprobs(runner: Runner, rows: Tensor) -> Float[Tensor, "row vocab"]:
        logits = runner.route.unembedding.logits(rows)[:, :n_compared].float()
        runner.require_finite(logits.amax(-1))
        return logits.log_softmax(-1).to(device)

    parts = []
    for start in range(0, len(tokens), step):
        ours, theirs = (
            logprobs(first, outputs[0][start : start + step]),
            logprobs(second, outputs[1][start : start + step]),
        )
        picks = torch.as_tensor(tokens[start : start + step, None], device=device)
        picked = ours.gather(1, picks), theirs.gather(1, picks)
        probabilities = ours.exp()
        # A token that the first model rules out adds nothing. Rounding may take the sum just below zero.
        terms = (ours - theirs).mul_(probabilities).masked_fill_(probabilities == 0, 0)
        parts.append(torch.cat([terms.sum(-1, keepdim=True).clamp(min=0), *picked], dim=1))
    first.require_finite(*parts)
    return torch.cat(parts)
