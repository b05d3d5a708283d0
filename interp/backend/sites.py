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
# An encoder-decoder has more. Its encoder's sites have this before their names, and its decoder has cross-attention.
ENCODER = "encoder."
CROSS_SITES = ("cross_pattern", "cross_head", "cross_out")
ENCODER_DECODER_SITES = (*(ENCODER + name for name in SITES), *SITES[:9], *CROSS_SITES, *SITES[9:])
WITH_UNITS = (
    *(prefix + name for prefix in ("", ENCODER) for name, (has_units, _) in _KINDS.items() if has_units),
    *CROSS_SITES[:2],
)
HOOKS = {name: hook for name, (_, hook) in _KINDS.items() if hook}
NUMBER = re.compile(r"-?\d{1,9}")


def in_encoder(name: str) -> bool:
    """Whether a site, or a kind of site, lies in the encoder of an encoder-decoder."""
    return name.startswith(ENCODER)


def kind_of(name: str) -> str:
    """Give a kind of site without its "encoder."."""
    return name.removeprefix(ENCODER)


def is_pattern(name: str) -> bool:
    return name.endswith("pattern")


def is_large(name: str) -> bool:
    """Whether a site is so large that a pass keeps it only in the layers that are asked for."""
    return is_pattern(name) or name == "expert"


def name_and_numbers(site: str) -> tuple[str, list[str]]:
    """Split "head.9.6" into "head" and its layer and unit, and likewise "encoder.head.9.6"."""
    name, *numbers = kind_of(site).split(".")
    return (ENCODER + name if in_encoder(site) else name), numbers


def require_site_name(name: str) -> None:
    has_more = isinstance(name, str) and name.startswith(("encoder", "decoder", "cross"))
    require_choice("site", name, ENCODER_DECODER_SITES if has_more else SITES)


def as_at(at: str | int) -> str | int:
    """Turn a position that was typed as text, such as "-1", into a number. A name, such as "last", stays as it is."""
    return int(at) if not isinstance(at, str) or NUMBER.fullmatch(at) else at


@dataclass(frozen=True)
class Site:
    """One place in the model.

    Args:
        name, layer: the kind of site, such as "resid_post", "head" or "encoder.head", and its layer, from 0.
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
        require_site_name(self.name)
        require_count("layer", self.layer, least=0)
        object.__setattr__(self, "layer", int(self.layer))
        if self.basis is not None:
            if self.is_pattern:
                raise InputError("A pattern has no fixed size, so it has no basis.")
            # Imported here because it needs torch, which naming a site does not.
            from interp.backend.bases import as_basis

            object.__setattr__(self, "basis", as_basis(self.basis))
        if self.unit is not None:
            if self.name not in WITH_UNITS and self.basis is None:
                with_units = ", ".join(name for name in SITES if name in WITH_UNITS)
                raise InputError(f"{self.name} has no units. These sites do: {with_units}; or give a basis.")
            require_count("unit", self.unit, least=0)
            object.__setattr__(self, "unit", int(self.unit))
        for name in ("at", "keys"):
            positions = getattr(self, name)
            if positions is not None:
                require_type(name, positions, str | int | None)
                object.__setattr__(self, name, as_at(positions))
        if self.keys is not None and not self.is_pattern:
            raise InputError(f'{self.name} has no keys. Only the site "pattern" does.')

    @property
    def is_pattern(self) -> bool:
        """Whether it holds attention weights, and so has keys."""
        return is_pattern(self.name)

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
        name, numbers = name_and_numbers(keys[1] if keys else before_at)
        if kind_of(name) == "embed" and not numbers:
            numbers = ["0"]
        if len(numbers) not in (1, 2) or not all(map(NUMBER.fullmatch, numbers)):
            raise InputError(f'"{site}" is not a site. Write NAME.LAYER or NAME.LAYER.UNIT, such as head.9.9.')
        unit = int(numbers[1]) if len(numbers) == 2 else None
        return cls(name, int(numbers[0]), unit, at or None, keys[2] if keys else None, basis)
