import pytest

from tileweave_testing.adapters import watch_calls, watch_log


@pytest.fixture
def calls():
    with watch_calls() as names:
        yield names


@pytest.fixture
def log():
    with watch_log() as lines:
        yield lines
