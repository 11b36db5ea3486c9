"""A repeated launch skips Triton's front end and hands the driver what the first launch did."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from tileweave_kernels.moe_interface import Experts, MoeInputs, WeightGrads
from tileweave_kernels.triton.moe.launch import TritonMoe
from tileweave_plan.moe import MoeSpec


def outline(argument):
    if isinstance(argument, torch.Tensor):
        return argument.dtype, argument.shape
    if isinstance(argument, tuple):
        return [outline(item) for item in argument]
    return argument if isinstance(argument, int | str | None) else type(argument)


def recording_driver(launches):
    """Stands in for CUDA's: real kernels are compiled, and their launches are only noted."""

    def launcher(source, metadata):
        return lambda *arguments: launches.append((metadata.hash, outline(arguments)))

    return SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        launcher_cls=launcher,
        utils=SimpleNamespace(
            load_binary=lambda *_: (1, 1, 0, 0, 1024),
            get_device_properties=lambda device: {"max_shared_mem": 232448},
        ),
    )


def compare_steps(launch):
    launches, through_front_end = [], []
    driver.set_active(recording_driver(launches))
    run = JITFunction.run
    JITFunction.run = lambda *args, **keys: through_front_end.append(1) or run(*args, **keys)
    program = TritonMoe().program(MoeSpec(16, 64, 32, 2, 2), torch.device("cpu"), launch)
    memory = torch.zeros(8 * 64 + 1, dtype=torch.bfloat16)
    experts = Experts((memory.new_zeros(2, 64, 64),), memory.new_zeros(2, 64, 32))

    def step(x):
        launches.clear()
        through_front_end.clear()
        ids, z = torch.zeros(8, 2, dtype=torch.int64), x.new_empty(16, 64)
        inputs = MoeInputs(x.view(8, 64), ids.float(), program.route(ids), experts, None)
        program.backward(inputs, z, program.forward(inputs, z), WeightGrads(experts, False))
        return list(launches)

    first = step(memory[:-1])
    assert len(through_front_end) == len(first) > 0
    assert step(memory[:-1]) == first
    assert not through_front_end
    assert step(memory[1:])[3:] != first[3:], "a misaligned x needs kernels of its own"


@pytest.mark.parametrize("launch", ["megakernel", pytest.param("staged", marks=pytest.mark.full)])
def test_a_repeated_step_makes_the_same_launches(launch):
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    subprocess.run([sys.executable, __file__, launch], env=environment, check=True)


if __name__ == "__main__":
    compare_steps(sys.argv[1])
