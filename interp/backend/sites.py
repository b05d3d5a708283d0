"""The activations inside a block that can be read or edited, and how users name them."""

import re
from dataclasses import dataclass
from typing import Any

from interp.arguments import require_type
from interp.errors import InputError, require_choice, require_count

# Each kind of site, in the order that a block computes them: whether it has units, and TransformerLens's hook point
# for it, if the block has one. Only layer 0 has "embed".
_KINDS = {
    "embed": (False, None),
    "resid_pre": (False, "hook_resid_pre"),
    "q": (True, "attn.hook_q"),
    "k": (True, "attn.hook_k"),
    "v": (True, "attn.hook_v"),
    "pattern": (True, "attn.hook_pattern"),
    "head": (True, "attn.hook_z"),
    "attn_out": (False, "hook_attn_out"),
    "resid_mid": (False, None),
    "router": (True, None),
    "expert": (True, None),
    "neuron": (True, "mlp.hook_post"),
    "mlp_out": (False, "hook_mlp_out"),
    "resid_post": (False, "hook_resid_post"),
}
SITES = tuple(_KINDS)
WITH_UNITS = tuple(name for name, (has_units, _) in _KINDS.items() if has_units)
HOOKS = {name: hook for name, (_, hook) in _KINDS.items() if hook}
NUMBER = re.compile(r"-?\d{1,9}")


def as_at(at: str | int) -> str | int:
    """Turn a position that was typed as text, such as "-1", into a number. A name, such as "last", stays as it is."""
    return int(at) if not isinstance(at, str) or NUMBER.fullmatch(at) else at


@dataclass(frozen=True)
class Site:
    """One place in the model.

    Args:
        name, layer: the kind of site, such as "resid_post" or "head", and its layer, from 0.
        unit: a head, a neuron, an expert or a feature. Without one, the site stands for all of them.
        at: positions of its own, in place of those of the call that it is passed to.
        keys: narrows a pattern to the weights on some tokens, which are named as in `at`.
        basis: an array `[rank, width]`, or anything with `encode` and `decode`. The site then stands for its features.
    Example:
        >>> str(interp.Site("head", layer=9, unit=6, at="last"))
        'head.9.6@last'
    """

    name: str
    layer: int
    unit: int | None = None
    at: str | int | None = None
    keys: str | int | None = None
    basis: Any = None

    def __post_init__(self) -> None:
        require_choice("site", self.name, SITES)
        require_count("layer", self.layer, least=0)
        object.__setattr__(self, "layer", int(self.layer))
        if self.basis is not None:
            if self.name == "pattern":
                raise InputError("A pattern has no fixed size, so it has no basis.")
            # Imported here because it needs torch, which naming a site does not.
            from interp.backend.bases import as_basis

            object.__setattr__(self, "basis", as_basis(self.basis))
        if self.unit is not None:
            if self.name not in WITH_UNITS and self.basis is None:
                raise InputError(f"{self.name} has no units. These sites do: {', '.join(WITH_UNITS)}; or give a basis.")
            require_count("unit", self.unit, least=0)
            object.__setattr__(self, "unit", int(self.unit))
        for name in ("at", "keys"):
            positions = getattr(self, name)
            if positions is not None:
                require_type(name, positions, str | int | None)
                object.__setattr__(self, name, as_at(positions))
        if self.keys is not None and self.name != "pattern":
            raise InputError(f'{self.name} has no keys. Only the site "pattern" does.')

    def __str__(self) -> str:
        unit = "" if self.unit is None else f".{self.unit}"
        keys = "" if self.keys is None else f"[{self.keys}]"
        at = "" if self.at is None else f"@{self.at}"
        return f"{self.name}.{self.layer}{unit}{keys}{at}"

    @classmethod
    def parse(cls, site: "Site | str", basis: Any = None) -> "Site":
        """Read a `site` such as `head.9`, `head.9.9@last` or `pattern.6[subject]@last`, and give it any `basis`."""
        if isinstance(site, Site):
            return site
        before_at, _, at = str(site).partition("@")
        keys = re.fullmatch(r"(.*?)\[(.+)\]", before_at)
        name, *numbers = (keys[1] if keys else before_at).split(".")
        if name == "embed" and not numbers:
            numbers = ["0"]
        if len(numbers) not in (1, 2) or not all(map(NUMBER.fullmatch, numbers)):
            raise InputError(f'"{site}" is not a site. Write NAME.LAYER or NAME.LAYER.UNIT, such as head.9.9.')
        unit = int(numbers[1]) if len(numbers) == 2 else None
        return cls(name, int(numbers[0]), unit, at or None, keys[2] if keys else None, basis)
