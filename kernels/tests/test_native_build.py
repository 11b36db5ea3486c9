"""The native kernels are built once, and `auto` says why when they cannot be."""

import os
import subprocess
import sys

import pytest

from tileweave_kernels.native import build

STEP = """
import sys, torch, tileweave
arguments = torch.ones(3, 8), torch.zeros(3, 1, dtype=torch.long), torch.ones(3, 1)
for backend in ("auto", "native"):
    tileweave.MegaMoe(8, 4, 2, 1, backend=backend)(*arguments).sum().backward()
    print(backend, "ran")
"""


def start(**environment):
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", STEP], env=environment, **pipes)


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


@pytest.mark.parametrize("fault", ["no compiler", "a failing compiler", "no writable cache"])
def test_auto_says_why_it_uses_torch_and_native_raises(fault, tmp_path):
    (tmp_path / "file").touch()
    failing = script(tmp_path / "old", "echo 'error: no such standard' >&2; exit 1")
    environment, reason = {
        "no compiler": ({"CXX": "absent-c++"}, "there is no C++ compiler called 'absent-c++'"),
        "a failing compiler": ({"CXX": failing}, "error: no such standard"),
        "no writable cache": ({"TILEWEAVE_CACHE": tmp_path / "file/cache"}, "set TILEWEAVE_CACHE"),
    }[fault]
    output, errors = start(**{"TILEWEAVE_CACHE": tmp_path / "cache"} | environment).communicate()
    choice, refusal = (line for line in errors.splitlines() if reason in line)
    assert output == "auto ran\n"
    assert "backend 'auto' chose 'torch'" in choice
    assert refusal.startswith("ValueError: backend='native' cannot run")
    assert not list(tmp_path.glob("cache/*.so"))


@pytest.mark.full
def test_processes_that_start_together_compile_once(tmp_path):
    """This compiler writes half of the library, and the rest when the others have had time."""
    assert build.load() is None
    library, cache = build.library_path(), tmp_path / "my cache (1)"
    slow = f"""
        [ "$1" = --version ] && exit
        while [ "$1" != -o ]; do shift; done
        echo >> {tmp_path}/runs; head -c 9999 {library} > "$2"; sleep 3; cp {library} "$2"
    """
    compiler = script(tmp_path / "slow", slow)
    processes = [start(CXX=compiler, TILEWEAVE_CACHE=cache) for _ in range(3)]
    outputs, errors = zip(*(process.communicate() for process in processes), strict=True)
    assert outputs == ("auto ran\nnative ran\n",) * 3
    assert (tmp_path / "runs").read_text() == "\n"
    assert sum("compiling its CPU kernels" in text for text in errors) == 1


@pytest.mark.parametrize(
    "fault", ["cut in half", "a zeroed block", "another CXX", "another version"]
)
def test_a_library_that_is_damaged_or_another_compilers_is_built_again(
    fault, tmp_path, monkeypatch
):
    def compiler(name, version):
        text = f"""
            [ "$1" = --version ] && echo {version} && exit
            while [ "$1" != -o ]; do shift; done
            echo >> {tmp_path}/runs; seq 9999 > "$2"
        """
        monkeypatch.setenv("CXX", str(script(tmp_path / name, text)))

    monkeypatch.setenv("TILEWEAVE_CACHE", str(tmp_path / "cache"))
    compiler("c++", 1)
    whole = (path := build.library_path()).read_bytes()
    assert build.library_path() == path
    if fault.startswith("another"):
        compiler(*("other", 1) if fault == "another CXX" else ("c++", 2))
    else:
        path.write_bytes(whole[:9999] if fault == "cut in half" else bytes(4096) + whole[4096:])
    assert build.library_path().read_bytes() == whole
    assert (tmp_path / "runs").read_text() == "\n\n"
    (tmp_path / os.environ["CXX"]).unlink()  # As on a compute node that shares the cache.
    assert build.library_path().read_bytes() == whole
