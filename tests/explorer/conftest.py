import pytest

from tests.explorer import chromium


@pytest.fixture(scope="module")
def browser():
    with chromium.launched() as browser:
        yield browser
