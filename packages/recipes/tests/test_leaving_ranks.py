"""A rank that torchrun started ends through Python's own shutdown, beside gloo's threads."""

import subprocess
import sys

import pytest

# The threads run only when their rank is idle, as on a loaded machine.
SCRIPT = """
import os, sys
from pathlib import Path
import torch, torch.distributed as dist
from tileweave_recipes.machine.launch import leave_ranks

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
cores = sorted(os.sched_getaffinity(0))
for job in range(12):
    for rank in range(2):
        if os.fork():
            continue
        store = f"file://{sys.argv[1]}/{job}"
        dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
        held_by_a_framework = [dist.group.WORLD, dist.new_group()]
        sys.setswitchinterval(1)
        for thread in Path("/proc/self/task").iterdir():
            os.sched_setaffinity(int(thread.name), {cores[-rank]})
            if "runloop" in (thread / "comm").read_text():
                os.sched_setscheduler(int(thread.name), os.SCHED_IDLE, os.sched_param(0))
        dist.all_reduce(torch.ones(4), group=held_by_a_framework[job % 2])
        leave_ranks()
        sys.exit()
    print(*(os.waitstatus_to_exitcode(os.wait()[1]) for _ in range(2)), flush=True)
"""


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="it schedules threads as Linux does")
def test_a_finished_rank_does_not_abort_while_its_group_is_held(tmp_path):
    codes = subprocess.check_output(
        [sys.executable, "-c", SCRIPT, tmp_path], text=True, timeout=240
    )
    assert codes.split() == ["0"] * 24
