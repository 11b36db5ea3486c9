"""`tileweave train` as real processes: sweeps, signals, torchrun and submitit."""

import os
import re
import shlex
import signal
import socket
import sys
from pathlib import Path

import pytest
from matplotlib.image import imread

from tileweave_recipes.reports.metrics import read_metrics
from tileweave_recipes.reports.records import JobRecord
from tileweave_recipes.training import checkpoints
from tileweave_testing.jobs import TILEWEAVE, TOY, Command, assert_all_end, run_command, trace

FOREVER = "train.steps=1000000"


def named_shared_memory(processes):
    """The files of /dev/shm that these have mapped, which a SIGKILL of them all would leave."""
    maps = "".join(Path(f"/proc/{process.pid}/maps").read_text() for process in processes)
    inodes = set(map(int, re.findall(r"(\d+) +/dev/shm/", maps)))
    return [entry.name for entry in os.scandir("/dev/shm") if entry.inode() in inodes]


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    words = ["layout.ep=3,2", "framework.crash_at_call=2,0", "kernels=auto,stock"]
    output = run_command(
        folder, "train", "-m", *TOY, *words, "train.steps=6", "hydra.sweep.dir=out", code=1
    )
    return folder / "out", output


@pytest.fixture
def expected(sweep):
    return trace(read_metrics(sweep[0] / "6"))


def test_a_sweep_outlives_impossible_and_failed_jobs(sweep):
    folder, output = sweep
    records = [JobRecord.read(folder / str(number)) for number in range(8)]
    assert [r.status for r in records] == ["refused"] * 4 + ["failed"] * 2 + ["finished"] * 2
    assert records[4].reason.startswith("rank ")
    assert output.index("layout.ep=3 does not divide") < output.index("Launching 8 jobs")
    assert (folder / "report.txt").read_text() in output
    assert imread(folder / "report.png").std() > 0


@pytest.mark.parametrize(
    ("number", "whole_group"),
    [
        pytest.param(signal.SIGTERM, False, id="kill", marks=pytest.mark.full),
        pytest.param(signal.SIGINT, True, id="ctrl-c"),
        pytest.param(signal.SIGTERM, True, id="scheduler", marks=pytest.mark.full),
    ],
)
def test_a_signal_saves_and_ends_the_sweep(tmp_path, number, whole_group):
    folder = tmp_path / "my run (1)"
    words = ["train", "-m", *TOY, FOREVER, "train.seed=0,1", f"hydra.sweep.dir={folder.name}"]
    with Command(tmp_path, *words) as command:
        command.wait_until(lambda: read_metrics(folder / "0"))
        processes = command.descendants()
        (os.killpg if whole_group else os.kill)(command.process.pid, number)
        output = command.finish(128 + number)
    assert_all_end(processes)
    [saved] = checkpoints.list_checkpoints(folder / "0/checkpoints")
    assert checkpoints.read_state(saved).step == read_metrics(folder / "0")[-1]["step"]
    assert not (folder / "1").exists()
    assert list(map(shlex.split, re.findall("to carry on.*? with (.*)", output))) == [
        [f'checkpoint.resume="{folder}/0"'],
        [f'hydra.sweep.dir="{folder.name}"'],
    ]
    assert "Traceback" not in output


@pytest.mark.full
def test_ctrl_c_saves_though_it_ends_the_reader_of_the_output(tmp_path):
    train = shlex.join([*TILEWEAVE, "train", *TOY, FOREVER, "hydra.run.dir=."])
    with Command(tmp_path, "-c", f"{train} 2>&1 | cat", program=["bash"]) as command:
        command.wait_until(lambda: read_metrics(tmp_path))
        processes = command.descendants()
        [reader] = [process for process in processes if process.name() == "cat"]
        reader.kill()
        os.killpg(command.process.pid, signal.SIGINT)
        assert_all_end(processes)
    [saved] = checkpoints.list_checkpoints(tmp_path / "checkpoints")
    assert checkpoints.read_state(saved).step == read_metrics(tmp_path)[-1]["step"]
    assert JobRecord.read(tmp_path).status == "interrupted"


def test_a_kill_during_a_save_leaves_the_previous_checkpoint(tmp_path, expected):
    words = ["train", *TOY, "train.steps=6", "checkpoint.every=2", "checkpoint.keep=1"]
    words += ["hydra.run.dir=."]
    with Command(tmp_path, *words, "framework.stall_at_save=2") as command:
        command.wait_until((tmp_path / "checkpoints/step-00000004.partial/toy/model.pt").exists)
        processes = command.descendants()
        settings = (tmp_path / ".hydra/overrides.yaml").read_text()
        assert "another job is running" in run_command(tmp_path, *words, code=1)
        assert JobRecord.read(tmp_path).status == "unfinished"
        assert (tmp_path / ".hydra/overrides.yaml").read_text() == settings
        assert named_shared_memory([command.process, *processes]) == []
        command.process.kill()
    assert_all_end(processes)
    assert "resuming after step 2" in run_command(tmp_path, *words, "framework.stall_at_save=0")
    assert trace(read_metrics(tmp_path)) == expected
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-00000006"]


@pytest.mark.full
def test_two_torchrun_agents_run_one_job(tmp_path, expected):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def agent(node):
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
        torchrun += [f"--node-rank={node}", "--master-addr=127.0.0.1", f"--master-port={port}"]
        words = ["-m", "tileweave_recipes", "train", *TOY, "train.steps=6"]
        return Command(tmp_path, *words, program=torchrun)

    with agent(0) as first, agent(1) as second:
        first.finish()
        second.finish()
    [folder] = tmp_path.glob("outputs/*/*")
    assert trace(read_metrics(folder)) == expected
    assert JobRecord.read(folder).status == "finished"


@pytest.mark.full
@pytest.mark.parametrize("tasks", [1, 2])
def test_submitit_runs_the_ranks_as_children_or_as_tasks(tmp_path, expected, tasks):
    launcher = ["hydra/launcher=submitit_local", f"hydra.launcher.tasks_per_node={tasks}"]
    run_command(tmp_path, "train", "-m", *TOY, *launcher, "train.steps=6", "hydra.sweep.dir=out")
    assert trace(read_metrics(tmp_path / "out/0")) == expected
    assert (tmp_path / "out/report.png").exists()


@pytest.mark.full
def test_submitit_requeues_a_job_from_its_checkpoint(tmp_path):
    words = ["train", "-m", *TOY, "hydra/launcher=submitit_local", "train.steps=600"]
    with Command(tmp_path, *words, "hydra.sweep.dir=out") as command:
        command.wait_until(lambda: read_metrics(tmp_path / "out/0"))
        [task] = [p for p in command.descendants() if "submitit.core._submit" in p.cmdline()]
        task.send_signal(signal.SIGUSR2)
        command.finish()
    assert "resuming after step" in (tmp_path / "out/0/train.log").read_text()
    assert [row["step"] for row in read_metrics(tmp_path / "out/0")] == list(range(1, 601))


@pytest.mark.full
def test_a_non_finite_loss_fails_the_command_and_names_the_step(tmp_path):
    words = ["train", *TOY, "framework.nan_at_call=3", "hydra.run.dir=."]
    assert "the loss is nan at step 3" in run_command(tmp_path, *words, code=1)
    assert len(read_metrics(tmp_path)) == 2
