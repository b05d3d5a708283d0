import pytest

from tests import chromium


@pytest.fixture(scope="module")
def browser():
    with chromium.launched() as browser:
        yield browser
