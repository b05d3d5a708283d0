"""Everything that probes ask of a model, on whichever route suits it."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from interp.backend.encoder import Encoder
from interp.backend.linear import PACKS
from interp.backend.network import Network, Standing
from interp.backend.tokenizer import Tokenizer
from interp.engine.cache import PassCache
from interp.engine.cells import Cells, Edit, Pass, Scored, Wanted
from interp.engine.masked import MaskedRouting
from interp.engine.plan import Plan
from interp.engine.route import Route, locations_in
from interp.engine.routing import Routing
from interp.engine.selfcheck import logits_of
from interp.engine.trees import Tree
from interp.errors import InputError, NotFinite

# Kept by passes that are made for another purpose, so that the usual sweeps find them in the cache.
USUAL_SITES = ("resid_pre", "resid_post", "attn_out", "mlp_out", "head")
MOST_TOKENS = 16_384


class Runner:
    def __init__(
        self, network: Network, tokenizer: Tokenizer, engine: str, cache_bytes: int, recipe: dict[str, Any] | None
    ) -> None:
        self.network = network
        self.tokenizer = tokenizer
        self.routing = (MaskedRouting if not network.is_causal else Routing)(network, tokenizer, engine)
        self.cache = PassCache(cache_bytes)
        # The arguments of `load` that make this model again in another process.
        self.recipe = recipe
        # Rises whenever the model may compute something else than before.
        self.version = 0
        self._differentiable: int | None = None
        self._cached_by: Route | None = None
        self._fingerprint: str | None = None
        self._checksum: str | None = None

    def notice_changes(self, read_weights: bool = True) -> None:
        """Look for changes to the model, as each call does at its start.

        With a user's hook or function, whose closure may change, nothing cached is kept.
        """
        self.tokenizer.new_call()
        rebuilt, changed = self.network.look(read_weights)
        self.routing.new_call(rebuilt, changed)
        standing = self.network.standing
        if changed:
            self._fingerprint = self._checksum = None
        if changed or self.network.is_hooked or any(edit.is_users_code for edit in standing):
            self.version += 1
            self.clear()
        for edit in standing:
            self.routing.require(edit.site)

    def with_standing(self, more: Sequence[Standing]) -> "Runner":
        """One that shares the weights, and has a cache of its own."""
        network = self.network.with_standing(more)
        return Runner(network, self.tokenizer, self.routing.engine, self.cache.budget, self.recipe)

    def clear(self) -> None:
        self.cache.clear()

    @property
    def route(self) -> Route:
        if (route := self.routing.route) is not self._cached_by:
            self.cache.clear()
            self._cached_by = route
        return route

    @contextmanager
    def working(self) -> Iterator[None]:
        """After this block, batches that were halved get their size back, and the cache keeps to its budget."""
        route, rows = self.route, self.route.rows
        try:
            with PACKS.for_a_job():
                yield
        finally:
            route.rows = rows
            self.cache.release()

    def shrink(self) -> bool:
        """Free memory, and halve the batches. False if they can get no smaller."""
        self.cache.clear()
        PACKS.drop()
        torch.cuda.empty_cache()
        if self.route.rows == 1:
            return False
        self.route.rows //= 2
        return True

    def checksum(self) -> str:
        """Give a checksum of every weight, as they were at the start of this call."""
        self._checksum = self._checksum or self.network.checksum()
        return self._checksum

    @contextmanager
    def jittered(self, seed: int) -> Iterator[None]:
        """With the embeddings moved in their last digit, whatever moves in a result is rounding."""
        self.cache.clear()
        try:
            with self.network.jittered(seed):
                yield
        finally:
            self.cache.clear()

    def identity(self) -> dict[str, Any]:
        """What a saved result records of the model, and a resumed job compares."""
        self._fingerprint = self._fingerprint or self.network.fingerprint()
        return {
            "model": self.network.name,
            "revision": (self.recipe or {}).get("revision"),
            "weights": self._fingerprint,
            "dtype": str(self.network.dtype).removeprefix("torch."),
            "bos": self.tokenizer.bos,
            "bos_token": self.tokenizer.bos_token,
            "chat": self.tokenizer.chat,
            "date": self.tokenizer.template.date if self.tokenizer.chat else None,
            "engine": self.route.name,
            "edits": [{"site": str(own.site), **own.described} for own in self.network.standing] or None,
        } | ({"masking": self.network.masking} if isinstance(self.network, Encoder) else {})

    def require_fits(self, count: int, where: str) -> None:
        limit = min(self.network.context, MOST_TOKENS)
        if count > limit:
            name = "the model's context" if limit == self.network.context else "the limit"
            raise InputError(f"{where}: {count:,} tokens are more than {name} of {limit:,}. Shorten the text.")
        self.routing.note_length(count)

    def require_finite(self, *values: Tensor) -> None:
        if values and not torch.cat([own.isfinite().all()[None] for own in values]).all():
            raise self.not_finite()

    def not_finite(self) -> NotFinite:
        cause = "Look for one in its weights, a hook or an edit, or for an edit that is too large."
        if self.network.dtype == torch.float16:
            cause = 'It probably overflows float16. Load it with dtype="float32" or "bfloat16".'
        return NotFinite(f"the model gave a value that is not finite. {cause}")

    @torch.no_grad()
    def passes(self, trees: Sequence[Tree], wanted: Wanted = ()) -> list[Pass]:
        route, places = self.route, locations_in(self.network, wanted)
        found = {tree: self.cache.get(tree, places) for tree in trees}
        self.cache.release()
        missing = [tree for tree, cached in found.items() if cached is None]
        made = dict(zip(missing, route.passes(missing, wanted), strict=True))
        self.require_finite(*(new.final for new in made.values()))
        for new in made.values():
            self.cache.put(new)
        return self.cache.hold([found[tree] or made[tree] for tree in trees])

    def usual_sites(self) -> list[str]:
        """None on whole passes, where a hook point that no one has asked for may not even work."""
        return list(USUAL_SITES) if self.route.name == "replay" else []

    def could_cache(self, tokens: int) -> bool:
        """Whether passes over so many tokens fit together. If not, they would only evict each other."""
        network = self.network
        width = sum(
            4 * network.d_model + 2 * np.prod(layer.shapes.get("k", network.d_model)) for layer in network.layers
        )
        return tokens * int(width) * network.dtype.itemsize <= self.cache.budget

    @torch.no_grad()
    def logprobs(
        self, texts: Sequence[Sequence[int]], starts: Sequence[int], words: Sequence[Sequence[int]] = ()
    ) -> list[list[float]]:
        """Give, for each text, the log-probability of every token from its start on. Nothing is cached."""
        entries = zip(texts, starts, words or [()] * len(texts), strict=True)
        return self._on_host(self.route.logprobs([Scored(ids, start, len(ids), own) for ids, start, own in entries]))

    @torch.no_grad()
    def predictions(
        self, texts: Sequence[Scored], sets: Sequence[Collection[int]]
    ) -> list[Float[np.ndarray, "token value"]]:
        """Give each scored token's log-probability, its prediction's entropy, and the chance there of each set."""
        marks = torch.zeros(self.network.d_vocab if sets else 0, len(sets), device="cpu")
        for column, tokens in enumerate(sets):
            marks[[token for token in tokens if token < len(marks)], column] = 1
        found = self._on_host(self.route.logprobs(texts, marks.to(self.network.device)))
        return [np.reshape(own, (-1, 2 + len(sets))) for own in found]

    def line_to(self, ids: Sequence[int], last: int) -> Tree:
        """What must be run to read a text up to a position. In a decoder, the later tokens cannot change that."""
        return Tree.line(ids if not self.network.is_causal else ids[: last + 1])

    @torch.no_grad()
    def cached_logprobs(self, passes: Sequence[Pass], picks: Sequence[Sequence[tuple[int, int]]]) -> list[list[float]]:
        """Give, for each pass, the log-probability of each (node, next token)."""
        return self._on_host(self.route.pick_logprobs(passes, picks))

    def _on_host(self, parts: Sequence[Tensor]) -> list[list[float]]:
        flat = torch.cat(list(parts)).cpu() if parts else torch.zeros(0)
        self.require_finite(flat)
        return [own.tolist() for own in flat.split([len(part) for part in parts])] if parts else []

    @torch.no_grad()
    def measure(self, groups: Sequence[Cells]) -> Float[np.ndarray, " cell"]:
        """The metric of each group's cells, end to end. They come to the host in one transfer."""
        cells, values = zip(*self.route.measure(Plan(groups, self.network.n_layers)), strict=True)
        self.require_finite(found := torch.cat(values).cpu())
        return found.numpy().astype(float)[np.argsort(np.concatenate(cells))]

    @torch.no_grad()
    def logits(self, base: Pass, reads: Sequence[int], edits: Sequence[Edit] = ()) -> Float[Tensor, "read vocab"]:
        return logits_of(self.route, self.network, [(base, reads, edits)])[0]

    @torch.enable_grad()
    def backpropagate(self, groups: Sequence[Cells], leaves: Sequence[Sequence[Tensor]]) -> Float[np.ndarray, " cell"]:
        """Add to each of `leaves[i]` the gradient of the metrics of `groups[i]`, and give those. No weight gets one."""
        if self._differentiable != self.version:
            self.network.require_gradients()
            self._differentiable = self.version
        plan = Plan(groups, self.network.n_layers)
        values = np.zeros(len(plan.group))
        for cells, found in self.route.measure(plan):
            self.require_finite(found)
            values[cells] = found.detach().cpu().numpy()
            inputs = [leaf for group in np.unique(plan.group[cells]) for leaf in leaves[group]]
            if found.requires_grad and inputs:
                found.sum().backward(inputs=inputs)
        return values
