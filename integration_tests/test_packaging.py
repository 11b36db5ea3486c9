"""Tileweave installed outside its checkout, beside only what it declares that it needs."""

import os
import shutil
import subprocess
import sys
import venv
from importlib.metadata import Distribution, distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tileweave_recipes.reports.metrics import read_metrics

ROOT = Path(__file__).parents[1]
PIP = (sys.executable, "-m", "pip", "--quiet")


def run(*words, cwd, code=0):
    environment = dict(os.environ)
    del environment["PYTHONPATH"], environment["TILEWEAVE_CACHE"]
    environment["XDG_CACHE_HOME"] = str(cwd / "cache")
    result = subprocess.run(words, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == code, result.stdout + result.stderr
    return result.stdout + result.stderr


def git_url(folder):
    """Of a repository that holds the working tree as it is now."""
    copy = folder / "repository"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "multirun", "outputs"))
    shutil.copy(ROOT / ".gitignore", copy)
    author = ("-c", "user.name=test", "-c", "user.email=test@localhost")
    for words in (("init",), ("add", "."), (*author, "commit", "--message=Snapshot")):
        run("git", *words, cwd=copy)
    return f"git+{copy.as_uri()}"


def link_requirements(package, extras, site, seen):
    """Links what `package[extras]` requires out of this environment, in place of a download."""
    for requirement in map(Requirement, package.requires or ()):
        marker = requirement.marker
        needed = not marker or any(marker.evaluate({"extra": extra}) for extra in ("", *extras))
        if needed and (key := (requirement.name, *sorted(requirement.extras))) not in seen:
            seen.add(key)
            found = distribution(requirement.name)
            assert requirement.specifier.contains(found.version, prereleases=True), requirement
            for name in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
                if not (site / name).exists():
                    (site / name).symlink_to(found.locate_file(name))
            link_requirements(found, requirement.extras, site, seen)


@pytest.mark.full
@pytest.mark.parametrize(
    ("source", "extra", "other"),
    [("folder", "megatron", "deepspeed"), ("git", "deepspeed", "megatron")],
)
def test_one_extra_trains_and_the_other_says_what_to_install(tmp_path, source, extra, other):
    project = ROOT if source == "folder" else git_url(tmp_path)
    run(*PIP, "wheel", "--no-deps", "--no-build-isolation", "--no-index", project, cwd=tmp_path)
    [wheel] = tmp_path.glob("tileweave-*.whl")
    venv.create(tmp_path / "env", symlinks=True)
    programs = tmp_path / "env/bin"
    run(*PIP, "--python", programs / "python", "install", "--no-deps", wheel, cwd=tmp_path)
    [info] = tmp_path.glob("env/lib/*/site-packages/tileweave-*.dist-info")
    link_requirements(Distribution.at(info), [extra], info.parent, set())

    train = (programs / "tileweave", "train", "train.device=cpu", "train.steps=3")
    run(*train, f"framework={extra}", "hydra.run.dir=job", cwd=tmp_path)
    assert len(list(tmp_path.glob("cache/tileweave/native-*.so"))) == 1
    assert len(read_metrics(tmp_path / "job")) == 3
    run(programs / "tileweave", "report", "job", cwd=tmp_path)
    refusal = run(*train, f"framework={other}", cwd=tmp_path, code=1)
    assert f".[{other}]" in refusal
    assert "Traceback" not in refusal
