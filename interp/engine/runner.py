"""Everything that probes ask of a model, on whichever path suits it."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from interp.backend.network import Network
from interp.backend.stack import Stack
from interp.backend.tokenizer import Tokenizer
from interp.engine.cache import PassCache
from interp.engine.cells import Cell, Edit, Metric, Pass
from interp.engine.plain import Plain
from interp.engine.replay import Replay
from interp.engine.trees import Tree
from interp.errors import InputError, NotFinite, warn

# Kept by passes that are made for another purpose, so that the usual sweeps find them in the cache.
USUAL_SITES = ("resid_pre", "resid_post", "attn_out", "mlp_out", "head", "resid_mid")
MOST_TOKENS = 16_384


class Runner:
    def __init__(
        self, network: Network, tokenizer: Tokenizer, engine: str, cache_bytes: int, recipe: dict[str, Any] | None
    ) -> None:
        self.network = network
        self.tokenizer = tokenizer
        self.engine = engine
        self.cache = PassCache(cache_bytes)
        # The arguments of `load` that make this model again in another process.
        self.recipe = recipe
        self._route: Replay | Plain | None = None
        self._stamp = network.stamp()
        self._fingerprint: str | None = None
        self._checksum: str | None = None

    def notice_changes(self) -> None:
        """Forget all that was derived from the bridge, if the user has edited its weights or hooks."""
        self.tokenizer.new_call()
        if (stamp := self.network.stamp()) != self._stamp:
            self._stamp = stamp
            self._route = None
            self.clear()

    def clear(self) -> None:
        """The fingerprint goes too, since an edit of the weights through `.data` shows in no stamp."""
        self.cache.clear()
        self._fingerprint = None

    @property
    def route(self) -> Replay | Plain:
        if self._route is None:
            self._route = Plain(self.network) if self.engine == "plain" else self._checked_replay()
        return self._route

    @torch.inference_mode(False)
    @torch.no_grad()
    def _checked_replay(self) -> Replay | Plain:
        plain = Plain(self.network)
        try:
            replay = Replay(self.network)
            expected, found = _trial(plain), _trial(replay)
            tolerance = 2e-3 if self.network.dtype == torch.float32 else 0.1
            if not (found - expected).abs().max() <= tolerance * expected.abs().max():
                raise NotImplementedError("replay and TransformerLens disagree on a trial text")
        except NotImplementedError as reason:
            if self.engine == "replay":
                raise InputError(f'This model cannot be replayed: {reason}. Use engine="auto".') from None
            warn(f"Using whole passes, which are slower, because {reason}.")
            return plain
        return replay

    def stack(self, purpose: str) -> Stack:
        """The blocks' parts, for methods that wire them up in another way."""
        if isinstance(self.route, Replay):
            return self.route.stack
        try:
            return Stack(self.network)
        except NotImplementedError as reason:
            raise InputError(f"{purpose} is not available for this model: {reason}.") from None

    @contextmanager
    def restoring_batches(self) -> Iterator[None]:
        """Batches that are halved in this block get their size back after it."""
        route, rows = self.route, self.route.rows
        try:
            yield
        finally:
            route.rows = rows

    def shrink(self) -> bool:
        """Free memory, and halve the batches. False if they can get no smaller."""
        self.cache.clear()
        torch.cuda.empty_cache()
        if self.route.rows == 1:
            return False
        self.route.rows //= 2
        return True

    def checksum(self) -> str:
        """Of every weight. It also finds an edit through `.data`, after which nothing cached is kept."""
        if (checksum := self.network.checksum()) != self._checksum:
            self.clear()
        self._checksum = checksum
        return checksum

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
        }

    def require_fits(self, count: int, where: str) -> None:
        limit = min(self.network.context, MOST_TOKENS)
        if count > limit:
            name = "the model's context" if limit == self.network.context else "the limit"
            raise InputError(f"{where}: {count:,} tokens are more than {name} of {limit:,}. Shorten the text.")

    def require_finite(self, *values: Tensor) -> None:
        if values and not torch.cat([own.isfinite().all()[None] for own in values]).all():
            raise self.not_finite()

    def not_finite(self) -> NotFinite:
        cause = "Look for one in its weights, a hook or an edit, or for an edit that is too large."
        if self.network.dtype == torch.float16:
            cause = 'It probably overflows float16. Load it with dtype="float32" or "bfloat16".'
        return NotFinite(f"the model gave a value that is not finite. {cause}")

    @torch.no_grad()
    def passes(self, trees: Sequence[Tree], sites: Collection[str] = ()) -> list[Pass]:
        found = {tree: self.cache.get(tree, sites) for tree in trees}
        missing = [tree for tree, cached in found.items() if cached is None]
        made = dict(zip(missing, self.route.passes(missing, sites), strict=True))
        self.require_finite(*(new.final for new in made.values()))
        for new in made.values():
            self.cache.put(new)
        return [found[tree] or made[tree] for tree in trees]

    def usual_sites(self) -> list[str]:
        return [site for site in USUAL_SITES if self.network.layers_with(site)]

    def could_cache(self, tokens: int) -> bool:
        """Whether passes over so many tokens fit together. If not, they would only evict each other."""
        network = self.network
        width = network.d_model * (5 + 2 * network.n_kv_heads / network.n_heads)
        return tokens * network.n_layers * width * network.dtype.itemsize <= self.cache.budget

    @torch.no_grad()
    def logprobs(self, texts: Sequence[Sequence[int]], starts: Sequence[int]) -> list[list[float]]:
        """For each text, the log-probability of every token from its start on. Nothing is cached."""
        found = self.route.logprobs(texts, starts)
        self.require_finite(*found)
        flat = iter(torch.cat(found).tolist() if found else [])
        return [[next(flat) for _ in range(len(part))] for part in found]

    @torch.no_grad()
    def cached_logprobs(self, passes: Sequence[Pass], picks: Sequence[Sequence[tuple[int, int]]]) -> list[list[float]]:
        """For each pass, the log-probability of each (node, next token)."""
        found = self.route.pick_logprobs(passes, picks)
        self.require_finite(*found)
        return [part.tolist() for part in found]

    @torch.no_grad()
    def measure(self, cells: Sequence[Cell]) -> list[float]:
        values = torch.empty(len(cells), device=self.network.device)
        for indices, found in self.route.measure(cells):
            values[indices] = found
        self.require_finite(values)
        return values.tolist()

    @torch.no_grad()
    def logits(self, base: Pass, reads: Sequence[int], edits: Sequence[Edit] = ()) -> Float[Tensor, "read vocab"]:
        return _logits(self.route, base, reads, edits)

    @torch.enable_grad()
    def backpropagate(self, cells: Sequence[Cell], leaves: Sequence[Sequence[Tensor]]) -> None:
        """Add to each of `leaves[i]` the gradient of the metric of `cells[i]`. No weight gets one."""
        self.network.require_gradients()
        for indices, found in self.route.measure(cells):
            self.require_finite(found)
            inputs = [leaf for index in indices for leaf in leaves[index]]
            if found.requires_grad and inputs:
                found.sum().backward(inputs=inputs)


def _logits(
    route: Replay | Plain, base: Pass, reads: Sequence[int], edits: Sequence[Edit]
) -> Float[Tensor, "read vocab"]:
    seen: list[Tensor] = []

    def keep(logits: Float[Tensor, "cell read vocab"]) -> Tensor:
        seen.append(logits[0])
        return logits[:, 0, 0]

    list(route.measure([Cell(base, Metric(reads, "vocabulary", keep), edits)]))
    return seen[0]


def _trial(route: Replay | Plain) -> Float[Tensor, "read vocab"]:
    """Centred logits of a few tokens, as they are and with one patch."""
    base = route.passes([Tree.line([3, 1, 4, 1, 5, 9])], ["resid_pre"])[0]
    edit = Edit("resid_pre", 0, None, [3], base["resid_pre", 0][2:3])
    logits = torch.cat([_logits(route, base, [4, 5], edits) for edits in ([], [edit])])
    return logits - logits.mean(-1, keepdim=True)
