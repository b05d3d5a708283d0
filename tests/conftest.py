import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def _never_install(event, arguments):
    if event == "subprocess.Popen" and {"pip", "install"} <= {Path(str(word)).name for word in arguments[1]}:
        pytest.fail(f"Something tried to install a package: {arguments[1]}")


sys.addaudithook(_never_install)


@pytest.fixture(scope="session")
def shared():
    """The folder of outside data and reference values, beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        if os.environ.get("CI"):
            pytest.fail(f"CI needs the outside data in {folder}")
        pytest.skip("needs the outside data and reference values in ../shared")
    return folder


@pytest.fixture
def data_dir(shared, monkeypatch):
    """Named data sets are read from the shared folder, not downloaded."""
    monkeypatch.setenv("INTERP_DATA_DIR", str(shared / "data"))
    return shared / "data"


def pytest_collection_modifyitems(items):
    """The real models go first, so that a second process does all the rest meanwhile."""
    items.sort(key=lambda item: item.path.name != "test_reference.py")
