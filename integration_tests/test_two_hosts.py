"""Training with the experts on two hosts, whose link is then cut."""

import re
import sys
from contextlib import ExitStack, contextmanager
from itertools import product

import pytest

from tileweave_recipes.reports.metrics import read_metrics
from tileweave_recipes.reports.records import JobRecord
from tileweave_testing.hosts import ADDRESSES, two_hosts
from tileweave_testing.jobs import Command, trace

pytestmark = pytest.mark.full

JOB = "model=tiny layout.ep=4 train.device=cpu train.dtype=float32 train.tensorboard=false"
JOB += " train.schedule=constant train.warmup_steps=2 train.validate_every=0"


@contextmanager
def job(hosts, folder, name, port, *words):
    """Two ranks on each host. A rank's lines start with its number on its host."""
    with ExitStack() as stack:
        agents = []
        for host in range(2):
            torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
            torchrun += ["--nproc-per-node=2", f"--node-rank={host}", "--tee=3"]
            torchrun += [f"--master-addr={ADDRESSES[0]}", f"--master-port={port}"]
            torchrun += [f"--log-dir=logs-{port}-{host}", "-m", "tileweave_recipes", "train"]
            arguments = (*JOB.split(), f"hydra.run.dir={name}", *words)
            program = [*hosts.on(host), *torchrun]
            agents.append(
                stack.enter_context(Command(folder, *arguments, program=program, timeout=900))
            )
        yield agents


def train_until_cut(hosts, folder, name, port, num_steps, *words):
    """Returns the first agent's output."""
    words = ("train.steps=100000", "train.timeout_seconds=45", *words)
    with job(hosts, folder, name, port, *words) as agents:
        agents[0].wait_until(lambda: len(read_metrics(folder / name)) >= num_steps)
        hosts.set_wire("down")
        outputs = [agent.finish(code=1) for agent in agents]
    hosts.set_wire("up")
    for output, rank in product(outputs, range(2)):
        assert re.search(rf"\[default{rank}\]:failed: rank \d .* the network is down", output), (
            output
        )
    assert "the network is down" in JobRecord.read(folder / name).reason
    return outputs[0]


def test_two_hosts_give_stocks_losses_and_resume_after_their_link_is_cut(tmp_path):
    with two_hosts() as hosts:
        output = train_until_cut(hosts, tmp_path, "ours", 29500, 4, "checkpoint.every=3")
        assert "chose 'collective' for 4 ranks" in output
        before = read_metrics(tmp_path / "ours")
        num_steps = len(before) + 2
        words = (f"train.steps={num_steps}", "checkpoint.resume=ours")
        with job(hosts, tmp_path, "ours", 29501, *words) as agents:
            output, _ = (agent.finish() for agent in agents)
        assert "resuming after step" in output
        # This cut can only meet the framework's own collectives.
        train_until_cut(hosts, tmp_path, "stock", 29502, num_steps, "kernels=stock")
    ours, stock = (read_metrics(tmp_path / name)[:num_steps] for name in ("ours", "stock"))
    assert trace(ours[:-2]) == trace(before)
    assert [row["loss"] for row in ours] == pytest.approx([row["loss"] for row in stock], abs=1e-4)
