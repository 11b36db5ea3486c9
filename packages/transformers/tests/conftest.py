import copy
import shutil
from functools import cache

import pytest
import torch

from tileweave_testing.adapters import watch_calls, watch_log
from tileweave_testing.quantised_checkpoints import write_checkpoint
from tileweave_transformers import from_pretrained


@pytest.fixture
def calls():
    with watch_calls() as names:
        yield names


@pytest.fixture
def log():
    with watch_log() as lines:
        yield lines


@pytest.fixture(scope="session")
def _written(tmp_path_factory):
    @cache
    def write(kind):
        folder = tmp_path_factory.mktemp("checkpoint")
        return folder, write_checkpoint(folder, kind)

    return write


@pytest.fixture
def checkpoint(_written, tmp_path):
    """Gives a test its own copy of a quantised checkpoint, and of the expanded model."""

    def copy_of(kind):
        folder, expanded = _written(kind)
        return shutil.copytree(folder, tmp_path / kind), copy.deepcopy(expanded)

    return copy_of


@pytest.fixture
def pair(checkpoint):
    """Ours and stock in FP32. MXFP4's and FP4's values are the same in BF16."""

    def load(kind="mxfp4", **keywords):
        folder, expanded = checkpoint(kind)
        return from_pretrained(folder, dtype=torch.float32, **keywords), expanded.float()

    return load
