"""Call the public API and record each call as code, so that the Python that a card shows is the Python that ran."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import interp
from interp.edits.alignment import Aligned
from interp.explorer.work_queue import ProgressReport
from interp.methods.inputs import as_pairs, runner_and_items
from interp.stimuli.items import Record

_TAKE_ONE_PAIR = ("attention", "logit_lens")


class Calls:
    """`calls("sweep", ...)` is `interp.sweep(model, pairs, ...)`, with arguments that are plain values."""

    def __init__(
        self,
        model: "interp.Model",
        records: Sequence[Record],
        progress: ProgressReport,
        bases: Mapping[int | None, Any],
    ) -> None:
        self.bases = bases
        self.model, self._records, self._progress = model, records, progress
        self._pairs = as_pairs(list(records))
        self._lines: list[str] = []
        self._load_options: dict[str, Any] = {}
        # The result of the last call.
        self.result: Any = None

    @cached_property
    def items(self) -> list[Aligned]:
        return self.aligned(self._records)

    def aligned(self, records: Sequence[Record]) -> list[Aligned]:
        return runner_and_items(self.model, list(records))[1]

    def __call__(self, probe: str, *arguments: object, into: str = "result", **options: object) -> Any:
        name, pairs = ("pairs[0]", self._pairs[0]) if probe in _TAKE_ONE_PAIR else ("pairs", self._pairs)
        self._lines.append(f"{into} = {_call_as_code(probe, ['model', name, *map(repr, arguments)], options)}")
        if probe == "tokens":
            return interp.tokens(self.model, pairs)
        result = getattr(interp, probe)(self.model, pairs, *arguments, **options, progress=self._progress)
        self._load_options = {key: result.meta[key] for key in ("revision", "dtype", "bos", "chat")}
        self.result = result
        return result

    def python(self) -> str:
        """Write the calls so far as a script that runs by itself."""
        lines = [
            "import interp\n",
            f"model = {_call_as_code('load', [repr(self.model.name)], self._load_options)}",
            "pairs = interp.read_pairs([",
            *(f"    {record!r}," for record in self._records),
            "])",
        ]
        if self.result.provenance.bases:
            lines.insert(2, "basis = ...  # the one that the explorer was given")
        if edits := self.result.provenance.edits:
            lines.insert(2, f"# The explored model was edited at {len(edits)} sites. Edit this one likewise.")
        return "\n".join([*lines, *self._lines, "print(result)"])


def _call_as_code(function: str, arguments: list[str], options: Mapping[str, object]) -> str:
    named = [
        f"{name}={name if name == 'basis' else repr(value)}" for name, value in options.items() if value is not None
    ]
    return f"interp.{function}({', '.join([*arguments, *named])})"
