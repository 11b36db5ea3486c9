"""Fixtures that the tests of both blocks share."""

import pytest

from tileweave_testing.accuracy import BACKENDS
from tileweave_testing.memory import empty_is_nan


@pytest.fixture
def nan_memory():
    with empty_is_nan():
        yield


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param
