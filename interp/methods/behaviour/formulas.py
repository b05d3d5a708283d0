"""SyntaxGym's formulas, which are parsed and never run as code.

`(5;%a%) > (5;%b%)` predicts that region 5 is more surprising in the condition "a" than in "b".
"""

import operator
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from interp.errors import InputError

# Takes a region, or "*" for all of them, and a condition. Gives each item's surprisal there.
Lookup = Callable[[str, str], Float[np.ndarray, " item"]]
# A reference such as (5;%a%), with its region and condition captured; a number; or any other character.
TOKEN = re.compile(r"\(\s*([^;()\[\]]+?)\s*;\s*%([^%]*)%\s*\)|\d+\.?\d*|\.\d+|\S")
DEEPEST = 100


class _Precedence(NamedTuple):
    """Operators that bind equally tightly. They take and give either truth values or numbers."""

    operators: dict[str, Callable[[Any, Any], Any]]
    takes_truths: bool
    gives_truth: bool


# The loosest come first. `=` has SyntaxGym's tolerance.
LEVELS = [
    _Precedence({"&": np.logical_and, "|": np.logical_or}, True, True),
    _Precedence({"<": operator.lt, ">": operator.gt, "=": partial(np.isclose, rtol=1e-5, atol=1e-3)}, False, True),
    _Precedence({"+": operator.add, "-": operator.sub}, False, False),
]


def evaluate(formula: str, lookup: Lookup) -> Float[np.ndarray, " item"]:
    """Give 1 for each item for which the formula holds and 0 for the others, or NaN if a surprisal is missing."""
    parser = _Parser(formula, lookup)
    value, is_truth = parser.expression(0, 0)
    if parser.tokens or not is_truth or not parser.surprisals:
        raise parser.error("has more than one part" if parser.tokens else "compares no regions")
    return np.where(np.isnan(parser.surprisals).any(0), np.nan, value)


class _Parser:
    """Evaluates by recursive descent. Each step gives the items' values, and says whether they are truth values."""

    def __init__(self, formula: str, lookup: Lookup) -> None:
        self.formula, self.lookup = formula, lookup
        # The next token is last, so that it can be popped.
        self.tokens = list(TOKEN.finditer(formula))[::-1]
        self.surprisals: list[Float[np.ndarray, " item"]] = []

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
        while self._next() in operators:
            sign = self.tokens.pop()[0]
            other, other_is_truth = self.expression(level + 1, depth)
            if is_truth != takes_truths or other_is_truth != takes_truths:
                raise self.error(f"needs a {'comparison' if takes_truths else 'number'} on each side of {sign}")
            value, is_truth = operators[sign](value, other), gives_truth
        return value, is_truth

    def _operand(self, depth: int) -> tuple[Any, bool]:
        if depth > DEEPEST:
            raise self.error("is nested too deeply")
        text = self._next()
        if text in ("[", "("):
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
            self.surprisals.append(self.lookup(*self.tokens.pop().groups()))
            return self.surprisals[-1], False
        if not re.fullmatch(r"[0-9]+\.?[0-9]*|\.[0-9]+", text):
            raise self.error("lacks a region or a number")
        return float(self.tokens.pop()[0]), False
