"""From sites, positions and a metric to the engine's cells, and from those to a table of effects.

A `Patching` holds what is the same for all items: the direction, the intervention and the metric. A `Target` is one
item with its two passes, and makes that item's edits and cells. An *effect* is how far an edit moves the metric: up
from the corrupt run's value, or down from the clean run's.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Real
from typing import get_args

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from interp.backend.bases import Coder, LeftOut
from interp.backend.network import Network
from interp.backend.sites import ENCODER, Site, as_at, in_encoder, is_large
from interp.edits.alignment import Aligned, Chain, naming, other_side
from interp.edits.interventions import CallFunction, InBasis, Intervention
from interp.edits.kinds import DIVERGENCES, EDIT_KINDS
from interp.edits.options import At, Direction, MetricFunction, PatchMetric
from interp.edits.values import Constant, EditValues, OtherRun
from interp.engine.cells import ADD, SET, Cells, Edit, Metric, Pass, Wanted
from interp.engine.runner import Runner
from interp.errors import InputError, require_choice
from interp.stimuli.pairs import SIDES, Pair
from interp.stimuli.words import WORD_SPAN

# In a coarse precision, the noise floor of an effect is the largest of so many changes by rounding alone.
JITTERS = 4
# The most logits of one text that a metric may hold. They take a gigabyte.
MOST_LOGITS = 1 << 28


def activations_to_keep(sites: Iterable[Site]) -> Wanted:
    """List what a pass must keep for patching these sites.

    Most sites are kept in every layer, since the next sweep may want them. Patterns and experts are too large for that.
    """
    sites = list(sites)
    transcoder_inputs = {site.basis.reads for site in sites if site.basis and site.basis.reads}
    kept = {(site.name, site.layer) if is_large(site.name) else site.name for site in sites}
    return transcoder_inputs | kept


def distinct_ats(sites: Iterable[Site], at: At) -> list[At]:
    """List the positions at which these sites are edited. `at` is for those that have none of their own."""
    return list(dict.fromkeys(at if site.at is None else site.at for site in sites)) or [at]


@dataclass(frozen=True)
class Patching:
    """By default it patches from the pair's other text. `keys` are for every pattern that has none of its own."""

    direction: str
    intervention: Intervention = field(default_factory=lambda: Intervention("pair", SET, OtherRun()))
    metric: PatchMetric = None
    seed: int = 0
    keys: At | None = None

    def __post_init__(self) -> None:
        require_choice("direction", self.direction, get_args(Direction))
        if self.keys is not None:
            object.__setattr__(self, "keys", as_at(self.keys))

    @property
    def arguments(self) -> dict[str, object]:
        """What a saved result records of it."""
        options = {"direction": self.direction, "metric": self.metric, "seed": self.seed, "keys": self.keys}
        return options | {"source": None} | self.intervention.arguments

    @property
    def into(self) -> str:
        """The side whose run is edited."""
        is_ablation = EDIT_KINDS[self.intervention.name].is_ablation
        return "clean" if is_ablation or self.direction == "necessity" else "corrupt"

    @property
    def by_scale(self) -> dict[float, "Patching"]:
        """The same patching at each scale of an `Add` that has a list of them. Any other edit gives none."""
        values = self.intervention.values
        if not isinstance(values, Constant) or not isinstance(values.scale, list):
            return {}
        return {scale: self.with_values(Constant(values.vectors, scale)) for scale in values.scale}

    def with_values(self, values: EditValues) -> "Patching":
        return replace(self, intervention=replace(self.intervention, values=values))

    def positions(self, item: Aligned, at: At) -> list[int]:
        """List the nodes of the edited run that `at` selects. The item is as the site sees it: `Aligned.at_site`."""
        return self.intervention.values.positions(item, at, self.into)

    def placed(self, site: Site, at: At) -> Site:
        """Give the site the call's positions and keys, unless it has its own."""
        keys = self.keys if site.is_pattern and site.keys is None else site.keys
        if site.at is not None and keys == site.keys:
            return site
        return replace(site, at=at if site.at is None else site.at, keys=keys)

    def check(
        self, runner: Runner, items: Sequence[Aligned], sites: Sequence[Site], at: At, swept: bool = False
    ) -> None:
        """Refuse before any work what could not be done. If `swept`, each unit is edited by itself."""
        if self.keys is not None and not any(site.is_pattern for site in sites):
            raise InputError('keys= narrows attention patterns, so it needs the site "pattern".')
        sites = [self.placed(site, at) for site in sites]
        at_first_scale = next(iter(self.by_scale.values()), self)
        at_first_scale.intervention.values.check(runner, items, sites, swept)
        for site in sites:
            self.intervention.operation_at(runner.network, site, swept)
        keys = {site.keys for site in sites if site.keys is not None}
        if "each" in keys:
            raise InputError(
                'The keys of a pattern are edited together, so there is no keys="each". For all of them at once, use '
                '"all". For one at a time, make a call for each, with keys=0, keys=1 and so on.'
            )
        if self.metric == "cosine" and runner.network.text_prefix and not all(in_encoder(site.name) for site in sites):
            raise InputError(
                "An encoder-decoder's word vectors are its encoder's, which no site of the decoder can change. Use one "
                f'such as "{ENCODER}resid_pre".'
            )
        # Each kind of site with its tokens, and each kind of pattern with its keys.
        selections = dict.fromkeys((site.name, site.at) for site in sites if site.at is not None) or [("", at)]
        key_selections = dict.fromkeys((site.name, site.keys) for site in sites if site.keys is not None)
        for item in items:
            with naming(item.pair.where):
                if self.measures(item):
                    require_measurable(item, self.metric)
                edited = [node for name, where in selections for node in self.positions(item.at_site(name), where)]
                for name, where in key_selections:
                    self.positions(item.keys_at_site(name), where)
                if self.metric == "kl_all":
                    reads = read_nodes(item, self.into, self.metric)
                    is_in_input = any(in_encoder(name) for name, _ in selections)
                    _require_all_tokens_measurable(runner.network, reads, [0] if is_in_input else edited)
        used = [selection for _, selection in (*selections, *key_selections)]
        for selection in ("answer", "answer:first"):
            if selection in used and not any(item.positions(selection, self.into) for item in items):
                raise InputError(
                    f'Every answer and foil is one token, after which nothing is scored, so "{selection}" selects '
                    'nothing. Use "last", the token that predicts the answer.'
                )

    def measures(self, item: Aligned) -> bool:
        """Whether the item has a metric. One that is to be continued has none."""
        return not item.open_ended or self.metric == "cosine"

    def prepared(self, runner: Runner, items: Sequence[Aligned], sites: Sequence[Site], at: At) -> "Patching":
        """Give a copy that holds whatever its values need from all the items, such as their mean."""
        placed = [self.placed(site, at) for site in (*sites, *self.left_out(sites))]
        return self.with_values(self.intervention.values.prepared(runner, items, placed, activations_to_keep(sites)))

    def left_out(self, sites: Iterable[Site]) -> list[Site]:
        """Give, for each autoencoder among the sites, a site for what it does not rebuild, if this edit suits that."""
        if not self.intervention.takes_any_shape:
            return []
        coded_sites = dict.fromkeys(replace(site, unit=None) for site in sites if isinstance(site.basis, Coder))
        return [replace(site, basis=LeftOut(site.basis)) for site in coded_sites]

    def targets(self, runner: Runner, items: Sequence[Aligned], wanted: Wanted) -> list["Target"]:
        """Run both texts of each item, and keep the `wanted` activations."""
        donors = self.intervention.values.source_passes(runner, items, other_side(self.into), wanted)
        passes = runner.passes([item.tree(side) for item in items for side in SIDES], wanted)
        return [
            self.target(runner, item, passes[2 * index], passes[2 * index + 1], donors[index] if donors else None)
            for index, item in enumerate(items)
        ]

    def target(self, runner: Runner, item: Aligned, clean: Pass, corrupt: Pass, donor: Pass | None = None) -> "Target":
        in_clean = None
        if self.metric in DIVERGENCES:
            in_clean = runner.logits(clean, read_nodes(item, "clean", self.metric))
        elif self.metric == "cosine":
            in_clean = clean.final[read_nodes(item, "clean", self.metric)]
        metrics = {side: build_metric(item, side, self.metric, in_clean) for side in SIDES if self.measures(item)}
        passes, into = {"clean": clean, "corrupt": corrupt}, self.into
        source = donor or passes[other_side(into)]
        return Target(self, runner.network, item, passes, metrics, into, passes[into], source)


@dataclass(frozen=True, eq=False)
class Target:
    """One item, run and ready to be patched. `passes` and `metrics` are by side.

    `base` is the pass that is edited, which is that of the side `into`. The values come from the pass `source`: the
    other side's, or a third one, such as another model's or another item's.
    """

    patching: Patching
    network: Network
    item: Aligned
    passes: dict[str, Pass]
    metrics: dict[str, Metric]
    into: str
    base: Pass
    source: Pass

    @property
    def device(self) -> torch.device:
        return self.base.final.device

    def baselines(self) -> list[Cells]:
        """Make the unedited cell of the clean text, and that of the corrupt text."""
        return [Cells(self.passes[side], self.metrics[side]) for side in SIDES]

    def cells(self, edits: Sequence[Edit], count: int = 1) -> Cells:
        return Cells(self.base, self.metrics[self.into], edits, count)

    def patched(self, sites: Sequence[Site], at: At) -> Cells:
        """Make the one cell in which all these sites are patched."""
        return self.cells(self.edits(sites, at))

    def whole_edit(self, site: Site, at: At, swept: bool = False) -> Edit:
        """Edit every unit of the site, in one cell. With a basis, this edits features, which `edits` must decode."""
        site, intervention = self.patching.placed(site, at), self.patching.intervention
        edit = intervention.values.edit(self, site, at if site.at is None else site.at, swept)
        if intervention.operation == SET:
            return edit
        operation = intervention.operation_at(self.network, site, swept)
        if not isinstance(operation, CallFunction):
            return replace(edit, operation=operation)
        lacks_source = isinstance(intervention.values, OtherRun) and intervention.values.lacks_source(self.item)
        operation = replace(operation, where=self.item.where, lacks_source=lacks_source)
        calls = self.item.at_site(site.name).branches[self.into].calls(edit.nodes.tolist())
        return replace(edit, operation=operation, calls=calls)

    def nodes_at(self, site: Site, position: int | None) -> Sequence[int] | None:
        """List the nodes that a sweep of each token edits at this position. None stands for all positions."""
        if position is None:
            return None
        item = self.item.at_site(site.name)
        return [
            node for node in item.positions("each", self.into) if item.branches[self.into].position(node) == position
        ]

    def edits(self, sites: Sequence[Site], at: At, only: int | None = None) -> list[Edit]:
        """Make the edits of these sites for one cell, at all their positions or `only` at that one."""
        # The features of one basis at the same tokens change together, so that the site is encoded only once.
        groups: dict[Site, list[Site]] = {}
        for site in sites:
            key = self.patching.placed(replace(site, unit=None), at) if site.basis else site
            groups.setdefault(key, []).append(site)
        edits = []
        for group in groups.values():
            whole_edits = [self.whole_edit(site, at).only_nodes(self.nodes_at(site, only)) for site in group]
            if not group[0].basis:
                edits.append(whole_edits[0].only_unit(group[0].unit))
                continue
            steps, columns = [], []
            for feature, edit in zip(group, whole_edits, strict=True):
                steps.append((feature.unit, edit.operation))
                columns.append(edit.values if feature.unit is None else edit.values[:, feature.unit, None])
            values, operation = torch.cat(columns, dim=1), InBasis(group[0].basis, steps)
            edits.append(replace(whole_edits[0], values=values, operation=operation))
        return edits


def at_each_scale(targets: Sequence[Target], measure: Callable[[Sequence[Target]], pd.DataFrame]) -> pd.DataFrame:
    """Give the table that `measure` makes. With several scales it has the rows of each, and the column `scale`."""
    by_scale = targets[0].patching.by_scale
    if not by_scale:
        return measure(targets)
    tables = []
    for scale, patching in by_scale.items():
        table = measure([replace(target, patching=patching) for target in targets])
        table.insert(0, "scale", scale)
        tables.append(table)
    return pd.concat(tables, ignore_index=True).sort_values("index", kind="stable", ignore_index=True)


def measure_effects(runner: Runner, targets: Sequence[Target], cells: Iterable[Sequence[Cells]]) -> pd.DataFrame:
    """Measure each target's cells. The table has a row for each, with the target's `index`, metrics and effect."""
    cells = list(cells)
    counts = [sum(group.count for group in groups) for groups in cells]
    baselines = [cell for target in targets for cell in target.baselines()]
    metrics = runner.measure([group for groups in cells for group in groups] + baselines)
    return _effect_table(runner, targets, counts, *np.split(metrics, [sum(counts)]))


def joint_effects(
    runner: Runner, targets: Sequence[Target], sites: Sequence[Site], cell: Callable[[Target, Sequence[Site]], Cells]
) -> pd.DataFrame:
    """Measure each target's one `cell` of these sites. `error_effect` is that of what their autoencoders leave out."""
    table = measure_effects(runner, targets, ([cell(target, sites)] for target in targets))
    if error_sites := targets[0].patching.left_out(sites):
        error_cells = ([cell(target, error_sites)] for target in targets)
        table["error_effect"] = measure_effects(runner, targets, error_cells)["effect"]
    return table


def estimate_effects(runner: Runner, targets: Sequence[Target], changes: Sequence[np.ndarray]) -> pd.DataFrame:
    """Make the table of effects from each target's expected changes to the metric of the patched run."""
    baselines = runner.measure([cell for target in targets for cell in target.baselines()])
    starts = baselines.reshape(-1, 2)[:, SIDES.index(targets[0].into)]
    patched = np.concatenate([start + change.astype(float) for start, change in zip(starts, changes, strict=True)])
    return _effect_table(runner, targets, [len(change) for change in changes], patched, baselines)


def _effect_table(
    runner: Runner, targets: Sequence[Target], counts: list[int], patched: np.ndarray, baselines: np.ndarray
) -> pd.DataFrame:
    """`patched` has `counts[i]` metrics of target i. `baselines` has each target's clean and corrupt metric."""
    index = np.repeat(np.arange(len(targets)), counts)
    clean, corrupt = baselines.reshape(-1, 2)[index].T
    into_clean = targets[0].into == "clean"
    table = pd.DataFrame({"index": index, "metric_clean": clean, "metric_corrupt": corrupt, "metric_patched": patched})
    table["effect"] = clean - patched if into_clean else patched - corrupt
    if runner.network.is_coarse:
        jittered = runner.measure([_jittered(runner, target) for target in targets]).reshape(-1, JITTERS)
        table["noise_floor"] = np.abs(jittered[index] - (clean if into_clean else corrupt)[:, None]).max(1)
    return table


def _jittered(runner: Runner, target: Target) -> Cells:
    """Make cells that move the embeddings in their last digit, so that only rounding changes the metric."""
    site = f"{runner.network.text_prefix}resid_pre"
    start = min(target.item.shared, target.metrics[target.into].reads[0])
    embeddings = target.base[site, 0][start:]
    factors = torch.stack([runner.network.jitter(seed) for seed in range(JITTERS)]).to(embeddings.device)
    changes = (factors[:, None] * embeddings).flatten(0, 1)
    rows = np.arange(len(changes))
    cells, nodes = np.divmod(rows, len(embeddings))
    return target.cells([Edit(site, 0, changes, cells, start + nodes, rows, operation=ADD)], JITTERS)


def _scored_chains(item: Aligned, side: str) -> list[Chain]:
    """Give the chains of the answers and foils or, if there are none, one chain of the text's scored tokens."""
    ids = item.texts[side].ids
    return item.chains(side) or [[(position - 1, ids[position]) for position in item.scored(side)]]


def read_nodes(item: Aligned, side: str, choice: PatchMetric = None) -> list[int]:
    """List the nodes whose logits a metric reads."""
    if choice == "cosine":
        return list(item.positions(WORD_SPAN, side))
    if choice == "kl_all":
        # These predict each token of the text but its first, and then those of any first answer.
        in_answer = [node for chain in item.chains(side)[:1] for node, _ in chain]
        return [*range(len(item.texts[side].ids) - 1), *in_answer]
    if item.is_bare:
        return [item.last(side)]
    return sorted({node for chain in _scored_chains(item, side) for node, _ in chain})


def require_measurable(item: Aligned, choice: PatchMetric) -> None:
    if choice == "cosine":
        if WORD_SPAN not in item.pair.spans or item.pair.single:
            raise InputError(
                f'the metric "cosine" needs two sentences with a span "{WORD_SPAN}", as read_word_pairs gives them.'
            )
        for side in SIDES:
            read_nodes(item, side, choice)
        return
    if item.sees_later_tokens and choice == "kl_all":
        raise InputError('a masked model predicts only what is masked, so it has no kl_all. Use "kl" and a blank.')
    reads_all_logits = choice in DIVERGENCES or callable(choice)
    if item.is_bare and (not reads_all_logits or (item.sees_later_tokens and not item.blank("clean"))):
        item.scored("clean")  # This raises the error for a text with no token to score.
    counts = {len(read_nodes(item, side, choice)) for side in SIDES}
    if choice == "kl_all" and len(counts) > 1:
        raise InputError(
            'kl_all compares the two texts token by token, but they differ in length. Use "kl", or for an ablation '
            "give the clean text alone."
        )
    if choice == "kl" and len(counts) > 1:
        raise InputError("kl compares the two texts token by token, but the scored tokens differ in number.")
    if choice == "prob_diff" and not item.pair.foils:
        raise InputError('prob_diff needs a foil. Add a foil column, or use the metric "prob".')


def _require_all_tokens_measurable(network: Network, reads: Sequence[int], edited: Sequence[int]) -> None:
    if not reads or min(edited, default=0) > reads[-1]:
        raise InputError(
            'kl_all measures the predictions of the text\'s own tokens, and none follows the edit. Use "kl" for the '
            "prediction of the next token."
        )
    if len(reads) * network.d_vocab > MOST_LOGITS:
        raise InputError(
            f"kl_all holds every token's logits, so on this model its limit is {MOST_LOGITS // network.d_vocab:,} "
            f'tokens, and the text has {len(reads) + 1:,}. Shorten it, or use "kl".'
        )


def build_metric(item: Aligned, side: str, choice: PatchMetric, in_clean: Float[Tensor, "read _"] | None) -> Metric:
    """A divergence compares each cell's logits with those `in_clean`, the clean run, and a cosine its vectors."""
    reads = read_nodes(item, side, choice)
    if callable(choice):
        return Metric(reads, "vocabulary", partial(_users_metric, choice, item.pair))
    if choice in DIVERGENCES and in_clean is not None:
        return Metric(reads, "vocabulary", partial(_divergence, in_clean.log_softmax(-1)))
    if choice == "cosine" and in_clean is not None:
        return Metric(reads, "vectors", partial(_cosine, in_clean.float().mean(0)))
    text, chains = item.texts[side], _scored_chains(item, side)

    def combine(logprobs: Float[Tensor, "cell token"]) -> Float[Tensor, " cell"]:
        if not text.answers and choice != "prob":
            return logprobs.mean(-1)
        by_chain = logprobs.split([len(chain) for chain in chains], dim=-1)
        totals = torch.stack([chain_logprobs.sum(-1) for chain_logprobs in by_chain], dim=-1)
        # The probabilities of several answers add.
        answer = totals[:, : len(text.answers) or 1].logsumexp(-1)
        if choice == "prob":
            return answer.exp()
        if not text.foils:
            return answer
        foil = totals[:, len(text.answers) :].logsumexp(-1)
        return answer.exp() - foil.exp() if choice == "prob_diff" else answer - foil

    # Between single tokens the softmax's normaliser cancels, so the rest of the vocabulary is not needed.
    cancels = choice in (None, "logp") and bool(text.foils) and len(reads) == 1
    row_of_node = {node: row for row, node in enumerate(reads)}
    rows = [row_of_node[node] for chain in chains for node, _ in chain]
    tokens = [token for chain in chains for _, token in chain]
    return Metric(reads, "logits" if cancels else "logprobs", combine, rows, tokens)


def _divergence(clean: Float[Tensor, "read vocab"], logits: Float[Tensor, "cell read vocab"]) -> Tensor:
    # Rounding can take a divergence of zero just below it.
    return (clean.exp() * (clean - logits.log_softmax(-1))).sum(-1).clamp(min=0).mean(-1)


def _cosine(clean: Float[Tensor, " d_model"], vectors: Float[Tensor, "cell read d_model"]) -> Float[Tensor, " cell"]:
    return torch.cosine_similarity(vectors.float().mean(1), clean.to(vectors.device), dim=-1)


def _users_metric(function: MetricFunction, pair: Pair, logits: Float[Tensor, "cell read vocab"]) -> Tensor:
    try:
        values = torch.stack([_one_number(function(cell, pair), pair).to(logits.device) for cell in logits])
    except RuntimeError as error:
        if logits.requires_grad and re.search("requires grad|Inference tensors|in-place", str(error)):
            raise InputError(f'The metric has no gradient: {error} Or use method="exact".') from error
        raise
    if not values.isfinite().all() and not logits.isnan().any():
        raise InputError(
            f"{pair.where or pair.id}: the metric gave {values[~values.isfinite()][0].item()}, which is not finite. "
            "Look in it for a division by zero, or the logarithm or root of a value that is not positive."
        )
    return values


def _one_number(value: object, pair: Pair) -> Float[Tensor, ""]:
    if not isinstance(value, Tensor | np.ndarray | np.generic | Real | list):
        raise InputError(f"{pair.where or pair.id}: the metric must return one number, not {value!r:.60}.")
    number = torch.as_tensor(value)
    if number.numel() != 1:
        raise InputError(f"The metric must return one number, not a tensor of shape {list(number.shape)}.")
    return number.reshape(()).float()
