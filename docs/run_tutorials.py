"""Run the manual's notebooks anew and store their outputs in place. This is `make tutorials`."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import nbformat
from nbclient import NotebookClient

# A reader who runs a notebook gets interactive figures. The stored ones are pictures, which need no scripts to be seen.
FIGURES_AS_PICTURES = """
import IPython.display, interp, plotly.graph_objects

def show_as_picture(figure):
    picture = IPython.display.Image(interp.save_figure(figure, "figure.png", width=720), width=720)
    IPython.display.display(picture)

plotly.graph_objects.Figure._ipython_display_ = show_as_picture
"""


def is_result(output: nbformat.NotebookNode) -> bool:
    """Download messages and progress bars are no results."""
    return output.get("name") != "stderr" and "application/vnd.jupyter.widget-view+json" not in output.get("data", {})


def run_in_place(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(FIGURES_AS_PICTURES))
    with TemporaryDirectory() as folder:
        NotebookClient(notebook, record_timing=False, coalesce_streams=True).execute(cwd=folder)
    del notebook.cells[0]
    notebook.metadata = {"kernelspec": notebook.metadata.kernelspec, "language_info": {"name": "python"}}
    for count, cell in enumerate((cell for cell in notebook.cells if cell.cell_type == "code"), start=1):
        cell.outputs = [output for output in cell.outputs if is_result(output)]
        for numbered in (cell, *cell.outputs):
            if "execution_count" in numbered:
                numbered.execution_count = count
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for path in sys.argv[1:] or sorted(Path(__file__).parent.glob("*/*.ipynb")):
        print(path)
        run_in_place(Path(path))
