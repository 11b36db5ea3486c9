"""`tileweave plan --run_kernel`, as a user calls it."""

import re
import shlex
import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

import pytest

from tileweave_kernels.npu import run_export
from tileweave_kernels.npu.megakernel import build
from tileweave_recipes.cli import main
from tileweave_recipes.planning import run_kernel
from tileweave_recipes.planning.options import parse_options
from tileweave_recipes.planning.problem import build_plans

SMALL = "--tp 1 --seq_size 40 --all_expert_num 8 --top_k 2 --hidden_size 72 --intermediate_size 40"
SMALL += " --num_cube_cores 3 --split 32"
MHC = "--block mhc --tp 1 --seq_size 70 --hidden_size 40 --split 32"


@pytest.fixture
def plan(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tileweave_recipes.commands.plan._write_timeline", lambda *_: [])

    def plan(words, status=0):
        assert main(["plan", *shlex.split(words)]) == status, capsys.readouterr()
        return "".join(capsys.readouterr())

    return plan


def verdicts(output):
    return dict(re.findall(r"^(\w+) +(?:\d\.\de-\d\d|\d\.\de\+\d\d|inf) +(\w+)$", output, re.M))


@pytest.mark.ascend
@pytest.mark.parametrize(
    ("words", "num_results"),
    [
        (f"{SMALL} --ep 1", 1),
        (f"{SMALL} --ep 2 --layout EOI", 1),
        (f"{SMALL} --ep 1 --direction backward --layout EOI", 3),
        (f"{SMALL} --ep 4 --direction backward --num_cube_cores 24", 3),
        (MHC, 5),
        (f"{MHC} --direction backward", 8),
        (f"{MHC} --direction backward --form shifted --num_streams 3", 9),
    ],
    ids=lambda value: str(value).removeprefix(SMALL),
)
def test_an_export_runs_and_matches(plan, words, num_results):
    plan(f"{words} --output_dir export")
    output = plan("--load export --run_kernel")
    assert list(verdicts(output).values()) == ["ok"] * num_results


@pytest.mark.ascend
@pytest.mark.parametrize("name", ["moe_forward", "moe_backward", "mhc_forward", "mhc_backward"])
def test_an_export_of_the_first_release_runs(plan, name):
    with ZipFile(Path(__file__).parent / "formats/ascend_exports_v1.zip") as exports:
        exports.extractall()
    if name.startswith("moe"):
        with Path(name, "gmm_workspace.bin").open("wb") as zeros:
            zeros.truncate(256 * 2**20)
    assert set(verdicts(plan(f"--load {name} --run-kernel")).values()) == {"ok"}


@pytest.mark.ascend
def test_a_mismatch_fails(plan, monkeypatch):
    reference = run_export.moe_reference
    monkeypatch.setattr(run_export, "moe_reference", lambda *given: 1.02 * reference(*given))
    output = plan(f"{SMALL} --ep 2 --run_kernel", 1)
    assert verdicts(output) == {"y": "MISMATCH"}
    assert "tileweave plan: the kernels' y did not match the reference" in output


@pytest.mark.parametrize(
    "words",
    [
        "",
        "--block mhc --direction backward",
        "--direction backward --ep 2 --seq_size 4 --hidden_size 1048576",
        "--ep 16 --seq_size 4 --hidden_size 1 --intermediate_size 1 --num_cube_cores 128",
    ],
)
def test_a_shape_that_is_too_large_is_refused_with_one_that_would_do(plan, words):
    output = plan(f"{words} --run_kernel", 1)
    assert "Verified" not in output
    command = re.search(r"this one would do:\n  tileweave plan (.*)", output)[1]
    smaller = build_plans(parse_options(command.split()))[0]
    work = run_kernel.work_of(smaller.spec, smaller.direction, smaller.queues[0].num_workers)
    assert run_kernel.MOST_WORK / 16 < work <= run_kernel.MOST_WORK


@pytest.mark.ascend
def test_the_default_export_is_refused_before_torch_is_loaded(plan):
    plan("--output_dir export")
    code = "from tileweave_recipes.cli import main; import sys; "
    code += "print(main('plan --load export --run_kernel'.split()), 'torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "1 False\n"
    assert "this one would do" in done.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (f"{SMALL} --target cpu", "runs ascend910b plans, and this one is for cpu"),
        (f"{SMALL} --dtype_size 4", "not built for float32"),
        (f"{MHC} --num_streams 9", "not built for 9 streams"),
        (SMALL, "headers were not found; set PTO_LIB_PATH"),
    ],
)
def test_what_is_lacking_is_named_before_anything_is_written(plan, monkeypatch, words, message):
    for name in ("PTO_LIB_PATH", "ASCEND_HOME_PATH", "ASCEND_TOOLKIT_HOME"):
        monkeypatch.delenv(name, raising=False)
    build.load.cache_clear()
    assert message in plan(f"{words} --run_kernel", 1)
    assert not any(Path().iterdir())
