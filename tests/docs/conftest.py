import os
from functools import cache

import pytest

import interp

load_once = cache(interp.load)


@pytest.fixture
def reader(tmp_path, monkeypatch):
    """A reader's empty folder. Each model that examples load by its name alone is loaded once for all of them."""

    def load(source, **options):
        return real_load(source, **options) if options or not isinstance(source, str) else load_once(source)

    real_load = interp.load
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("os.environ", dict(os.environ))
    monkeypatch.setattr(interp, "load", load, raising=False)
