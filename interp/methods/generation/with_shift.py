"""What the results of steering share."""

import numpy as np

from interp.errors import InputError
from interp.results.arrays import BySite
from interp.results.base import Result
from interp.results.text import counted


class WithShift(Result):
    def _describe_inputs(self) -> list[str]:
        if not (source := self.provenance.shown.get("shift_from")):
            return super()._describe_inputs()
        pairs = counted(source["pairs"], "other pair")
        return [
            *super()._describe_inputs(),
            f'The difference to steer by came from {pairs}, starting with "{source["first"]}".',
        ]

    @property
    def shift(self) -> dict[str, np.ndarray]:
        """Give the vectors that were added, by site, before any scale and sign."""
        if not self.arrays:
            raise InputError('This result holds no shift. It is kept by steer and generate, with "shift" or Add.')
        return BySite({site: own.copy() for site, own in self.arrays.items()})
