"""Which route a call takes and why, and which sites can be trusted on it."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from interp.backend.network import Network
from interp.backend.sites import Site
from interp.backend.tokenizer import Tokenizer
from interp.backend.wiring import TRACED, Wiring
from interp.engine.batching import out_of_memory
from interp.engine.replay import Replay
from interp.engine.route import Route
from interp.engine.selfcheck import SelfCheck, Verdict
from interp.engine.whole import Whole
from interp.errors import InputError, first_line, warn

# An edit of these sites changes what a head or an MLP adds to the residual stream, which still is the sum of them all.
INSIDE_A_SENDER = ("head", "neuron", "router", "expert", "mlp_out")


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
            self.whole = Whole(self.network, fast=self.engine != "plain")
            self._check: SelfCheck | None = None
            self._replay: Replay | str | None = None
            self._wiring: Wiring | None = None
            # How far replay's logits were from those of whole passes in the check.
            self.distance: float | None = None
        self.whole.new_call()
        self._why_not_this_call: str | None = None
        self._sites_only_on_replay: list[str] = []

    @contextmanager
    def _checking(self) -> Iterator[SelfCheck]:
        with torch.inference_mode(False), torch.no_grad(), self.network.unhooked():
            self._check = self._check or SelfCheck(self.network, self.tokenizer, Whole(self.network))
            with warnings.catch_warnings():
                # TransformerLens warns of a hook that has no effect, which is what the check is there to find.
                warnings.filterwarnings("ignore", "A hook on ", module="transformer_lens")
                yield self._check

    @property
    def replay(self) -> Replay | str:
        """The replay route, or the reason why the model cannot be replayed."""
        if not self.network.is_causal:
            return "every token sees all others"
        if self.engine == "plain":
            return 'it was loaded with engine="plain"'
        if self.network.is_hooked:
            return "the model has hooks of its own, which may count on whole texts"
        if self._replay is None:
            self._replay = self._checked_replay()
        return self._replay

    def _checked_replay(self) -> Replay | str:
        with self._checking() as check:
            try:
                replay = Replay(self.network)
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
        if isinstance(replay, Replay):
            return replay
        if self.engine == "replay":
            raise InputError(f'This model cannot be replayed: {replay}. Use engine="auto".')
        if self.engine == "auto" and self.network.is_causal and replay not in self._warned:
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
        replay = self.replay if isinstance(self.replay, Replay) else None
        key = site, replay is None
        if key not in self._verdicts:
            with self._checking() as check:
                self._verdicts[key] = check.try_site(site, replay)
        return self._verdicts[key]

    def require(self, site: Site) -> None:
        """Refuse a site that is absent or fails its check. If it works only on whole passes, this call takes those."""
        self.network.require(site)
        if not self.network.is_causal:
            # The check tries edits, and a masked model is only read.
            return
        verdict = self.verdict(site.name)
        if verdict.replay is None and self._why_not_this_call is None:
            if verdict.plain is not None:
                self._sites_only_on_replay.append(site.name)
            return
        for name in (site.name, *self._sites_only_on_replay):
            if problem := self.verdict(name).plain:
                raise InputError(f'The site "{name}" cannot be used on this model\'s whole passes: {problem}.')
        if isinstance(self.replay, Replay) and self._why_not_this_call is None:
            self._why_not_this_call = f'the site "{site.name}" fails on replay: {verdict.replay}'

    def wiring(self, purpose: str) -> Wiring:
        """Return how the heads and MLPs add up in the residual stream. `purpose` starts the message if they do not."""
        try:
            if self.network.is_hooked:
                raise NotImplementedError("it has hooks of its own")
            if self.network.in_compatibility_mode:
                raise NotImplementedError("the bridge is in compatibility mode")
            for edit in self.network.standing:
                if edit.site.name not in INSIDE_A_SENDER:
                    raise NotImplementedError(f"with {edit.site.name} edited, its heads and MLPs no longer add up")
            if self._wiring is None:
                route = self.route
                with self._checking() as check:
                    self._wiring = Wiring(self.network, check.run(route, TRACED).activations)
        except NotImplementedError as reason:
            raise InputError(f"{purpose} is not available for this model: {reason}.") from None
        return self._wiring
