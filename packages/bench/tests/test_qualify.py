"""`tileweave qualify` records how each item ends, stops in time and goes on from there."""

import re
import shlex
import shutil
import tomllib
from dataclasses import replace
from itertools import chain
from pathlib import Path

import psutil
import pytest
from packaging.requirements import Requirement

from tileweave_bench.harness.results import Result
from tileweave_bench.qualify import command as qualify
from tileweave_bench.qualify import headline, results, runner, tables
from tileweave_bench.qualify.fingerprint import fingerprint
from tileweave_bench.qualify.items import ITEMS, Item
from tileweave_recipes.cli import main
from tileweave_testing.jobs import assert_all_end

ROOT = Path(__file__).parents[3]
OLD_FILE = Path(__file__).with_name("formats") / "results-v1.jsonl"


def shell(name, script, **fields):
    return Item(
        name, name, shlex.join(["sh", "-c", script]), "large", "tiny", ["cpu", "cuda"], **fields
    )


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(results, "FILE", tmp_path / "results.jsonl")
    results.FILE.touch()

    def run(items, *words):
        monkeypatch.setattr(qualify, "ITEMS", items)
        status = main(["qualify", "--device=cpu", f"--output={tmp_path / 'out put'}", *words])
        return status, {record.item: record for record in results.read()}

    return run


def test_the_manuals_tables_are_those_of_the_results():
    pages = tables.pages(ROOT, results.read())
    assert {page.name for page in pages} == {"README.md", "performance.md", "qualification.md"}
    for page, text in pages.items():
        assert page.read_text() == text, "run `make tables`"


def timed(item, case, hardware="a CPU", device="cpu", **step_ms):
    rows = [Result(case, name, {"step_ms": ms}) for name, ms in step_ms.items()]
    kernels = {"backend": "native", "fingerprint": fingerprint("native", "", [])}
    more = {"versions": {"threads": "2"}, "dtype": "bfloat16", "rows": rows}
    return results.Record(item, device, hardware, "passed", **kernels, **more)


def test_the_readme_has_at_most_eight_rows_and_only_of_the_kernels_that_ship(tmp_path):
    times = {"tileweave": 70.4, "compiled": 2779, "compiled (FP32)": 92.2, "limit": 1}
    names = {item.name for item in ITEMS}
    records = [timed(name, "cpu even, no mHC even", **times) for name in names]
    records.append(
        replace(timed("moe-qwen3-30b", "x even", "a GPU", "cuda", **times), fingerprint="old")
    )
    text = headline.section(records)
    assert text.count("| 1.31 ") == text.count("compiled (FP32)") == 8
    assert "GPU kernels that ship have not been timed" in text
    assert "GPU: Qwen3" in headline.section(
        [timed("moe-qwen3-30b", "x even", "a GPU", "cuda", **times)]
    )
    assert all(item in names for works in headline._WORKS.values() for item, *_ in works)
    headline.draw(records, tmp_path / "chart.svg")
    assert (tmp_path / "chart.svg").read_text().count("<!-- 1.31 -->") == 8


def test_the_readmes_chart_shows_its_rows():
    labels = re.findall("<!-- (.*) -->", (ROOT / headline.CHART).read_text())
    for row in headline.rows(results.read()):
        assert {row.work, f"{row.speed_up:.2f}"} <= {*labels}, "run `make tables`"


def test_each_way_to_end_is_recorded_and_the_rest_go_on(run, tmp_path, monkeypatch):
    monkeypatch.setitem(runner._SILENCE_TIMEOUT_SECONDS, "cpu", 2)
    scripts = {
        "failed": "echo 'x | y FAILED: too far'; echo done; exit 1",
        "crashed": "kill -SEGV $$",
        "hung": f"sleep 600 & echo $! > {tmp_path}/child; echo waiting; wait",
        "device fault": "echo 'CUDA error: an illegal memory access'; kill -ABRT $$",
        "passed": "for n in 1 2 3 4 5 6; do echo $n; sleep 0.4; done",
    }
    status, records = run([shell(*each) for each in scripts.items()])
    assert status == 1
    assert [record.outcome for record in records.values()] == [*scripts]
    assert records["failed"].detail == "x y FAILED: too far"
    assert records["hung"].detail.endswith("waiting")
    if psutil.pid_exists(child := int((tmp_path / "child").read_text())):
        assert_all_end([psutil.Process(child)], timeout=5)
    assert results.read(tmp_path / "out put/results.jsonl") == [*records.values()]


def test_a_device_that_stays_broken_is_not_held_against_later_items(run, monkeypatch):
    monkeypatch.setattr(runner.Runner, "_device_works", lambda _: False)
    assert [*run([shell("first", "exit 1"), shell("second", "true")])[1]] == ["first"]


def test_it_stops_in_time_and_the_next_call_goes_on(run, tmp_path, capsys):
    first, last = (shell(name, f"echo {name} >> {tmp_path}/ran") for name in ("first", "last"))
    status, records = run([first, shell("slow", "sleep 600"), last], "--minutes=0.04")
    assert (status, [*records]) == (0, ["first"])
    assert "Left for the next call: slow, last" in capsys.readouterr().out
    assert [*run([first, shell("slow", "true"), last])[1]] == ["first", "slow", "last"]
    assert (tmp_path / "ran").read_text().split() == ["first", "last"]


@pytest.mark.parametrize(
    ("change", "order"),
    [
        ({}, ["second"]),
        ({"fingerprint": "older"}, ["first", "second"]),
        ({"versions": {}}, ["first", "second"]),
        ({"hardware": "a like device"}, ["second", "first"]),
    ],
)
def test_what_is_due(run, tmp_path, change, order):
    names = ("first", "second")
    items = [shell(n, f"echo {n} >> {tmp_path}/ran", peers=["pytest", "absent"]) for n in names]
    record = run(items, "f*")[1]["first"]
    for path in (results.FILE, tmp_path / "ran"):
        path.write_text("")
    results.add(replace(record, **change))
    run(items)
    assert (tmp_path / "ran").read_text().split() == order


def test_a_current_fault_stands_until_it_is_run_again(run):
    run([shell("item", "exit 1")])
    assert runner.qualification_status("cpu") == "not qualified: item failed"
    assert run([shell("item", "true")])[0] == 1
    assert run([shell("item", "true")], "--again")[0] == 0
    assert len(results.read()) == 1


def test_skipped_and_rehearsed_items_are_not_recorded(run, tmp_path, capsys):
    assert run([shell("item", "true", needs=["sh", "no-such-package"])]) == (0, {})
    assert "skipped: needs no-such-package" in capsys.readouterr().out
    assert run([shell("item", f"echo $0 > {tmp_path}/ran")], "--rehearse") == (0, {})
    assert (tmp_path / "ran").read_text() == "tiny\n"


def test_an_item_that_checks_nothing_is_not_recorded(run, tmp_path, capsys):
    def tests(name, *bodies):
        lines = [f"def test_{n}():\n    import pytest; {body}\n" for n, body in enumerate(bodies)]
        (file := tmp_path / f"test_{name}.py").write_text("".join(lines))
        line = f"{{python}} -m pytest --junitxml {{out}}/tests.xml --rootdir {tmp_path} {file}"
        return Item(name, name, f"env PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 {line}", devices=["cpu"])

    skip = "pytest.skip('needs a Blackwell GPU')"
    barred = shell("barred", "exit 1", probe="sh -c 'echo Device not supported; exit 1'")
    status, records = run([tests("none", skip, skip), barred, tests("some", skip, "assert 1")])
    assert (status, [*records]) == (0, ["some"])
    output = capsys.readouterr().out
    assert re.search(r"none +skipped .*: needs a Blackwell GPU", output)
    assert re.search(r"barred +skipped .*: Device not supported", output)


@pytest.mark.parametrize(("arch", "runs"), [("80", False), ("89", True), ("100", True)])
def test_fp8_items_need_a_gpu_that_has_it(arch, runs):
    machine = runner.Runner("cpu", Path(), 0)
    machine.arch = arch
    due = {item.name for item in ITEMS if not machine.skip_reason(item._replace(needs=()))}
    assert {"kernels", "moe-qwen3-30b"} <= due
    assert {name in due for name in (item.name for item in ITEMS) if "fp8" in name} == {runs}


def test_no_item_runs_the_tests_that_read_the_results():
    for item in ITEMS:
        words = shlex.split(f"{item.command} {item.size}")
        if "pytest" in words and "gpu" not in words:
            paths = [ROOT / word for word in words if word.startswith(("kernels", "packages"))]
            assert paths
            assert all(path.exists() and not Path(__file__).is_relative_to(path) for path in paths)


def test_what_the_project_needs_travels_as_wheels():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = (project["optional-dependencies"][name] for name in ("megatron", "deepspeed", "lora"))
    needed = {Requirement(text).name for text in chain(project["dependencies"], *extras)}
    in_an_image = "filelock matplotlib numpy safetensors tensorboard torch tqdm triton xxhash"
    carried = (ROOT / "tools/wheels.txt").read_text().splitlines()
    needed.remove("pyarrow")  # It is too large, and only Parquet files need it.
    assert not (needed | {"emerging-optimizers"}) - {*carried, *in_an_image.split()}


def test_the_doctor_says_whether_these_kernels_passed_here(run, monkeypatch, capsys):
    def doctor():
        capsys.readouterr()
        main(["doctor", "--device=cpu", "--no-transports"])
        return capsys.readouterr().out

    monkeypatch.setattr("tileweave.backends.backend_names", list)
    assert "not qualified: it has no results" in doctor()
    record = run([shell("kernels", "true")])[1]["kernels"]
    assert "  qualified: 1 item" in doctor()
    results.add(replace(record, fingerprint="older"))
    assert "not qualified: its results are of other kernels" in doctor()


@pytest.mark.full
def test_a_benchmarks_report_reaches_the_tables(run, tmp_path):
    tiny = "--device cpu --dtype float32 --shapes 16,32,16,4,2 --rounds 1 --peers grouped_mm liger"
    main(["bench", "moe", *tiny.split(), f"--output-dir={tmp_path}"])
    item = shell("moe-cpu", f"cp {tmp_path}/moe.json {{out}}")
    status, records = run([item])
    pages = {page.name: text for page, text in tables.pages(ROOT, [*records.values()]).items()}
    ours, *_ = records[item.name].rows
    [line, *_] = [line for line in pages["performance.md"].splitlines() if "4,2 even, FP32" in line]
    assert status == 0
    assert float(line.split("|")[-2]) == pytest.approx(ours.figures["vs_best_peer"], abs=0.011)
    assert f"{records[item.name].hardware}: 1 of " in pages["qualification.md"]


def test_a_version_1_file_opens(run):
    shutil.copy(OLD_FILE, results.FILE)
    [record] = results.read()
    assert (record.rows[1].figures["step_ms"], record.targets[0].verdict) == (4.13, "not shown")
    assert not record.is_current


@pytest.mark.parametrize(
    ("text", "words", "message"),
    [
        ("<<<<<<< HEAD\n", [], "line 1 of"),
        ('\n{"version": 2}\n', [], "its version is 2"),
        ("", ["mo*"], "'mo*' is none of item"),
        ("", ["--minutes=0"], "leaves no time"),
        ("", ["--device=npu"], "no such device"),
    ],
)
def test_a_mistake_names_itself_and_loses_nothing(run, capsys, text, words, message):
    results.FILE.write_text(text)
    with pytest.raises(SystemExit):
        run([shell("item", "true")], *words)
    assert message in capsys.readouterr().err
    assert results.FILE.read_text() == text
