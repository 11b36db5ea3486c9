"""`tileweave plan`, as a user calls it."""

import json
import subprocess
import sys

import pytest

from tileweave_plan.ascend import plan_ascend_group
from tileweave_plan.export import export_plans, load_plans
from tileweave_recipes.cli import main
from tileweave_recipes.compose import config_dir
from tileweave_recipes.planning import problem
from tileweave_recipes.planning.options import parse_options
from tileweave_testing.plan_cases import SMALL_ASCEND

SMALL = "--seq-size 200 --tp 2 --ep 2 --all-expert-num 4 --top_k 2 --hidden-size 320 "
SMALL += "--intermediate_size 96 --num-cube-cores 3 --split 32 --layout EOI"
SHARED = {"all_event_counters.bin", "gmm_workspace.bin", "trace.json", "timeline.png"}


def plan(capsys, words, status=0):
    assert main(["plan", *words.split()]) == status
    captured = capsys.readouterr()
    return captured.err if status else captured.out


def test_the_default_runs_without_torch(tmp_path):
    code = "from tileweave_recipes.cli import main; import sys; "
    code += "sys.exit(main(['plan']) or 'torch' in sys.modules)"
    result = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    for words in ("1920 tasks", "Verified on all 4", "Simulated", "op by op", "no peer rotation"):
        assert words in result.stdout
    folder = tmp_path / "outputs/plan/ascend910b-moe-forward"
    tilings = {f"{op}_tiling.bin" for op in ("up_proj", "swiglu", "down_proj")}
    ranks = {f"runtime_config_input_rank_{rank}.bin" for rank in range(4)}
    assert {path.name for path in folder.iterdir()} == SHARED | tilings | ranks
    assert (folder / "timeline.png").read_bytes().startswith(b"\x89PNG")
    trace = json.loads((folder / "trace.json").read_text())
    assert sum(event["ph"] == "X" for event in trace["traceEvents"]) == 4 * 1921
    assert "simulated" in trace["otherData"]


def test_a_backward_export_loads_back_until_it_is_damaged(capsys, tmp_path):
    output = plan(capsys, f"{SMALL} --direction backward --output-dir {tmp_path}")
    assert "dx_rows over dy_rows" in output
    assert "no backward interleave" in output
    ops = ("act_grad", "gate_grad", "w1_grad", "w2_grad", "swiglu_grad")
    assert {path.name for path in tmp_path.glob("*_tiling.bin")} == {
        f"{op}_tiling.bin" for op in ops
    }
    spec = load_plans(tmp_path)[1].spec
    assert (spec.num_tokens, spec.split, spec.num_cube_cores, spec.layout) == (100, 32, 3, "EOI")
    assert "Verified on all 2" in plan(capsys, f"--load {tmp_path}")
    path = tmp_path / "runtime_config_input_rank_1.bin"
    path.write_bytes(path.read_bytes()[:-9])
    assert f"{path}: the plan is truncated" in plan(capsys, f"--load {tmp_path}", 1)


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("target", ["ascend910b", "sm90", "cpu"])
@pytest.mark.parametrize(
    "words",
    [
        "--ep 1",
        "--transport push",
        "--transport pull --dtype_size 4",
        "--transport collective",
        "--block mhc",
    ],
)
def test_every_target_block_and_pass(capsys, monkeypatch, tmp_path, target, direction, words):
    monkeypatch.setattr("tileweave_recipes.planning.timeline.draw_timeline", lambda *_: None)
    words = f"{SMALL} --target {target} --direction {direction} {words} --output_dir {tmp_path}"
    assert "Verified on all" in plan(capsys, words)
    plans = load_plans(tmp_path)
    assert (plans[0].target, plans[0].direction) == (target, direction)
    # The count that the limit is checked against never falls short of the real one.
    monkeypatch.setattr(problem, "MOST_TASKS", sum(len(each.tasks) for each in plans) - 1)
    with pytest.raises(ValueError, match="past the limit"):
        problem.build_plans(parse_options(words.split()))


def test_a_group_past_the_limit_can_still_be_simulated(capsys, tmp_path):
    words = f"--ep 256 --all_expert_num 2048 --seq_size 1536 --output_dir {tmp_path}"
    assert "--simulate_only" in plan(capsys, words, 1)
    output = plan(capsys, f"{words} --simulate_only")
    assert "as planned" in output
    assert "no peer rotation        needs every rank" in output
    assert "Verified" not in output
    assert {path.name for path in tmp_path.iterdir()} == {"trace.json", "timeline.png"}


def test_simulating_one_rank_never_builds_the_others(capsys, monkeypatch, tmp_path):
    monkeypatch.delattr("tileweave_recipes.planning.summary.plan_ascend_group")
    assert "as planned" in plan(capsys, f"{SMALL} --simulate_only --output_dir {tmp_path}")


def test_push_past_one_host_is_called_out(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr("tileweave_recipes.planning.timeline.draw_timeline", lambda *_: None)
    words = f"{SMALL} --target sm90 --all_expert_num 64 --simulate_only --output_dir {tmp_path}"
    assert "hosts" not in plan(capsys, f"{words} --ep 8")
    output = plan(capsys, f"{words} --ep 64")
    for text in ("on 8 hosts", "'push' cannot run across", "  collective transport ", "traffic GB"):
        assert text in output
    assert "cannot run" not in plan(capsys, f"{words} --ep 64 --transport collective")
    old = config_dir().parent / "packages/plan/tests/formats/hardware_v1.toml"
    assert "no ranks_per_host, so all 64" in plan(capsys, f"{words} --ep 64 --hardware {old}")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--ep 5", "--all_expert_num 32 is not divisible by --ep 5"),
        ("--tp 3", "--seq_size 8192 is not divisible by --tp 3"),
        ("--top_k 33", "--top_k 33 is more than"),
        ("--seq_size 16777216", "past the limit of 4,194,304"),
        ("--seq_size 16777216 --target sm90", "past the limit"),
        ("--seq_size 4194304 --target sm90 --block mhc", "past the limit"),
        ("--hardware a100", "none of ['ascend-a3', 'cpu', 'h100-sxm']"),
        ("--load nowhere", "nowhere is not the folder of an export"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(capsys, tmp_path, words, message):
    assert message in plan(capsys, f"{words} --output_dir {tmp_path}/out", 1)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "words", ["--split 100", "--ep 0", "--hidden_size 99999999999", "--tp x", "--load="]
)
def test_an_impossible_value_is_a_usage_error(capsys, words):
    with pytest.raises(SystemExit, match="2"):
        main(["plan", *words.split()])
    assert words.replace("=", " ").split()[0] in capsys.readouterr().err


def test_dashes_and_underscores_mix_in_names_and_stay_in_values():
    options = parse_options(["--all-expert_num", "16", "--seq=64", "--output-dir=my-plan_1"])
    assert (options.all_expert_num, options.seq_size) == (16, 64)
    assert options.output_dir.name == "my-plan_1"


def test_the_default_top_k_fits_a_few_experts():
    assert parse_options(["--all_expert_num", "4"]).top_k == 4


@pytest.mark.parametrize(
    ("words", "idle"),
    [
        ("--split 32 --layout EOI --ep 2", None),
        ("--target sm90 --split 32 --transport pull", "--split"),
        ("--block mhc --form shifted --ep 2 --top-k 2", "--ep, --top_k"),
        ("--load plan --hardware cpu --direction backward", "--direction"),
    ],
)
def test_an_option_without_effect_is_named(capsys, words, idle):
    parse_options(words.split())
    assert capsys.readouterr().err.partition("depend on ")[2].strip() == (idle or "")


@pytest.mark.parametrize("folder", ["file", "file/plan", "dangling"])
def test_a_folder_that_cannot_be_written_is_refused_before_the_work(capsys, tmp_path, folder):
    (tmp_path / "file").write_text("mine")
    (tmp_path / "dangling").symlink_to(tmp_path / "nowhere/at/all")
    assert main(["plan", "--output_dir", str(tmp_path / folder)]) == 1
    output, error = capsys.readouterr()
    assert "choose another --output_dir" in error
    assert not output


def test_a_loaded_plan_is_drawn_for_other_hardware(capsys, tmp_path):
    export_plans(plan_ascend_group(SMALL_ASCEND, "forward"), tmp_path / "plan")
    rates = (config_dir() / "hardware/cpu.toml").read_text()
    (tmp_path / "mine.toml").write_text(rates.replace("one CPU core", "from $5_ to $"))
    words = f"--load {tmp_path}/plan --hardware {tmp_path}/mine.toml --output_dir {tmp_path}/out"
    assert "from $5_ to $" in plan(capsys, words)
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"trace.json", "timeline.png"}
    for old, new in (('"one CPU core"', "2026-01-01"), ("20.0e9", "1e-320"), ("48.0e9", "9" * 400)):
        (tmp_path / "mine.toml").write_text(rates.replace(old, new))
        assert "mine.toml cannot be used" in plan(capsys, words, 1)
