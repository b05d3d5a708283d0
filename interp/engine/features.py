"""Reading and editing a site through its basis."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from jaxtyping import Float
from torch import Tensor

from interp.backend.bases import Basis, Subspace
from interp.backend.sites import Site
from interp.engine.cells import Activations, Change


class Part(NamedTuple):
    """What is done to one feature, or to all. Its fields are those of `Edit`."""

    unit: int | None
    add: bool
    change: Change | None


def sides_of(activations: Activations, site: Site, rows: Sequence[int] | slice) -> tuple[Tensor, Tensor | None]:
    """Some rows of a site's own activations, and of those that its basis reads."""
    chosen = rows if isinstance(rows, slice) else list(rows)
    reads = site.basis and site.basis.reads
    return activations[site.name][site.layer][chosen], activations[reads][site.layer][chosen] if reads else None


def read(activations: Activations, site: Site, rows: Sequence[int] | slice = slice(None)) -> Float[Tensor, "row ..."]:
    """Give a site's activations with every unit, or with a basis all its features."""
    site_rows, inputs = sides_of(activations, site, rows)
    if site.basis is None:
        return site_rows
    return site.basis.encode(site_rows, inputs) if len(site_rows) else site_rows.new_zeros(0, site.basis.size).float()


def through(basis: Basis, parts: Sequence[Part]) -> Change:
    """x + decode(new) − decode(old). Its values are those of the parts, side by side."""
    is_joint = any(part.change and part.change.takes == "cell" for part in parts)
    return Change(
        partial(_edited, basis, parts),
        "cell" if is_joint else "any" if isinstance(basis, Subspace) else "some",
        basis.reads,
    )


def _edited(basis: Basis, parts: Sequence[Part], site_rows: Tensor, values: Tensor) -> Tensor:
    widths = [basis.size if part.unit is None else 1 for part in parts]
    *given, inputs = values.split([*widths, values.shape[1] - sum(widths)], dim=1)
    old = basis.encode(site_rows, inputs)
    new = old.clone()
    for (unit, add, change), value in zip(parts, given, strict=True):
        chosen, value = (slice(None), value) if unit is None else (unit, value[:, 0])
        now = new[:, chosen].clone()
        new[:, chosen] = change.function(now, value) if change else now + value if add else value
    return site_rows + basis.shift(site_rows, inputs, old, new)
