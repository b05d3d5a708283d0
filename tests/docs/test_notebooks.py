"""Every notebook is stored with the outputs of a whole run, and runs from top to bottom on a tiny model."""

import json
import re
from pathlib import Path
from urllib.request import Request, urlopen

import pytest

from tests import tiny

nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
NOTEBOOKS = sorted(Path(__file__).parents[2].glob("docs/*/*.ipynb"))
# The family, the sizes, and a sentence of a finding that only a finished analysis prints.
SMALL = {
    "1_first_finding": ("gpt2", "", "held-out items"),
    "2_circuit": ("gpt2", "PAIRS, EDGES = 4, [30]", "attention"),
    "3_linguistic_study": ("gpt2", "ITEMS = 4", "difference"),
    "4_steering": ("llama", "LAYERS, TOKENS = [1], 2", "the share of texts"),
    "particles_in_small": ("llama", "PER_WORD, RESPONSES, MAX_TOKENS = 4, 2, 4", "tried on held-out items"),
    "polysemy_in_small": ("gpt2", "WORDS = 12", "AUC"),
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Cells run in one kernel, which so imports torch once."""
    client = nbclient.NotebookClient(nbformat.v4.new_notebook(), timeout=300, kernel_name="python3")

    def run(*sources):
        client.nb.cells = [nbformat.v4.new_code_cell(source) for source in ("%reset -f", *sources)]
        return [out for i, cell in enumerate(client.nb.cells) for out in client.execute_cell(cell, i).outputs]

    with client.setup_kernel(cwd=tmp_path_factory.mktemp("notebooks")):
        yield run


def code_cells(path):
    return [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]


def figures_shown(cells):
    return sum(bool(re.search(r"\.(\w*figure|graph)\([^()]*\)$", cell.source)) for cell in cells)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_is_stored_with_its_pictures_and_no_error(path):
    cells = code_cells(path)
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell.outputs]
    assert "error" not in {output.output_type for output in outputs}
    assert sum("image/png" in output.get("data", {}) for output in outputs) >= figures_shown(cells) > 0


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
@pytest.mark.slow
def test_a_notebook_runs_and_draws_its_figures(path, run):
    family, sizes, finding = SMALL[path.stem]
    parameters, *cells = code_cells(path)
    sources = [cell.source for cell in cells]
    outputs = run(parameters.source, f"MODEL = {str(tiny.folder(family))!r}\n{sizes}", *sources)
    figures = [out for out in outputs if "application/vnd.plotly.v1+json" in out.get("data", {})]
    assert len(figures) == figures_shown(cells)
    assert finding in "".join(out.get("text", "") for out in outputs)


@pytest.mark.slow
def test_the_explorer_shows_inline_and_a_cell_run_again_takes_over_its_port(run):
    pytest.importorskip("dash")
    load = f"import interp\nmodel = interp.load({str(tiny.folder())!r})"
    frame = run(load, "interp.explore(model, port=0)")[-1].data["text/html"]
    port = re.search(r'src="http://127.0.0.1:(\d+)/', frame)[1]
    frame = run(load, f"interp.explore(model, interp.datasets.ioi(), port={port})")[-1].data["text/html"]
    url, query = re.search(rf'src="(http://127.0.0.1:{port}/)(\?token=\w+)"', frame).groups()
    address = {"id": "address", "property": "hash", "value": ""}
    page = {"output": "root.children", "outputs": {"id": "root", "property": "children"}, "inputs": [address]}
    as_json = {"Content-Type": "application/json"}
    assert (
        b"ioi_00" in urlopen(Request(f"{url}_dash-update-component{query}", json.dumps(page).encode(), as_json)).read()
    )
