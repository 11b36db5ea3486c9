"""How `make` finds a Python, and what it says when it cannot."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def write_program(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.fixture
def setup(tmp_path):
    """Runs the script where `python3` is too old, and `uv` only notes its arguments."""
    shutil.copytree(ROOT / "tools", tmp_path / "tools")
    write_program(tmp_path / "bin/python3", "exit 1")
    write_program(tmp_path / "bin/uv", '[ "$1" != pip ] || echo "$@" > installed')
    (tmp_path / "bin/dirname").symlink_to(shutil.which("dirname"))

    def setup(**variables):
        environment = {"PATH": str(tmp_path / "bin"), "HOME": str(tmp_path), **variables}
        script = ["/bin/sh", tmp_path / "tools/setup_venv.sh"]
        return subprocess.run(script, env=environment, capture_output=True, text=True)

    return setup


def test_without_a_new_python_it_says_how_to_get_one(setup, tmp_path):
    result = setup()
    assert result.returncode == 1
    assert "pyenv install 3.12" in result.stderr
    assert "is not Python 3.12" in setup(PYTHON="python3").stderr
    assert not (tmp_path / ".venv").exists()


@pytest.mark.full
def test_it_finds_an_inactive_pyenv_python(setup, tmp_path):
    python = tmp_path / ".pyenv/versions/3.12.9/bin/python"
    write_program(python, f'exec "{sys.executable}" "$@"')
    assert "Building .venv" in setup().stdout
    assert "--constraint constraints.txt" in (tmp_path / "installed").read_text()


def test_an_existing_environment_is_never_deleted(setup, tmp_path):
    write_program(tmp_path / ".venv/bin/python", "exit 1")
    (tmp_path / ".venv/pyvenv.cfg").touch()
    assert "Move it away" in setup().stderr
    write_program(tmp_path / ".venv/bin/python", "exit 0")
    assert setup().returncode == 0
    assert (tmp_path / "installed").exists()
    assert (tmp_path / ".venv/bin/python").read_text().endswith("exit 0\n")


def test_the_ascend_tests_say_what_is_missing(tmp_path):
    shutil.copytree(ROOT / "tools", tmp_path / "tools")
    write_program(tmp_path / ".venv/bin/python", "exit 1")
    write_program(tmp_path / "bin/dirname", f'exec {shutil.which("dirname")} "$@"')
    write_program(tmp_path / "pto/include/pto/pto-inst.hpp", "")

    def complaint(**variables):
        script = ["/bin/sh", tmp_path / "tools/test_ascend.sh"]
        environment = {"PATH": str(tmp_path / "bin"), **variables}
        result = subprocess.run(script, env=environment, capture_output=True, text=True)
        assert result.returncode == 1
        return result.stderr

    assert "Set PTO_LIB_PATH to a checkout" in complaint()
    assert "has no include/pto/pto-inst.hpp" in complaint(PTO_LIB_PATH=str(tmp_path))
    assert "needs GCC 13 or newer" in complaint(PTO_LIB_PATH=str(tmp_path / "pto"))
