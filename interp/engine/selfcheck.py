"""Trials on real text, at a model's first use: whether replay gives what whole passes do, and each site what it is."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from interp.backend.network import Network
from interp.backend.tokenizer import Tokenizer
from interp.engine.batching import out_of_memory
from interp.engine.cells import ADD, Cells, Edit, Metric, Pass, Wanted
from interp.engine.plan import Plan
from interp.engine.route import Route
from interp.engine.trees import Tree, merged
from interp.errors import first_line

# Model-written. Special tokens would not do: some give activations so large that rounding swamps the rest.
TEXT = "When the shop closed, the two of them walked home along the river."
TOKENS, FORK, FIRST_EDITED = 10, 7, 3


@dataclass(frozen=True)
class Verdict:
    """Why a site cannot be used on each route, or None; and how far the routes' edited logits are apart."""

    replay: str | None
    plain: str | None
    distance: float | None = None


def logits_of(
    route: Route, network: Network, cells: Sequence[tuple[Pass, Sequence[int], Sequence[Edit]]]
) -> list[Float[Tensor, "read vocab"]]:
    """Give each pass's logits at some reads, under some edits."""
    seen: dict[int, Tensor] = {}

    def keeping(number: int) -> Callable[[Tensor], Tensor]:
        return lambda logits: seen.setdefault(number, logits[0])[:1, 0]

    groups = [
        Cells(base, Metric(reads, "vocabulary", keeping(number)), edits)
        for number, (base, reads, edits) in enumerate(cells)
    ]
    list(route.measure(Plan(groups, network.n_layers)))
    return [seen[number] for number in range(len(cells))]


class Trial:
    """One tree with two branches, as a prompt with two answers is."""

    def __init__(self, network: Network, tokenizer: Tokenizer, plain: Route) -> None:
        self.network, self.plain = network, plain
        ids = tokenizer.ids_of(TEXT)[: min(TOKENS, network.context)]
        self.tree, _ = merged([Tree.line(ids), Tree.line(ids[:FORK] + ids[1:3])])
        self.reads = list(range(FORK - 1, len(self.tree)))
        self.nodes = list(range(FIRST_EDITED, FORK))
        self._allowed: float | None = None

    def run(self, route: Route, wanted: Wanted) -> Pass:
        return route.passes([self.tree], wanted)[0]

    def _logits(self, route: Route, base: Pass, edits: Sequence[Sequence[Edit]]) -> Float[Tensor, "cell read vocab"]:
        logits = torch.stack(logits_of(route, self.network, [(base, self.reads, own) for own in edits]))
        return logits - logits.mean(-1, keepdim=True)

    def _moved(self, base: Pass, site: str, layer: int, by: int = 1) -> list[Edit]:
        """Some tokens get their neighbours' activations."""
        values = base[site, layer][self.nodes].roll(by, 0)
        return [
            Edit.in_one_cell(site, layer, self.nodes, values, keys=range(values.shape[-1]) if site == "pattern" else ())
        ]

    def _distance(self, found: Tensor, expected: Tensor) -> float:
        errors = (found - expected).abs().amax(-1)
        # Where rounding is coarse it now and then turns a router's choice, which moves one read far.
        return (errors.median(-1).values if self.network.is_coarse else errors).max().item()

    @property
    def allowed(self) -> float:
        """A few times what moving the embeddings in their last digit does to whole passes."""
        if self._allowed is None:
            base = self.run(self.plain, ())
            embeddings, nodes = base["resid_pre", 0], range(len(self.tree))
            nudges = (embeddings * self.network.jitter(seed).to(embeddings.device) for seed in range(2))
            logits = self._logits(
                self.plain,
                base,
                [[], *([Edit.in_one_cell("resid_pre", 0, nodes, own, operation=ADD)] for own in nudges)],
            )
            moved, spread = self._distance(logits[1:], logits[:1]), logits.abs().max().item()
            self._allowed = 4 * moved + spread * (4 * self.network.last_digit if self.network.is_coarse else 1e-4)
        return self._allowed

    def of_replay(self, replay: Route) -> float:
        """The distance between the routes, with cells that join at the first layer and at the last in one batch."""
        found = []
        for route in (replay, self.plain):
            base = self.run(route, ["resid_pre"])
            found.append(
                self._logits(
                    route, base, [[], *(self._moved(base, "resid_pre", own) for own in (0, self.network.n_layers - 1))]
                )
            )
        if not (distance := self._distance(*found)) <= self.allowed:
            raise NotImplementedError("replay and TransformerLens disagree on a trial text")
        return distance

    def of_site(self, site: str, replay: Route | None) -> Verdict:
        layers = self.network.layers_with(site)
        # One of each kind of block. The last layer, where replay leaves out most, is always among them.
        tried = sorted({layers[-1], *{self.network.layers[layer].kind: layer for layer in reversed(layers)}.values()})
        own, plain = (
            self._tried(route, site, tried) if route else "the model is not replayed" for route in (replay, self.plain)
        )
        if isinstance(own, str) or isinstance(plain, str):
            return Verdict(_problem(own), _problem(plain))
        if own[2] and not plain[2]:
            return Verdict(None, "an edit at its hook point has no effect")
        distance = self._distance(own[1], plain[1])
        apart = max(
            ((a.float() - b.float()).norm() / b.float().norm().clamp(min=1e-20)).item()
            for a, b in zip(own[0], plain[0], strict=True)
        )
        if distance > 2 * self.allowed or (apart > 0.02 and not self.network.is_coarse):
            problem = "replay and TransformerLens's hook point disagree on what it is"
            return Verdict(problem, problem, distance)
        return Verdict(None, None, distance)

    def _tried(self, route: Route, site: str, layers: Sequence[int]) -> tuple[list[Tensor], Tensor, bool] | str:
        """Give the site's activations, the logits after an edit in each layer, and whether any had an effect; or what
        failed.
        """
        try:
            base = self.run(route, [(site, layer) for layer in layers] if site in ("pattern", "expert") else [site])
            logits = self._logits(
                route, base, [self._moved(base, site, layer, by) for by in (0, 1) for layer in layers]
            )
        except Exception as error:  # A family that no one has tried may fail in any way, in code that is not ours.
            if out_of_memory(error):
                raise
            return first_line(error)
        same, moved = logits.chunk(2)
        # A value that is not a number is refused later, with the pair's name.
        return [base[site, layer] for layer in layers], moved, not (moved - same).abs().max() <= 1e-6 * same.abs().max()


def _problem(tried: tuple[list[Tensor], Tensor, bool] | str) -> str | None:
    return tried if isinstance(tried, str) else None if tried[2] else "an edit there has no effect"
