"""Calls of the public API that write themselves down, so that the Python shown is the Python that ran."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import interp

Record = Mapping[str, Any]
OF_ONE_PAIR = ("attention", "logit_lens")


class Calls:
    """`calls("sweep", ...)` is `interp.sweep(model, pairs, ...)`, with arguments that are plain values."""

    def __init__(
        self, model: "interp.Model", records: Sequence[Record], progress: Callable[[float, int], None]
    ) -> None:
        self._model, self._records, self._progress = model, records, progress
        self._pairs = interp.read_pairs(list(records))
        self._lines: list[str] = []
        self._loading: dict[str, Any] = {}

    def __call__(self, probe: str, *arguments: object, into: str = "result", **options: object) -> Any:
        name, pairs = ("pairs[0]", self._pairs[0]) if probe in OF_ONE_PAIR else ("pairs", self._pairs)
        self._lines.append(f"{into} = {_written(probe, ['model', name, *map(repr, arguments)], options)}")
        if probe == "tokens":
            return interp.tokens(self._model, pairs)
        result = getattr(interp, probe)(self._model, pairs, *arguments, **options, progress=self._progress)
        self._loading = {key: result.meta[key] for key in ("revision", "dtype", "bos", "chat")}
        return result

    def python(self) -> str:
        """A script that stands alone."""
        lines = [
            "import interp\n",
            f"model = {_written('load', [repr(self._model.name)], self._loading)}",
            "pairs = interp.read_pairs([",
            *(f"    {record!r}," for record in self._records),
            "])",
        ]
        return "\n".join([*lines, *self._lines, "print(result)"])


def _written(function: str, arguments: list[str], options: Mapping[str, object]) -> str:
    named = [f"{name}={value!r}" for name, value in options.items() if value is not None]
    return f"interp.{function}({', '.join([*arguments, *named])})"
