"""Checks on a real sentence, at a model's first use: whether replay gives what whole passes give, and whether an edit
at each site has an effect, and the same one on both routes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from interp.backend.network import Network
from interp.backend.tokenizer import Tokenizer
from interp.engine.batching import out_of_memory
from interp.engine.cells import ADD, Edit, Pass, Wanted
from interp.engine.route import Route
from interp.engine.trees import Tree, merged
from interp.errors import first_line

# Model-written. Special tokens would not do: some give activations so large that rounding swamps the rest.
TEXT = "When the shop closed, the two of them walked home along the river."
# The text is cut to N_TOKENS, and a second branch leaves it at FORK. The tokens from FIRST_EDITED to there are edited.
N_TOKENS, FORK, FIRST_EDITED = 10, 7, 3


@dataclass(frozen=True)
class Verdict:
    """Why a site cannot be used on each route, or None if it can; and how far apart the routes' edited logits are."""

    replay: str | None
    plain: str | None
    distance: float | None = None


class _Attempt(NamedTuple):
    """What one route gave for a site, in each of the layers that were tried."""

    problem: str | None
    activations: Sequence[Tensor] = ()
    edited_logits: Tensor | None = None


class SelfCheck:
    """It runs one tree with two branches, as a prompt with two answers is."""

    def __init__(self, network: Network, tokenizer: Tokenizer, whole: Route) -> None:
        self.network, self.whole = network, whole
        ids = tokenizer.ids_of(TEXT)[: min(N_TOKENS, network.context)]
        self.tree, _ = merged([Tree.line(ids), Tree.line(ids[:FORK] + ids[1:3])])

    def run(self, route: Route, wanted: Wanted) -> Pass:
        return route.passes([self.tree], wanted)[0]

    def _logits(self, route: Route, base: Pass, edits: Sequence[Sequence[Edit]]) -> Float[Tensor, "cell read vocab"]:
        logits = torch.stack(route.logits(base, range(FORK - 1, len(self.tree)), edits))
        return logits - logits.mean(-1, keepdim=True)

    def _rolled(self, base: Pass, site: str, layer: int, by: int = 1) -> list[Edit]:
        """Make an edit that gives some tokens their neighbours' activations, or with `by=0` their own."""
        nodes = list(range(FIRST_EDITED, FORK))
        values = base[site, layer][nodes].roll(by, 0)
        return [Edit.in_one_cell(site, layer, nodes, values, keys=range(values.shape[-1]) if site == "pattern" else ())]

    def _distance(self, logits: Tensor, expected: Tensor) -> float:
        errors = (logits - expected).abs().amax(-1)
        # Coarse rounding sometimes turns a router's choice, which moves one read far.
        return (errors.median(-1).values if self.network.is_coarse else errors).max().item()

    @cached_property
    def tolerance(self) -> float:
        """A few times as much as the logits of whole passes move when the embeddings move in their last digit."""
        base = self.run(self.whole, ())
        embeddings, nodes = base["resid_pre", 0], range(len(self.tree))
        nudges = [embeddings * self.network.jitter(seed).to(embeddings.device) for seed in range(2)]
        edits = [[Edit.in_one_cell("resid_pre", 0, nodes, nudge, operation=ADD)] for nudge in nudges]
        logits = self._logits(self.whole, base, [[], *edits])
        share_of_size = 4 * self.network.last_digit if self.network.is_coarse else 1e-4
        return 4 * self._distance(logits[1:], logits[:1]) + share_of_size * logits.abs().max().item()

    def compare_routes(self, replay: Route) -> float:
        """Return the distance between the routes, with cells that join at the first and the last layer in one batch."""
        logits = []
        for route in (replay, self.whole):
            base = self.run(route, ["resid_pre"])
            edits = [self._rolled(base, "resid_pre", layer) for layer in (0, self.network.n_layers - 1)]
            logits.append(self._logits(route, base, [[], *edits]))
        distance = self._distance(*logits)
        # Written so that a distance that is not a number fails.
        if not distance <= self.tolerance:
            raise NotImplementedError("replay and TransformerLens disagree on a trial text")
        return distance

    def try_site(self, site: str, replay: Route | None) -> Verdict:
        layers = self.network.layers_with(site)
        # The first block of each kind is tried, and the last layer, where replay leaves out most.
        first_of_kind = {self.network.layers[layer].kind: layer for layer in reversed(layers)}
        layers = sorted({*first_of_kind.values(), layers[-1]})
        replayed = self._attempt(replay, site, layers) if replay else _Attempt("the model is not replayed")
        whole = self._attempt(self.whole, site, layers)
        if replayed.edited_logits is None or whole.edited_logits is None:
            return Verdict(replayed.problem, whole.problem)
        if whole.problem and not replayed.problem:
            return Verdict(None, "an edit at its hook point has no effect")
        distance = self._distance(replayed.edited_logits, whole.edited_logits)
        activation_error = max(map(_relative_error, replayed.activations, whole.activations))
        if distance > 2 * self.tolerance or (activation_error > 0.02 and not self.network.is_coarse):
            problem = "replay and TransformerLens's hook point disagree on what it is"
            return Verdict(problem, problem, distance)
        return Verdict(None, None, distance)

    def _attempt(self, route: Route, site: str, layers: Sequence[int]) -> _Attempt:
        try:
            # These two sites are large, so they are kept only in the layers that are tried.
            base = self.run(route, [(site, layer) for layer in layers] if site in ("pattern", "expert") else [site])
            edits = [self._rolled(base, site, layer, by) for by in (0, 1) for layer in layers]
            unchanged, edited = self._logits(route, base, edits).chunk(2)
        except Exception as error:  # A family that no one has tried may fail in any way, in code that is not ours.
            if out_of_memory(error):
                raise
            return _Attempt(first_line(error))
        # A value that is not a number counts as an effect here. It is refused later, with the pair's name.
        has_no_effect = (edited - unchanged).abs().max() <= 1e-6 * unchanged.abs().max()
        activations = [base[site, layer] for layer in layers]
        return _Attempt("an edit there has no effect" if has_no_effect else None, activations, edited)


def _relative_error(x: Tensor, expected: Tensor) -> float:
    return ((x.float() - expected.float()).norm() / expected.float().norm().clamp(min=1e-20)).item()
