"""The places inside a block that can be read or patched."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from interp.arguments import require_type
from interp.errors import InputError, require_choice, require_count

# In the order that a block computes them.
HOOKS = {
    "resid_pre": "hook_resid_pre",
    "q": "attn.hook_q",
    "k": "attn.hook_k",
    "v": "attn.hook_v",
    "pattern": "attn.hook_pattern",
    "head": "attn.hook_z",
    "attn_out": "hook_attn_out",
    "resid_mid": "hook_resid_mid",
    "neuron": "mlp.hook_post",
    "mlp_out": "hook_mlp_out",
    "resid_post": "hook_resid_post",
}
SITES = tuple(HOOKS)
NUMBER = re.compile(r"\d{1,9}")
WITH_UNITS = ("q", "k", "v", "pattern", "head", "neuron")

# Functions to apply, in order, at (site, layer). Each gets and returns an activation whose
# first axis is the token, and whose second is the unit at sites that have units.
Taps = Mapping[tuple[str, int], Sequence[Callable[[Tensor], Tensor]]]


def apply_taps(taps: Taps, site: str, layer: int, activation: Tensor) -> Tensor:
    for tap in taps.get((site, layer), ()):
        activation = tap(activation)
    return activation


def as_at(at: str | int) -> str | int:
    """A position is a number, also where it was typed as text."""
    return int(at) if not isinstance(at, str) or NUMBER.fullmatch(at) else at


@dataclass(frozen=True)
class Site:
    """One place in the model, such as `Site("head", layer=9, unit=9)`.

    Without a `unit`, a site that has units stands for all of them. `at` gives this site positions of
    its own, in place of those of the call that it is passed to.
    """

    name: str
    layer: int
    unit: int | None = None
    at: str | int | None = None

    def __post_init__(self) -> None:
        require_choice("site", self.name, SITES)
        require_count("layer", self.layer, least=0)
        object.__setattr__(self, "layer", int(self.layer))
        if self.unit is not None:
            if self.name not in WITH_UNITS:
                raise InputError(f"{self.name} has no units. These sites do: {', '.join(WITH_UNITS)}.")
            require_count("unit", self.unit, least=0)
            object.__setattr__(self, "unit", int(self.unit))
        require_type("at", self.at, str | int | None)
        if self.at is not None:
            object.__setattr__(self, "at", as_at(self.at))

    def __str__(self) -> str:
        unit = "" if self.unit is None else f".{self.unit}"
        return f"{self.name}.{self.layer}{unit}" + ("" if self.at is None else f"@{self.at}")

    @classmethod
    def parse(cls, site: "Site | str") -> "Site":
        """Read `NAME.LAYER[.UNIT][@AT]`, as `str(site)` writes it."""
        if isinstance(site, Site):
            return site
        place, _, at = str(site).partition("@")
        name, *numbers = place.split(".")
        if len(numbers) not in (1, 2) or not all(map(NUMBER.fullmatch, numbers)):
            raise InputError(f'"{site}" is not a site. Write NAME.LAYER or NAME.LAYER.UNIT, such as head.9.9.')
        unit = int(numbers[1]) if len(numbers) == 2 else None
        return cls(name, int(numbers[0]), unit, at or None)
