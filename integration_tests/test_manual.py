"""Runs the manual's Python examples, and checks its commands and links."""

import os
import re
import shlex
import tempfile
import tomllib
from pathlib import Path

import pytest
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.override_parser.overrides_parser import OverridesParser

import tileweave
from tileweave_recipes.compose import compose
from tileweave_recipes.training import checks
from tileweave_testing.jobs import run_command
from tileweave_testing.ranks import run_ranks

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
BLOCK = re.compile(r"^(<!-- not run: .+ -->\n+)?```(\w*)\n((?s:.*?))^```", re.MULTILINE)


def blocks(page, language):
    """Each block's code, padded so that tracebacks give the page's lines, and whether it runs."""
    text = page.read_text()
    for block in BLOCK.finditer(text):
        if block[2] == language:
            yield "\n" * text.count("\n", 0, block.start(3)) + block[3], not block[1]


def _run_examples(rank, page):
    scope = {"__name__": "__main__"}
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for code, runs in blocks(page, "python"):
            program = compile(code, page, "exec")
            if runs:
                exec(program, scope)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if list(blocks(page, "python"))], ids=lambda page: page.name
)
def test_python_examples_run(page):
    run_ranks(1, _run_examples, page)


def test_train_commands_name_real_settings():
    lines = [
        line
        for page in PAGES
        for code, runs in blocks(page, "sh")
        for line in code.replace("\\\n", " ").splitlines()
        if runs and re.match(r"(\.venv/bin/)?tileweave train ", line)
    ]
    assert lines
    for line in lines:
        words = [word for word in shlex.split(line, comments=True) if "=" in word]
        [jobs] = BasicSweeper.split_arguments(OverridesParser.create().parse_overrides(words), None)
        for overrides in {tuple(jobs[0]), tuple(jobs[-1])}:
            checks.check_values(compose(overrides))


def test_the_api_page_has_every_public_name():
    named = re.findall(r"`(\w+)", (ROOT / "docs/api.md").read_text())
    assert set(tileweave.__all__) <= set(named)


def test_installs_name_a_path():
    """The name alone would fetch whatever an index holds under it."""
    by_name = re.compile(r"pip install [\"']?tileweave\S*+(?! @)")
    assert [page.name for page in PAGES if by_name.search(page.read_text())] == []


def test_links_lead_somewhere():
    for page in PAGES:
        prose = BLOCK.sub("", page.read_text())
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose):
            linked = page.parent / target if target else page
            assert linked.exists(), f"{page.name} links to {target}"
            if anchor:
                titles = re.findall(r"^#+ (.+)", linked.read_text().lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in anchors, f"{page.name} links to {target}#{anchor}"
    listed = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in listed] == []


def test_the_example_backend_installs_and_passes_the_doctor(tmp_path, monkeypatch):
    page = ROOT / "docs/backends.md"
    [(code, _)], [(project, _), _] = blocks(page, "python"), blocks(page, "toml")
    [(group, points)] = tomllib.loads(project)["project"]["entry-points"].items()
    [(name, target)] = points.items()
    info = tmp_path / "plugins/example-1.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Name: example\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[{group}]\n{name} = {target}\n")
    (info.parent / f"{target.partition(':')[0]}.py").write_text(code)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    output = run_command(tmp_path, "doctor", "--device=cpu", "--no-transports")
    assert re.search(f"{name} moe +ok", output)


def test_the_example_config_folder_composes(tmp_path):
    for text, _ in blocks(ROOT / "docs/recipes.md", "yaml"):
        path = tmp_path / re.search(r"# (mine/\S+)", text)[1]
        path.parent.mkdir(parents=True)
        path.write_text(text)
    config = compose(["recipe=nightly"], tmp_path / "mine")
    assert (config.model.num_experts, config.train.steps) == (64, 5000)
