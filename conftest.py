"""Test tiers, and Triton's interpreter where there is no GPU."""

import os
from importlib import import_module

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the tests marked `full`")
    parser.addoption("--ascend", action="store_true", help="also run the tests marked `ascend`")
    parser.addoption("--part", metavar="I/N", help="run the I-th of N shares of the chosen files")


def pytest_configure(config):
    # Child processes find the packages of a checkout that was never installed.
    paths = [*map(str, config.getini("pythonpath")), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    # Jobs whose other caches are temporary still share one build of the native kernels.
    os.environ["TILEWEAVE_CACHE"] = str(
        import_module("tileweave_kernels.common.compiled").cache_folder()
    )
    import_module("tileweave_testing.interpreter").speed_up_interpreter()
    import_module("tileweave_bench.harness.precision").use_ieee_fp32()


@pytest.fixture(autouse=True)
def unbound_signatures():
    """A test that replaces a backend's part must not find executables made without it."""
    import_module("tileweave_kernels.common.signatures").forget_signatures()


@pytest.hookimpl(trylast=True)  # After -m and -k have chosen.
def pytest_collection_modifyitems(config, items):
    for tier in ("full", "ascend"):
        if not config.getoption(f"--{tier}"):
            config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker(tier)])
            items[:] = [item for item in items if not item.get_closest_marker(tier)]
    if config.getoption("--part"):
        part, num_parts = map(int, config.getoption("--part").split("/"))
        files = sorted({item.path for item in items})[part - 1 :: num_parts]
        items[:] = [item for item in items if item.path in files]
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
    elif torch.cuda.get_device_capability() < (8, 9):
        for item in items:
            if "fp8" in item.nodeid:
                item.add_marker(pytest.mark.skip(reason="needs a GPU with FP8"))
