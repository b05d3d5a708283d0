"""SyntaxGym's formulas, which predict how the regions' surprisals compare.

`(5;%a%) > (5;%b%)` predicts that region 5 is more surprising in the condition "a" than in "b".
"""

import operator
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from jaxtyping import Float

from interp.errors import InputError

# A formula's lookup takes a region, or "*" for all of them, and a condition. It gives each item's surprisal there.
Lookup = Callable[[str, str], Float[np.ndarray, " item"]]
# A reference such as (5;%a%), with its region and condition captured; a number; or any other character.
FORMULA_TOKEN = re.compile(r"\(\s*([^;()\[\]]+?)\s*;\s*%([^%]*)%\s*\)|\d+\.?\d*|\.\d+|\S")
DEEPEST_NESTING = 100
# The operators by how tightly they bind, the loosest first. `=` has SyntaxGym's tolerance.
PRECEDENCE: list[dict[str, Callable[[Any, Any], Any]]] = [
    {"&": np.logical_and, "|": np.logical_or},
    {"<": operator.lt, ">": operator.gt, "=": partial(np.isclose, rtol=1e-5, atol=1e-3)},
    {"+": operator.add, "-": operator.sub},
]


def evaluate_formula(formula: str, lookup: Lookup) -> Float[np.ndarray, " item"]:
    """Give 1 for each item for which the formula holds and 0 for the others, or NaN if a surprisal is missing."""
    parser = _Parser(formula, lookup)
    value = parser.expression(0, 0)
    if parser.tokens or not _is_truth(value) or not parser.surprisals:
        raise parser.error("has more than one part" if parser.tokens else "compares no regions")
    return np.where(np.isnan(parser.surprisals).any(0), np.nan, value)


def _is_truth(value: Any) -> bool:
    return np.asarray(value).dtype == bool


class _Parser:
    """Evaluates a formula by recursive descent, never as code. Each step gives the items' numbers or truth values."""

    def __init__(self, formula: str, lookup: Lookup) -> None:
        self.formula, self.lookup = formula, lookup
        # The next token is last, so that it can be popped.
        self.tokens = list(FORMULA_TOKEN.finditer(formula))[::-1]
        self.surprisals: list[Float[np.ndarray, " item"]] = []

    def error(self, problem: str) -> InputError:
        place = f" at character {self.tokens[-1].start() + 1}" if self.tokens else ""
        return InputError(
            f'The formula "{self.formula[:200]}" {problem}{place}. Write it like (5;%a%) > (5;%b%), '
            "with + - < > = & | and square brackets."
        )

    def _take(self, *choices: str) -> str | None:
        """Use up the next token if it is one of the choices."""
        return self.tokens.pop()[0] if self.tokens and self.tokens[-1][0] in choices else None

    def expression(self, level: int, depth: int) -> Any:
        if level == len(PRECEDENCE):
            return self._operand(depth)
        value = self.expression(level + 1, depth)
        while sign := self._take(*PRECEDENCE[level]):
            other, takes_truths = self.expression(level + 1, depth), sign in "&|"
            if _is_truth(value) != takes_truths or _is_truth(other) != takes_truths:
                raise self.error(f"needs a {'comparison' if takes_truths else 'number'} on each side of {sign}")
            value = PRECEDENCE[level][sign](value, other)
        return value

    def _operand(self, depth: int) -> Any:
        if depth > DEEPEST_NESTING:
            raise self.error("is nested too deeply")
        if bracket := self._take("[", "("):
            inner = self.expression(0, depth + 1)
            if not self._take("]" if bracket == "[" else ")"):
                raise self.error("does not close a bracket")
            return inner
        if self._take("-"):
            value = self._operand(depth + 1)
            if _is_truth(value):
                raise self.error("needs a number after -")
            return -value
        if self.tokens and self.tokens[-1][1]:
            self.surprisals.append(self.lookup(*self.tokens.pop().groups()))
            return self.surprisals[-1]
        if not self.tokens or not re.fullmatch(r"[0-9]+\.?[0-9]*|\.[0-9]+", self.tokens[-1][0]):
            raise self.error("lacks a region or a number")
        return float(self.tokens.pop()[0])
