"""The effect of each sender through its direct path to the receivers."""

from interp.methods.patching.sweep_result import SweepResult
from interp.results.text import and_list, listing


class PathResult(SweepResult):
    question = "Which parts matter through their direct path to the receivers?"

    def _edit_in_words(self, target: str, scale: float | None = None) -> str:
        receivers = and_list(self.arguments["receivers"], 4)
        return super()._edit_in_words(f"{target}, on its path to {receivers} alone,", scale)

    def _title(self) -> str:
        return f"Paths to {listing(self.arguments['receivers'], 4)} ({self._edit_in_title})"
