"""The rows of a user's own probe. They open without its code."""

from interp.results.base import Columns
from interp.results.means_result import MeansResult
from interp.results.text import and_list, counted, function_name


class RunProbeResult(MeansResult):
    @property
    def question(self) -> str:
        return f"What does the function {self._title} give?"

    @property
    def columns(self) -> Columns:
        return Columns(keys=tuple(self.arguments["by"]), values=tuple(self.arguments["values"]))

    @property
    def _title(self) -> str:
        return function_name(self.arguments["function"])

    def _describe_procedure(self) -> str:
        by = f", by {and_list(self.columns.keys)}" if self.columns.keys else ""
        return (
            f"The function {self._title} was called on {counted(self.arguments['chunk_size'], 'item')} at a time, and "
            f"gave {and_list(self.columns.values)}{by}. It decided what the model read."
        )
