"""Settings and fixtures of all tests. The folders mirror the package, and the modules beside this one are shared:

tiny, tiny_families, tiny_encoders    tiny random models, each in interp and in plain transformers
loops                               edits and scores done the slow way, with hooks on plain transformers
items, every_probe                  small stimuli, and a small result of every probe
simulated_devices, on_accelerator   two simulated accelerators, and every probe run on them
chromium                            a browser, for figures and the explorer
"""

import gc
import os
import subprocess
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Collect garbage seldom, and never look through the million objects that importing torch and transformers left."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="session", autouse=True)
def never_install():
    """Fail a test in which a library tries to install a package."""
    start = subprocess.Popen.__init__

    def checked_start(process, args, *rest, **options):
        words = args if isinstance(args, list | tuple) else str(args).split()
        if {"pip", "install"} <= {Path(str(word)).name for word in words}:
            pytest.fail(f"Something tried to install a package: {args}")
        start(process, args, *rest, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(subprocess.Popen, "__init__", checked_start)
        yield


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


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    cases_so_far = Counter()
    for item in items:
        if sampled := item.get_closest_marker("sampled"):
            if cases_so_far[item.function] % sampled.kwargs["every"]:
                item.add_marker("slow")
            cases_so_far[item.function] += 1
    # The real models go first, since a long test at the end would leave the other process idle.
    items.sort(key=lambda item: item.path.name != "test_reference.py")
