"""Refusing a flag that takes one value and is given twice, where Typer would keep the last without a word."""

from collections import Counter
from typing import Any

from typer.core import TyperCommand

from interp.errors import InputError


class CommandRefusingRepeats(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        # The parser lists an option once for each time that it is given. It empties the list that it reads.
        _, _, given = self.make_parser(ctx).parse_args(args=list(args))
        for option, count in Counter(given).items():
            if count > 1 and not option.multiple and not option.is_eager:
                flag = " or ".join([*option.opts, *option.secondary_opts])
                raise InputError(
                    f"{flag} is given {count} times, but `interp {self.name}` takes it once. Keep one, or run the "
                    "command for each. `interp combine` sets saved results side by side."
                )
        return super().parse_args(ctx, args)
