"""SyntaxGym's formulas, which are parsed and never run as code."""

import operator
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float

from interp.errors import InputError

Values = Float[np.ndarray, " item"]
# Gives each item's surprisal in a region, or in all for "*", and a condition.
Lookup = Callable[[str, str], Values]
TOKEN = re.compile(r"\(\s*([^;()\[\]]+?)\s*;\s*%([^%]*)%\s*\)|\d+\.?\d*|\.\d+|\S")
DEEPEST = 100
# From the loosest on: the operators, whether they take truths, and whether they give one. `=` is as in SyntaxGym.
LEVELS: list[tuple[dict[str, Any], bool, bool]] = [
    ({"&": np.logical_and, "|": np.logical_or}, True, True),
    ({"<": operator.lt, ">": operator.gt, "=": lambda a, b: np.isclose(a, b, rtol=1e-5, atol=1e-3)}, False, True),
    ({"+": operator.add, "-": operator.sub}, False, False),
]


def verdicts(formula: str, lookup: Lookup) -> Values:
    """For each item, 1 where the formula holds and 0 where not; NaN where a value that it needs is missing."""
    parser = _Parser(formula, lookup)
    value, is_truth = parser.expression(0, 0)
    if parser.tokens or not is_truth or not parser.read:
        raise parser.error("has more than one part" if parser.tokens else "compares no regions")
    return np.where(np.isnan(parser.read).any(0), np.nan, value)


class _Parser:
    def __init__(self, formula: str, lookup: Lookup) -> None:
        self.formula, self.lookup = formula, lookup
        self.tokens = list(TOKEN.finditer(formula))[::-1]
        self.read: list[Values] = []

    def error(self, problem: str) -> InputError:
        place = f" at character {self.tokens[-1].start() + 1}" if self.tokens else ""
        return InputError(
            f'The formula "{self.formula[:200]}" {problem}{place}. Write it like (5;%a%) > (5;%b%), '
            "with + - < > = & | and square brackets."
        )

    def _next(self) -> str:
        return self.tokens[-1][0] if self.tokens else ""

    def expression(self, level: int, depth: int) -> tuple[Any, bool]:
        if level == len(LEVELS):
            return self._operand(depth)
        operators, takes_truths, gives_truth = LEVELS[level]
        value, is_truth = self.expression(level + 1, depth)
        while (sign := self._next()) in operators:
            self.tokens.pop()
            other, other_is_truth = self.expression(level + 1, depth)
            if is_truth != takes_truths or other_is_truth != takes_truths:
                raise self.error(f"needs a {'comparison' if takes_truths else 'number'} on each side of {sign}")
            value, is_truth = operators[sign](value, other), gives_truth
        return value, is_truth

    def _operand(self, depth: int) -> tuple[Any, bool]:
        if depth > DEEPEST:
            raise self.error("is nested too deeply")
        if (text := self._next()) in ("[", "("):
            self.tokens.pop()
            inner = self.expression(0, depth + 1)
            if self._next() != {"[": "]", "(": ")"}[text]:
                raise self.error("does not close a bracket")
            self.tokens.pop()
            return inner
        if text == "-":
            self.tokens.pop()
            value, is_truth = self._operand(depth + 1)
            if is_truth:
                raise self.error("needs a number after -")
            return -value, False
        if text and self.tokens[-1][1]:
            self.read.append(self.lookup(*self.tokens.pop().groups()))
            return self.read[-1], False
        if not re.fullmatch(r"[0-9]+\.?[0-9]*|\.[0-9]+", text):
            raise self.error("lacks a region or a number")
        return float(self.tokens.pop()[0]), False
