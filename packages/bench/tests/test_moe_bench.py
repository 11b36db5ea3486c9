"""`tileweave bench moe` reports every contender, whatever becomes of the others."""

import json
import threading
import weakref
from contextlib import nullcontext
from itertools import count

import pytest
import torch

import tileweave
from tileweave_bench.harness import timing
from tileweave_bench.harness.comparison import Comparison
from tileweave_bench.moe import command, measure, problems
from tileweave_bench.moe.peers import PEERS, grouped_mm_moe
from tileweave_bench.moe.problems import (
    MoeShape,
    expected_results,
    largest_error,
    make_problem,
)
from tileweave_recipes.cli import main

TINY = "16,32,16,4,2"
CPU = torch.device("cpu")


@pytest.fixture
def quick(monkeypatch):
    """Short samples, no chart, no register loop, and no garbage collection between cases."""
    monkeypatch.setattr("gc.collect", lambda: 0)
    monkeypatch.setattr(command, "arithmetic_limit", lambda *_: nullcontext((int, int)))
    monkeypatch.setattr("tileweave_bench.harness.timing._BATCH_MS", 0.0)
    monkeypatch.setattr("tileweave_bench.harness.report._draw", lambda *_: None)


def run(folder, arguments):
    options = f"--device cpu --dtype float32 --shapes {TINY} --rounds 1 {arguments} --output-dir"
    status = main(["bench", "moe", *options.split(), str(folder)])
    return status, json.loads((folder / "moe.json").read_text())


def rows_of(report, case):
    return {row["contender"]: row for row in report["results"] if row["case"] == f"{TINY} {case}"}


def fails_at(call, error):
    calls = count()

    def peer(*arguments):
        if next(calls) == call:
            raise error
        return grouped_mm_moe(*arguments)

    return peer


def test_other_experts_are_checked_and_timed_beside_swiglu(tmp_path, quick, monkeypatch):
    status, report = run(tmp_path, "--other-experts")
    assert status == 0
    for kind in ("gpt-oss", "geglu", "gelu"):
        ours, plain = (row["figures"] for row in rows_of(report, kind).values())
        assert ours["vs_best_peer"] == plain["step_ms"] / ours["step_ms"]
    right = tileweave.mega_moe

    def wrong(*arguments, **keywords):
        return 1.1 * right(*arguments, **keywords)

    monkeypatch.setattr(tileweave, "mega_moe", wrong)
    status, report = run(tmp_path, "--other-experts")
    assert (status, rows_of(report, "gelu")["tileweave"]["note"][:5]) == (1, "wrong")


@pytest.mark.full
def test_a_small_run(tmp_path):
    status, report = run(tmp_path, "--peers grouped_mm liger")
    assert (status, report["complete"], report["targets"]) == (0, True, [])
    for routing in ("even", "skewed"):
        rows = rows_of(report, routing)
        ours, peer, floor = (rows[name]["figures"] for name in ("tileweave", "grouped_mm", "floor"))
        assert ours["vs_best_peer"] == peer["step_ms"] / ours["step_ms"]
        assert ours["of_floor"] == floor["step_ms"] / ours["step_ms"]
        assert 0 < ours["kept_mib"] < peer["kept_mib"]
        assert rows["liger"]["note"] == "not run: needs a CUDA device"
    assert rows_of(report, "10x tokens")["tileweave"]["figures"]["peak_ratio"] > 1
    assert torch.backends.cpu.get_cpu_capability() in report["machine"]["device"]
    assert {path.name for path in tmp_path.iterdir()} == {"moe.json", "moe.md", "moe.png"}


# Call 0 is the check, 1 and 2 measure memory, 3 to 6 time the forward, and the rest the step.
@pytest.mark.parametrize("call", [0, 2, 4, 9])
def test_a_peer_that_runs_out_of_memory_costs_only_its_own_row(tmp_path, monkeypatch, quick, call):
    peer = fails_at(call, torch.OutOfMemoryError("out of memory"))
    monkeypatch.setitem(PEERS, "compiled", (lambda: peer, None))
    status, report = run(tmp_path, "--peers compiled grouped_mm --scale 1")
    even, skewed = rows_of(report, "even"), rows_of(report, "skewed")
    assert status == 0
    assert even.pop("compiled")["note"] == "failed: OutOfMemoryError: out of memory"
    assert [len(even), len(skewed)] == [4, 5]
    assert all(row["figures"] for row in (*even.values(), *skewed.values()))


def test_a_peer_that_does_not_import_and_one_that_is_wrong(tmp_path, monkeypatch, quick):
    monkeypatch.setitem(PEERS, "liger", (lambda: __import__("no_such_peer"), None))
    monkeypatch.setitem(PEERS, "compiled", (lambda: lambda *a: 1.1 * grouped_mm_moe(*a), None))
    rows = rows_of(run(tmp_path, "--peers liger compiled --scale 1")[1], "even")
    assert rows["liger"]["note"].startswith("failed: ModuleNotFoundError")
    assert rows["compiled"]["note"].startswith("wrong")
    assert "vs_best_peer" not in rows["tileweave"]["figures"]


def test_the_peak_sees_what_another_thread_frees():
    def work():
        for _ in range(3):
            held = [torch.empty(1000, dtype=torch.uint8)]
            (thread := threading.Thread(target=held.clear)).start()
            thread.join()

    assert [timing.peak_bytes(work, torch.device("cpu")) for _ in range(2)] == [1000, 1000]


def test_a_failed_contender_gives_its_memory_back():
    references = []

    def fail():
        held = torch.empty(8)
        references.append(weakref.ref(held))
        raise torch.OutOfMemoryError

    with Comparison("case", CPU).attempt("peer"):
        fail()
    assert references[0]() is None


def test_a_stopped_run_keeps_its_finished_cases(tmp_path, monkeypatch, quick):
    saved = []

    def stop(*_):
        saved.append(json.loads((tmp_path / "moe.json").read_text()))
        raise KeyboardInterrupt

    monkeypatch.setattr(measure, "measure_scaling", stop)
    status, report = run(tmp_path, "--peers")
    assert (status, report["complete"], saved) == (130, False, [report])
    assert rows_of(report, "skewed")["tileweave"]["figures"]
    assert "ended before" in (tmp_path / "moe.md").read_text()


def test_a_peer_that_breaks_the_device_is_named_and_ends_the_run(tmp_path, monkeypatch, quick):
    def illegal_access():
        raise RuntimeError("an illegal memory access")

    def peer(*arguments):
        monkeypatch.setattr(torch.cpu, "synchronize", illegal_access)
        return grouped_mm_moe(*arguments)

    monkeypatch.setitem(PEERS, "liger", (lambda: peer, None))
    status, report = run(tmp_path, "--peers liger grouped_mm")
    (row,) = report["results"]
    assert (status, report["complete"], row["contender"]) == (1, False, "liger")
    assert "illegal" in row["note"]


def test_a_case_that_cannot_be_set_up_leaves_the_next_to_run(tmp_path, monkeypatch, quick):
    def make(shape, routing, *others):
        if routing == "even":
            raise torch.OutOfMemoryError
        return make_problem(shape, routing, *others)

    monkeypatch.setattr(problems, "make_problem", make)
    status, report = run(tmp_path, "--peers --scale 1")
    assert status == 1
    assert [row["case"] for row in report["results"] if row["figures"]] == [f"{TINY} skewed"] * 3


def test_ten_times_the_tokens_are_checked_too(tmp_path, monkeypatch, quick):
    def wrong_at_the_end(x, *others, honest=tileweave.mega_moe, **options):
        return honest(x, *others, **options) * (torch.arange(len(x)) < 150)[:, None]

    monkeypatch.setattr(tileweave, "mega_moe", wrong_at_the_end)
    status, report = run(tmp_path, "--peers --routings even")
    assert status == 1
    assert rows_of(report, "even")["tileweave"]["figures"]
    assert rows_of(report, "10x tokens")["tileweave"]["note"].startswith("wrong")


def test_the_reference_is_the_same_in_pieces():
    problem = make_problem(MoeShape("odd", 23, 16, 8, 4, 2), "skewed", torch.float32, CPU)
    assert largest_error(expected_results(problem, 10), expected_results(problem)) < 1e-12


def test_a_decoding_shape_is_checked_and_timed_without_a_backward(tmp_path, monkeypatch, quick):
    def forward_only(*arguments):
        assert not torch.is_grad_enabled()
        return 1.1 * grouped_mm_moe(*arguments)

    monkeypatch.setattr(problems, "DECODE_SHAPES", [problems.parse_shape(TINY)])
    monkeypatch.setitem(PEERS, "compiled", (lambda: forward_only, None))
    status, report = run(tmp_path, "--peers grouped_mm compiled")
    rows = rows_of(report, "even")
    assert (status, len(report["results"])) == (0, len(rows))
    assert rows["tileweave"]["figures"]["kept_mib"] == 0
    assert rows["compiled"]["note"].startswith("wrong")
    assert torch.is_grad_enabled()


@pytest.mark.full
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_compiled_peer_runs(tmp_path, monkeypatch, dtype):
    monkeypatch.delenv("TORCHDYNAMO_DISABLE", raising=False)
    _, report = run(tmp_path, f"--peers compiled --routings even --scale 1 --dtype {dtype}")
    assert rows_of(report, "even")["compiled"]["figures"]


def test_a_call_of_over_a_second_gets_fewer_samples(monkeypatch):
    monkeypatch.setattr(timing, "_batch_ms", lambda work, *_: work())
    turns = []
    ms = timing.median_ms({"quick": lambda: 5.0, "slow": lambda: 4000.0}, CPU, 9, turns.append)
    assert ms == {"quick": 5.0, "slow": 4000.0}
    assert (turns.count("quick"), turns.count("slow")) == (2 + 9, 1 + 3)


def test_every_quick_contender_gets_an_untimed_call_before_a_sample(monkeypatch):
    calls = []
    monkeypatch.setattr(timing, "_batch_ms", lambda work, n, _: calls.append((work(), n)) or work())
    timing.median_ms({"ours": lambda: 5.0, "peer": lambda: 10.0, "slow": lambda: 4000.0}, CPU, 1)
    assert calls[-5:] == [(5.0, 1), (5.0, 4), (10.0, 1), (10.0, 2), (4000.0, 1)]
