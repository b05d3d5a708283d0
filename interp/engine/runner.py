"""The runner is what methods ask for numbers. It holds a model's cache of passes, and asks the chosen route."""

import gc
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from cachetools import LRUCache
from jaxtyping import Float
from torch import Tensor

from interp.backend.linear import PACKS
from interp.backend.network import Network, StandingEdit
from interp.backend.sites import Site
from interp.backend.taps import FINAL, Location
from interp.backend.tokenizer import Tokenizer
from interp.backend.unembedding import TokenSets
from interp.engine.batching import batches
from interp.engine.cells import Activations, Cells, Edit, Pass, Scored, Wanted, read_site
from interp.engine.plan import Plan
from interp.engine.replay import Replay
from interp.engine.route import Route, RunRequest, locations_in
from interp.engine.routing import Routing
from interp.engine.shared_prompts import measure_joined
from interp.engine.trees import Tree
from interp.errors import InputError, NotFinite

# Passes that are made for another purpose keep these, so that the usual sweeps find them in the cache.
USUAL_SITES = ("resid_pre", "resid_post", "attn_out", "mlp_out", "head")
MOST_TOKENS = 16_384
# A masked model reads a copy of a text for each of its tokens. The copies that are made at once hold so many in all.
MOST_COPIED_TOKENS = 1 << 20
# The seed of the jitter behind a noise floor. A folder's recheck disturbs a job with the first few.
JITTER_SEED = 100
# A text's tokens, and the positions whose vectors are averaged.
TokenSpan = tuple[tuple[int, ...], tuple[int, ...]]


class PassCache:
    """Passes by their tree, within a `budget` of bytes. The least recently used goes first."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.passes: LRUCache[Tree, Pass] = LRUCache(budget, getsizeof=lambda run: run.nbytes)
        # The passes that were asked for last. They are kept even beyond the budget, as the next cells need them too.
        self.latest: dict[Tree, Pass] = {}

    def get(self, tree: Tree, locations: Collection[Location]) -> Pass | None:
        run = self.passes.get(tree) or self.latest.get(tree)
        return run if run and all(location in run for location in locations) else None

    def put(self, run: Pass) -> None:
        """Add a pass, which takes over the activations of an earlier one of the same tree."""
        if earlier := self.passes.pop(run.tree, None):
            for site, layers in earlier.activations.items():
                run.activations[site] = layers | run.activations.get(site, {})
        # The cache refuses a pass that is larger than its whole budget.
        with suppress(ValueError):
            self.passes[run.tree] = run

    def clear(self) -> None:
        self.passes.clear()
        self.latest = {}


class _Collector:
    """Collects garbage when the last of the runners that hold it is dropped.

    The modules of a bridge, and of our copies of a model, refer to each other in cycles. Python would look for those
    only much later, and until then the weights would stay in memory.
    """

    def __init__(self) -> None:
        weakref.finalize(self, gc.collect).atexit = False


class Runner:
    def __init__(
        self,
        network: Network,
        tokenizer: Tokenizer,
        engine: str,
        cache_bytes: int,
        recipe: dict[str, Any] | None,
        collector: _Collector | None = None,
    ) -> None:
        self._collector = collector or _Collector()
        self.network = network
        self.tokenizer = tokenizer
        self.routing = Routing(network, tokenizer, engine)
        self.cache = PassCache(cache_bytes)
        # The arguments of `load` that make this model again in another process.
        self.recipe = recipe
        # This rises whenever the model may compute something else than before.
        self.version = 0
        self._version_with_gradients: int | None = None
        self._route_of_cache: Route | None = None
        self._fingerprint: str | None = None
        self._checksum: str | None = None

    def __del__(self) -> None:
        # The collector must go last, when nothing here refers to the weights any more.
        collector = self._collector
        vars(self).clear()
        del collector

    def notice_changes(self, read_weights: bool = True) -> None:
        """Look for changes to the model, as each public call does at its start.

        A user's hook or function may depend on anything, so with one of those, nothing cached is kept.
        """
        self.tokenizer.new_call()
        rebuilt, changed = self.network.notice_changes(read_weights)
        self.routing.new_call(rebuilt, changed)
        standing = self.network.standing
        if changed:
            self._fingerprint = self._checksum = None
        if changed or self.network.is_hooked or any(edit.is_users_code for edit in standing):
            self.version += 1
            self.cache.clear()
        for edit in standing:
            self.routing.require(edit.site)

    def with_standing(self, more: Sequence[StandingEdit]) -> "Runner":
        """Return a runner that shares the weights, makes `more` standing edits, and has a cache of its own."""
        network = self.network.with_standing(more)
        return Runner(network, self.tokenizer, self.routing.engine, self.cache.budget, self.recipe, self._collector)

    @property
    def route(self) -> Route:
        route = self.routing.route
        if route is not self._route_of_cache:
            self.cache.clear()
            self._route_of_cache = route
        return route

    @contextmanager
    def working(self) -> Iterator[None]:
        """Wrap a job. After it, batches that were halved get their size back, and the cache keeps to its budget."""
        route, rows = self.route, self.route.rows
        try:
            with PACKS.for_a_job(self.network.weights.room):
                yield
        finally:
            route.rows = rows
            self.cache.latest.clear()

    def shrink(self) -> bool:
        """Free memory, and halve the batches. Return False if they can get no smaller."""
        self.cache.clear()
        PACKS.drop()
        torch.cuda.empty_cache()
        if self.route.rows == 1:
            return False
        self.route.rows //= 2
        return True

    @contextmanager
    def jittered(self, seed: int) -> Iterator[None]:
        """Move the embeddings in their last digit for a while. Whatever that moves in a result is rounding."""
        self.cache.clear()
        before, self.network.jitter_seed = self.network.jitter_seed, seed
        try:
            yield
        finally:
            self.network.jitter_seed = before
            self.cache.clear()

    def relevance(self, wanted: bool = True) -> AbstractContextManager[None]:
        """Make the passes that run in this block record gradients by the rules of `backend/relevance.py`.

        Their backward passes may come later. Other threads are not affected.
        """
        return self.routing.relevance().in_force() if wanted else nullcontext()

    def require_relevance(self) -> None:
        """Refuse, before any work, a model that the rules of relevance do not cover."""
        with self.relevance():
            pass

    def checksum(self) -> str:
        """Return a checksum of every weight, as they were at the start of this call."""
        self._checksum = self._checksum or self.network.checksum()
        return self._checksum

    def identity(self) -> dict[str, Any]:
        """Return what a saved result records of the model, and a resumed job compares."""
        self._fingerprint = self._fingerprint or self.network.fingerprint()
        identity = {
            "model": self.network.name,
            "revision": (self.recipe or {}).get("revision"),
            "weights": self._fingerprint,
            "dtype": str(self.network.dtype).removeprefix("torch."),
            "bos": self.tokenizer.bos,
            "bos_token": self.tokenizer.bos_token,
            "chat": self.tokenizer.chat,
            "date": self.tokenizer.template.date if self.tokenizer.chat else None,
            "engine": self.route.name,
            "edits": [{"site": str(edit.site), **edit.arguments} for edit in self.network.standing] or None,
        }
        if self.network.is_streamed:
            identity["streamed"] = True
        if self.network.masking:
            identity["masking"] = self.network.masking
        if self.network.kind == "encoder-decoder":
            identity["has_encoder"] = True
        return identity

    def require_fits(self, count: int, where: str) -> None:
        limit = min(self.network.context, MOST_TOKENS)
        if count > limit:
            name = "the model's context" if limit == self.network.context else "the limit"
            raise InputError(f"{where}: {count:,} tokens are more than {name} of {limit:,}. Shorten the text.")
        self.routing.note_length(count)

    def require_finite(self, *tensors: Tensor) -> None:
        if not tensors or torch.stack([x.isfinite().all() for x in tensors]).all():
            return
        cause = "Look for one in its weights, a hook or an edit, or for an edit that is too large."
        if self.network.dtype == torch.float16:
            cause = 'It probably overflows float16. Load it with dtype="float32" or "bfloat16".'
        raise NotFinite(f"the model gave a value that is not finite. {cause}")

    @torch.no_grad()
    def passes(self, trees: Sequence[Tree], wanted: Wanted = ()) -> list[Pass]:
        """Return each tree's pass with the `wanted` activations, from the cache if it is there."""
        route, locations = self.route, locations_in(self.network, wanted)
        cached = {tree: self.cache.get(tree, locations) for tree in trees}
        self.cache.latest.clear()
        missing = [tree for tree, run in cached.items() if run is None]
        new = dict(zip(missing, route.passes(missing, wanted), strict=True))
        self.require_finite(*(run.final for run in new.values()))
        for run in new.values():
            self.cache.put(run)
        self.cache.latest = {tree: run or new[tree] for tree, run in cached.items()}
        return [self.cache.latest[tree] for tree in trees]

    def usual_sites(self) -> list[str]:
        """There are none on whole passes, where a hook point that no one has asked for may not even work."""
        return list(USUAL_SITES) if isinstance(self.route, Replay) else []

    def could_cache(self, tokens: int) -> bool:
        """Whether passes over so many tokens fit the cache together. If not, they would only evict each other."""
        d_model = self.network.d_model
        width = sum(4 * d_model + 2 * np.prod(layer.shapes.get("k", d_model)) for layer in self.network.layers)
        return tokens * int(width) * self.network.dtype.itemsize <= self.cache.budget

    def line_to(self, ids: Sequence[int], last: int, source: Sequence[int] = ()) -> Tree:
        """Return what must be run to read a text up to a position. In a decoder, later tokens change nothing."""
        return Tree.line(ids[: last + 1] if self.network.is_causal or source else ids, source)

    def logprobs(self, texts: Sequence[Scored]) -> list[list[float]]:
        """Return, for each text, the log-probability of every token that is scored. Nothing is cached."""
        return self._score(texts, sets=None)

    def predictions(
        self, texts: Sequence[Scored], sets: Sequence[Collection[int]]
    ) -> list[Float[np.ndarray, "token value"]]:
        """Return each scored token's log-probability, its prediction's entropy, and each set's probability there."""
        values = self._score(texts, self.token_sets(sets))
        return [np.reshape(text_values, (-1, 2 + len(sets))) for text_values in values]

    def token_sets(self, sets: Sequence[Collection[int]]) -> TokenSets:
        marks = torch.zeros(self.network.d_vocab if sets else 0, len(sets), device="cpu")
        for column, tokens in enumerate(sets):
            marks[[token for token in tokens if token < len(marks)], column] = 1
        return marks.to(self.network.device)

    @torch.no_grad()
    def _score(self, texts: Sequence[Scored], sets: TokenSets | None) -> list[list[float]]:
        counts = [text.stop - text.start for text in texts]
        if self.network.kind != "masked":
            requests = [request for text in texts for request in self.predicting(text)]
            return self._on_host(self.route.logprobs(requests, [text.tokens for text in texts], sets), counts)
        parts = []
        for batch in batches(texts, [len(text.ids) ** 2 for text in texts], MOST_COPIED_TOKENS):
            requests = [request for text in batch for request in self.predicting(text)]
            parts += self.route.logprobs(requests, [[token] for text in batch for token in text.tokens], sets)
        return self._on_host(parts, counts)

    def predicting(self, text: Scored) -> Iterator[RunRequest]:
        """Yield the runs whose reads predict the scored tokens, in order.

        A decoder predicts a token at the position before it. A masked model predicts it in a copy of the text that
        hides it, and perhaps the rest of its word.
        """
        if self.network.kind != "masked":
            yield RunRequest(Tree.line(text.ids, text.source), range(text.start - 1, text.stop - 1))
            return
        ids = [*text.ids, *self.network.closing_of(text.ids)]
        words: Sequence[int] = ()
        if self.network.masking == "word":
            words = text.words or self.tokenizer.word_numbers(text.ids)
        for position in range(text.start, text.stop):
            stop = position + 1
            while stop < len(words) and words[stop] == words[position]:
                stop += 1
            masks: list[Any] = [self.tokenizer.mask] * (stop - position)
            yield RunRequest(Tree.line(ids[:position] + masks + ids[stop:]), [position])

    @torch.no_grad()
    def cached_logprobs(self, passes: Sequence[Pass], picks: Sequence[Sequence[tuple[int, int]]]) -> list[list[float]]:
        """Return, for each pass of replay, the log-probability of each (node, next token). No layer runs again."""
        route = self.route

        def unembed(members: Sequence[int]) -> Tensor:
            rows, tokens, first_row = [], [], 0
            for number in members:
                rows += [first_row + node for node, _ in picks[number]]
                tokens += [token for _, token in picks[number]]
                first_row += len(passes[number].tree)
            final = torch.cat([passes[number].final for number in members])
            return route.unembedding.pick_logprobs(final, *final.new_tensor([rows, tokens], dtype=torch.long))

        assert isinstance(route, Replay)
        cut = partial(batches, range(len(passes)), [len(run.tree) for run in passes])
        return self._on_host(list(route.in_batches(unembed, cut)), list(map(len, picks)))

    def _on_host(self, parts: Sequence[Tensor], counts: Sequence[int]) -> list[list[float]]:
        """Bring the values to the host in one transfer, and cut them into lists of these lengths."""
        values = torch.cat(list(parts)).cpu() if parts else torch.zeros(0)
        self.require_finite(values)
        return [part.tolist() for part in values.split(list(counts))] if counts else []

    @torch.no_grad()
    def measure(self, groups: Sequence[Cells]) -> Float[np.ndarray, " cell"]:
        """Return the metric of each group's cells, end to end."""
        if isinstance(self.route, Replay):
            return measure_joined(groups, self._measure_as_given, self.route.rows)
        return self._measure_as_given(groups)

    def _measure_as_given(self, groups: Sequence[Cells]) -> Float[np.ndarray, "cell ..."]:
        """Run these cells, and join none of them. The metrics come to the host in one transfer."""
        cells, parts = zip(*self.route.measure(Plan(groups, self.network)), strict=True)
        values = torch.cat(parts).cpu()
        self.require_finite(values)
        return values.numpy().astype(float)[np.argsort(np.concatenate(cells))]

    @torch.no_grad()
    def logits(self, base: Pass, reads: Sequence[int], edits: Sequence[Edit] = ()) -> Float[Tensor, "read vocab"]:
        return self.route.logits(base, reads, [edits])[0]

    def require_gradients(self) -> None:
        """Refuse a model that passes no gradient back. This check must be over before any lanes start."""
        if self._version_with_gradients != self.version:
            self.network.require_gradients()
            self._version_with_gradients = self.version

    @torch.enable_grad()
    def backpropagate(self, groups: Sequence[Cells], leaves: Sequence[Sequence[Tensor]]) -> Float[np.ndarray, " cell"]:
        """Return the cells' metrics, and add the gradient of those of `groups[i]` to each tensor in `leaves[i]`."""
        self.require_gradients()
        plan = Plan(groups, self.network)
        metrics = np.zeros(len(plan.group))
        for cells, values in self.route.measure(plan):
            self.require_finite(values)
            metrics[cells] = values.detach().cpu().numpy()
            inputs = [leaf for group in np.unique(plan.group[cells]) for leaf in leaves[group]]
            if values.requires_grad and inputs:
                values.sum().backward(inputs=inputs)
        return metrics


@torch.no_grad()
def read_vectors(runner: Runner, spans: Sequence[TokenSpan]) -> Float[np.ndarray, "span readout d_model"]:
    """Read `embed`, each layer's `resid_post`, `final` and `last4`, from one pass for each distinct text.

    In an encoder-decoder, these are the encoder's.
    """
    wanted: dict[tuple[int, ...], set[int]] = defaultdict(set)
    for ids, positions in spans:
        wanted[ids].update(positions)
    nodes = {ids: sorted(positions) for ids, positions in wanted.items()}
    route, prefix = runner.route, runner.network.text_prefix
    locations = locations_in(runner.network, [(f"{prefix}resid_pre", 0), f"{prefix}resid_post", FINAL])
    vectors = {}
    for ids in nodes:
        if run := runner.cache.get(Tree.line(ids), locations):
            vectors[ids] = _by_depth(prefix, run.activations)[:, nodes[ids]]
    uncached = [ids for ids in nodes if ids not in vectors]
    trees = [runner.line_to(ids, nodes[ids][-1]) for ids in uncached]
    excerpts = route.excerpts(trees, [nodes[ids] for ids in uncached], locations)
    vectors |= zip(uncached, map(partial(_by_depth, prefix), excerpts), strict=True)
    means = torch.stack([vectors[ids][:, list(map(nodes[ids].index, positions))].mean(1) for ids, positions in spans])
    runner.require_finite(means)
    # As in transformers' hidden states, the last four have `final` in place of the last block's output.
    last4 = torch.cat([means[:, :-2], means[:, -1:]], dim=1)[:, -4:].mean(1, keepdim=True)
    return torch.cat([means, last4], dim=1).cpu().numpy()


def _by_depth(prefix: str, activations: Activations) -> Float[Tensor, "depth node d_model"]:
    blocks = [x for _, x in sorted(activations[f"{prefix}resid_post"].items())]
    return torch.stack([activations[f"{prefix}resid_pre"][0], *blocks, activations["final"][0]]).float()


@torch.no_grad()
def read_features(
    runner: Runner, spans: Sequence[TokenSpan], sites: Sequence[Site]
) -> Float[np.ndarray, "span site feature"]:
    """Average the features of each span's tokens. A basis with fewer features than the largest is padded with zeros."""
    trees = [runner.line_to(ids, positions[-1]) for ids, positions in spans]
    locations = {(site.name, site.layer) for site in sites}
    excerpts = runner.route.excerpts(trees, [positions for _, positions in spans], locations)
    means = np.zeros((len(spans), len(sites), max(site.basis.size for site in sites)), np.float32)
    for index, site in enumerate(sites):
        features = torch.stack([read_site(excerpt, site).mean(0) for excerpt in excerpts])
        runner.require_finite(features)
        means[:, index, : site.basis.size] = features.cpu().numpy()
    return means
