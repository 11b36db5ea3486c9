"""The cost model's report, and a rehearsal in the simulator of what qualifies a device."""

import json
from pathlib import Path

import pytest
import torch

from tileweave_bench.harness.cases import run_cases
from tileweave_bench.moe.problems import MoeShape
from tileweave_bench.npu import checks, command, cycles
from tileweave_kernels.npu.megakernel.simulator import model
from tileweave_kernels.npu.run_export import trial_of
from tileweave_plan.ascend import AscendMoe, plan_ascend_group, plan_ascend_mhc
from tileweave_plan.ascend.device_table import KINDS
from tileweave_plan.mhc.graph import MhcSpec
from tileweave_recipes.cli import main
from tileweave_testing import npu_double
from tileweave_testing.ascend_simulator import simulated_npu
from tileweave_testing.plan_cases import DIRECTIONS
from tileweave_testing.ranks import run_ranks

pytestmark = pytest.mark.ascend
CPU, SHAPE = torch.device("cpu"), MoeShape("tiny", 9, 24, 16, 2, 2)


@pytest.fixture(scope="module")
def default_tasks():
    return [*cycles.default_tasks()]


def test_the_manual_has_the_modelled_cycles_of_every_op(default_tasks):
    assert {task.op for task in default_tasks} == set(KINDS) - {"terminate"}
    page = Path(__file__).parents[3] / "docs/performance.md"
    assert cycles.format_table(default_tasks) in page.read_text(), "`tileweave bench cycles`"


def test_a_matmuls_loads_overlap_its_arithmetic(default_tasks):
    for plan, op, modelled, _ in default_tasks:
        if plan.block == "moe" and any(task.op == op for task in plan.queues[0].tasks):
            assert modelled.task < 1.15 * modelled.busiest_pipe < modelled.all_pipes, op


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_ragged_tasks_pass_the_checks_of_the_a2_and_a3_code(direction):
    moe = [(1, 1, 1, 2, 1, 1), (150, 301, 37, 2, 1, 2)]
    groups = [
        plan_ascend_group(AscendMoe(*sizes, num_cube_cores=2, layout=layout), direction)
        for sizes in moe
        for layout in ("EIO", "EOI")
    ]
    for spec in (MhcSpec(133, 301, 3), MhcSpec(1, 1, 8, shifted=True, opens=True, norm=False)):
        groups.append([plan_ascend_mhc(spec, direction, 2)])
    for plans in groups:
        launch = trial_of(plans).launches[0]
        assert sum(model(launch, position).task for position in range(len(plans[0].tasks))) > 0


def qualify(rank):
    with simulated_npu() as launches:
        findings = checks.findings_of_rank(CPU, [5, 20, 9], 2)
        checked = len(launches)
        error, times = command.time_moe(CPU, SHAPE, 1)
    assert {finding.status for finding in findings.values()} == {"ok"}, findings
    assert len(launches) > checked == 4 * len(findings)
    assert npu_double.calls["npu_swiglu"]
    assert (error < 0.01, [*times]) == (True, [*command.LAUNCHES])
    return len(findings), launches[-1].table.plan.num_ranks


def test_the_devices_checks_and_benchmark_on_one_rank_and_on_two():
    assert run_ranks(1, qualify) == [(9, 1)]
    assert run_ranks(2, qualify) == [(3, 2)] * 2


def test_the_benchmarks_report_sets_one_launch_beside_the_other(tmp_path, capsys):
    with simulated_npu():
        cases = command.make_cases([SHAPE], [(5, 24)], ep=1, rounds=1)
        assert run_cases("npu", cases, CPU, torch.bfloat16, tmp_path) == 0
    rows = json.loads((tmp_path / "npu.json").read_text())["results"]
    assert [row["contender"] for row in rows] == [*command.LAUNCHES] * 3
    assert all("vs_best_peer" in row["figures"] for row in rows[::2])
    with pytest.raises(SystemExit):
        main(["bench", "npu"])
    assert "needs 1 Ascend device(s), and the machine has 0" in capsys.readouterr().err
