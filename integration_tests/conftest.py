"""Fixtures that several files share."""

import tarfile
from pathlib import Path

import pytest


@pytest.fixture
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture
def released(tmp_path):
    """Runs of the first release at ep 2 and tp 2, without DeepSpeed's optimizer files."""
    with tarfile.open(Path(__file__).parent / "formats/runs-v1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path
