"""Which route a call takes and why, and which sites can be trusted on it.

At a model's first use, a `SelfCheck` on a real sentence finds whether replay gives what whole passes give, and whether
an edit at each site has an effect, and the same one on both routes.
"""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from interp.backend.encoders.network import EncoderNetwork
from interp.backend.encoders.wiring import TowerWiring
from interp.backend.network import Network
from interp.backend.relevance import Relevance
from interp.backend.sites import ENCODER, Site, in_encoder, is_large, is_pattern, kind_of
from interp.backend.taps import Taps
from interp.backend.tokenizer import Tokenizer
from interp.backend.wiring import TRACED, Wiring
from interp.engine.batching import out_of_memory
from interp.engine.cells import ADD, Edit, Pass, Wanted
from interp.engine.encoder_routes import EncoderPasses, EncoderReplay
from interp.engine.replay import Replay
from interp.engine.route import Route, RunRequest
from interp.engine.trees import Tree, merged
from interp.engine.whole import Whole
from interp.errors import InputError, first_line, warn

# Model-written. Special tokens would not do: some give activations so large that rounding swamps the rest.
TEXT = "When the shop closed, the two of them walked home along the river."
# The text is cut to N_TOKENS, and a second branch leaves it at FORK. The tokens from FIRST_EDITED to there are edited.
N_TOKENS, FORK, FIRST_EDITED = 10, 7, 3
# An edit of these sites changes what is added to the residual stream, which still is the sum of its parts.
INSIDE_A_SENDER = ("embed", "head", "neuron", "router", "expert", "mlp_out")


class Verdict(NamedTuple):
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
    """It runs one tree with two branches, as a prompt with two answers is. A masked model gets one text."""

    def __init__(self, network: Network, tokenizer: Tokenizer, whole: Route) -> None:
        self.network, self.whole = network, whole
        self._reference = "TransformerLens" if network.is_causal else "transformers"
        ids = tokenizer.ids_of(TEXT)[: min(N_TOKENS, network.context)]
        # The branches are equally long, so that whole passes run them in one batch.
        self.tree, _ = merged([Tree.line(ids), Tree.line(ids[:FORK] + ids[1 : 1 + N_TOKENS - FORK])])
        closed = ids + network.closing_of(ids)
        if network.kind == "masked":
            self.tree = Tree.line(closed)
        elif network.kind == "encoder-decoder":
            self.tree = replace(self.tree, tokens=(network.start[0], *self.tree.tokens[1:]), source=closed)

    def run(self, route: Route, wanted: Wanted) -> Pass:
        return route.passes([self.tree], wanted)[0]

    def run_with_taps(self, route: Route, taps: Taps) -> None:
        """Run the first branch alone, so that each tap is called once."""
        line = self.tree.up_to(self.tree.paths[0][-1])
        route.run([RunRequest(line, range(len(line)))], lambda batch: taps, read=None)

    def _logits(self, route: Route, base: Pass, edits: Sequence[Sequence[Edit]]) -> Float[Tensor, "cell read vocab"]:
        logits = torch.stack(route.logits(base, range(FORK - 1, len(self.tree)), edits))
        return logits - logits.mean(-1, keepdim=True)

    def _rolled(self, base: Pass, site: str, layer: int, by: int = 1) -> list[Edit]:
        """Make an edit that gives some tokens their neighbours' activations, or with `by=0` their own."""
        nodes = list(range(FIRST_EDITED, FORK))
        if in_encoder(site):
            # BART's cross-attention ignores the order of the encoder's vectors, so rotating them would change nothing.
            values = base[site, layer][FIRST_EDITED - by : FORK - by]
        else:
            values = base[site, layer][nodes].roll(by, 0)
        return [Edit.in_one_cell(site, layer, nodes, values, keys=range(values.shape[-1]) if is_pattern(site) else ())]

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
        logits, network = [], self.network
        prefixes = dict.fromkeys((network.text_prefix, ""))
        ends = [(f"{prefix}resid_pre", layer) for prefix in prefixes for layer in (0, network.last_layer(prefix))]
        for route in (replay, self.whole):
            base = self.run(route, [site for site, _ in ends])
            edits = [self._rolled(base, *location) for location in ends]
            logits.append(self._logits(route, base, [[], *edits]))
        distance = self._distance(*logits)
        # Written so that a distance that is not a number fails.
        if not distance <= self.tolerance:
            raise NotImplementedError(f"replay and {self._reference} disagree on a trial text")
        return distance

    def _layers_to_try(self, site: str) -> list[int]:
        """The first block of each kind is tried, and the last layer, where replay leaves out most."""
        layers = self.network.layers_with(site)
        first_of_kind = {self.network.layers[layer].kind: layer for layer in reversed(layers)}
        return sorted({*first_of_kind.values(), layers[-1]})

    def try_sites(self, sites: Sequence[str], replay: Route | None) -> list[Verdict]:
        """Try the sites in shared passes. If one of them makes a pass fail, that is held against them all."""
        replayed = self._attempt(replay, sites) if replay else [_Attempt("the model is not replayed")] * len(sites)
        return list(map(self._verdict, replayed, self._attempt(self.whole, sites)))

    def _verdict(self, replayed: _Attempt, whole: _Attempt) -> Verdict:
        if replayed.edited_logits is None or whole.edited_logits is None:
            return Verdict(replayed.problem, whole.problem)
        if whole.problem and not replayed.problem:
            return Verdict(None, "an edit at its hook point has no effect")
        distance = self._distance(replayed.edited_logits, whole.edited_logits)
        activation_error = max(map(_relative_error, replayed.activations, whole.activations))
        if distance > 2 * self.tolerance or (activation_error > 0.02 and not self.network.is_coarse):
            problem = f"replay and a hook of {self._reference} disagree on what it is"
            return Verdict(problem, problem, distance)
        return Verdict(None, None, distance)

    def _attempt(self, route: Route, sites: Sequence[str]) -> list[_Attempt]:
        tried = {site: self._layers_to_try(site) for site in sites}
        locations = [(site, layer) for site, layers in tried.items() for layer in layers]
        try:
            # Large sites are kept only in the layers that are tried.
            base = self.run(route, [(site, layer) if is_large(site) else site for site, layer in locations])
            # The first cell sets every site to its own activations, so that it has the rounding of their taps.
            to_their_own = [edit for location in locations for edit in self._rolled(base, *location, by=0)]
            logits = self._logits(
                route, base, [to_their_own, *(self._rolled(base, *location) for location in locations)]
            )
        except Exception as error:  # A family that no one has tried may fail in any way, in code that is not ours.
            if out_of_memory(error):
                raise
            return [_Attempt(first_line(error))] * len(sites)
        attempts = []
        for (site, layers), edited in zip(tried.items(), logits[1:].split(list(map(len, tried.values()))), strict=True):
            # A value that is not a number counts as an effect here. It is refused later, with the pair's name.
            has_no_effect = (edited - logits[0]).abs().max() <= 1e-6 * logits[0].abs().max()
            activations = [base[site, layer] for layer in layers]
            attempts.append(_Attempt("an edit there has no effect" if has_no_effect else None, activations, edited))
        return attempts


def _relative_error(x: Tensor, expected: Tensor) -> float:
    return ((x.float() - expected.float()).norm() / expected.float().norm().clamp(min=1e-20)).item()


def _whole_passes(network: Network) -> Route:
    return EncoderPasses(network) if isinstance(network, EncoderNetwork) else Whole(network)


class Routing:
    """`engine` is what the user asked for: "auto", "replay" or "plain"."""

    def __init__(self, network: Network, tokenizer: Tokenizer, engine: str) -> None:
        self.network, self.tokenizer, self.engine = network, tokenizer, engine
        self._warned: set[str] = set()
        self.new_call(rebuilt=True, changed=True)

    def new_call(self, rebuilt: bool, changed: bool) -> None:
        """Forget what no longer holds, given what `Network.notice_changes` has found."""
        if rebuilt:
            # What a site is depends on how the model is built, and not on its weights.
            self._verdicts: dict[tuple[str, bool], Verdict] = {}
        if changed:
            self.whole = _whole_passes(self.network)
            self._check: SelfCheck | None = None
            self._replay: Route | str | None = None
            self._wirings: dict[str, Wiring] = {}
            self._relevance: dict[Route, Relevance] = {}
            # How far replay's logits were from those of whole passes in the check.
            self.distance: float | None = None
        self.whole.new_call()
        self._why_not_this_call: str | None = None
        self._sites_only_on_replay: list[str] = []

    @contextmanager
    def _checking(self) -> Iterator[SelfCheck]:
        with torch.inference_mode(False), torch.no_grad(), self.network.unhooked():
            self._check = self._check or SelfCheck(self.network, self.tokenizer, _whole_passes(self.network))
            with warnings.catch_warnings():
                # TransformerLens warns of a hook that has no effect, which is what the check is there to find.
                warnings.filterwarnings("ignore", "A hook on ", module="transformer_lens")
                yield self._check

    @property
    def replay(self) -> Route | str:
        """The replay route, or the reason why the model cannot be replayed."""
        if self.engine == "plain":
            return 'it was loaded with engine="plain"'
        if self.network.is_hooked:
            return "the model has hooks of its own, which may count on whole texts"
        if self._replay is None:
            self._replay = self._checked_replay()
        return self._replay

    def _checked_replay(self) -> Route | str:
        with self._checking() as check:
            try:
                network = self.network
                replay = EncoderReplay(network) if isinstance(network, EncoderNetwork) else Replay(network)
                self.distance = check.compare_routes(replay)
            except NotImplementedError as reason:
                return str(reason)
            except Exception as error:  # A family that no one has tried may fail in any way, in code that is not ours.
                if out_of_memory(error):
                    raise
                return f"its layers do not run on flat rows ({type(error).__name__}: {first_line(error)[:100]})"
        return replay

    @property
    def route(self) -> Route:
        replay = self._why_not_this_call or self.replay
        if isinstance(replay, Route):
            return replay
        if self.engine == "replay":
            raise InputError(f'This model cannot be replayed: {replay}. Use engine="auto".')
        if self.engine == "auto" and replay not in self._warned:
            self._warned.add(replay)
            warn(f"Using whole passes, which are slower, because {replay}.")
        return self.whole

    def note_length(self, tokens: int) -> None:
        """Send this call to whole passes if a text is too long for replay."""
        replay = self.replay
        if isinstance(replay, Replay) and tokens > replay.stack.longest:
            self._why_not_this_call = (
                f"beyond {replay.stack.longest:,} tokens its positions depend on the text's length"
            )

    def verdict(self, site: str) -> Verdict:
        replay = self.replay if isinstance(self.replay, Route) else None
        key = site, replay is None
        if key not in self._verdicts:
            with self._checking() as check:
                self._verdicts[key] = check.try_sites([site], replay)[0]
        return self._verdicts[key]

    def try_together(self, sites: Iterable[str]) -> None:
        """Check these kinds of site at once, which is quicker than `require` is with one after another.

        Only a verdict that is wholly good is kept. Any other may be another site's fault, and is left to `require`.
        """
        replay = self.replay if isinstance(self.replay, Route) else None
        untried = [site for site in dict.fromkeys(sites) if (site, replay is None) not in self._verdicts]
        untried = list(filter(self.network.layers_with, untried))
        if len(untried) < 2:
            return
        with self._checking() as check:
            for site, verdict in zip(untried, check.try_sites(untried, replay), strict=True):
                if verdict.plain is None and (verdict.replay is None or replay is None):
                    self._verdicts[site, replay is None] = verdict

    def require(self, site: Site) -> None:
        """Refuse a site that is absent or fails its check. If it works only on whole passes, this call takes those."""
        self.network.require(site)
        verdict = self.verdict(site.name)
        if verdict.replay is None and self._why_not_this_call is None:
            if verdict.plain is not None:
                self._sites_only_on_replay.append(site.name)
            return
        for name in (site.name, *self._sites_only_on_replay):
            if problem := self.verdict(name).plain:
                raise InputError(f'The site "{name}" cannot be used on this model\'s whole passes: {problem}.')
        if isinstance(self.replay, Route) and self._why_not_this_call is None:
            self._why_not_this_call = f'the site "{site.name}" fails on replay: {verdict.replay}'

    def relevance(self) -> Relevance:
        """Return the rules of relevance on the route of this call, or refuse a model that they do not cover."""
        route = self.route
        if route not in self._relevance:
            self.network.require_gradients()
            with self._checking() as check:
                self._relevance[route] = Relevance(self.network, partial(check.run_with_taps, route))
        return self._relevance[route]

    def wiring(self, purpose: str, site: str = "") -> Wiring:
        """Return how the heads and MLPs add up in the residual stream. `purpose` starts the message if they do not.

        An encoder-decoder has two streams, and this is that of the `site`: by default the decoder's.
        """
        network, prefix = self.network, ENCODER if in_encoder(site) else ""
        try:
            if self.network.is_hooked:
                raise NotImplementedError("it has hooks of its own")
            if self.network.in_compatibility_mode:
                raise NotImplementedError("the bridge is in compatibility mode")
            for edit in self.network.standing:
                if kind_of(edit.site.name) not in (*INSIDE_A_SENDER, "cross_head"):
                    raise NotImplementedError(
                        f"its {edit.site.name} is edited, and edges cannot be traced through that edit. Only these "
                        f"sites may be edited: {', '.join(INSIDE_A_SENDER)}"
                    )
            if prefix not in self._wirings:
                route = self.route
                with self._checking() as check:
                    run = check.run(route, [prefix + site for site in TRACED]).activations
                    if isinstance(network, EncoderNetwork):
                        self._wirings[prefix] = TowerWiring(network, run, prefix)
                    else:
                        self._wirings[prefix] = Wiring(network, run)
        except NotImplementedError as reason:
            raise InputError(f"{purpose} is not available for this model: {reason}.") from None
        return self._wirings[prefix]
