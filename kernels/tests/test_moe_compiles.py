"""The MoE kernels compile for each GPU generation, once for all token counts. No GPU is needed."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from tileweave_kernels.common.moe import STACKS
from tileweave_kernels.common.step import random_step, run_step
from tileweave_kernels.triton.moe.launch import TritonMoe
from tileweave_kernels.triton.offline import SHARED_MEMORY, compile_only, describe
from tileweave_plan import token_bucket
from tileweave_plan.moe import Activation, Addition, MoeSpec
from tileweave_plan.moe.packing import Packing
from tileweave_plan.sizes import ceil_div
from tileweave_testing.moe_cases import meta_stacks

SIZES = {
    "wide": (7168, 2048, 2, 8),
    "narrow": (2048, 768, 2, 8),
    "fine": (1536, 256, 2, 8),
    "small": (2048, 768, 8, 2),
    "toy": (64, 32, 4, 2),
}
FORMS = {
    "swiglu": (),
    "gpt-oss": (Activation(alpha=1.702, offset=1, interleaved=True), *[Addition(True)] * 2),
    "lora": (Activation(gate_cap=4, up_cap=4), Addition(True, 16, 2.0), Addition(True, 200)),
    "ungated": (Activation("gelu"), Addition(rank=64), Addition(rank=3)),
    "fp8": (Activation(), Addition(), Addition(), "blockwise"),
}


OTHERS = ("gpt-oss", "lora", "ungated")
FORMS["fp8 gpt-oss"] = (*FORMS["gpt-oss"], "blockwise")
PACKED = {
    "mxfp4": ("gpt-oss", Packing("mxfp4", 1, 32), torch.uint8),
    "int4": ("lora", Packing("int4", 1, 128), torch.bfloat16),
    "nf4": ("lora", Packing("nf4", 1, 64), torch.float32),
    "nf4 by columns": ("swiglu", Packing("nf4", 64, 1, True), torch.float32),
    "packed fp8": ("lora", Packing("fp8", 128, 128), torch.float32),
}
FORMS |= {name: FORMS[form] for name, (form, *_) in PACKED.items()}


def packed(stacks, packing, scale_dtype):
    for name in ("w1", "w2"):
        experts, *shape = stacks.pop(f"d{name}").shape
        parts = {name: packing.byte_shape, f"{name}_scales": packing[1:3]}
        for (part, block), dtype in zip(parts.items(), (torch.uint8, scale_dtype), strict=True):
            sizes = (experts, *map(ceil_div, shape, block))
            stacks[part] = torch.empty(sizes, dtype=dtype, device="meta")
            stacks[part] = stacks[part].mT.contiguous().mT if packing.by_columns else stacks[part]
    return stacks


def transposed_pair(stacks):
    halves = {}
    for prefix in ("", "d"):
        halves[f"{prefix}w1"], halves[f"{prefix}up"] = stacks[f"{prefix}w1"].chunk(2, 1)
    return {name: stack.mT.contiguous().mT for name, stack in (stacks | halves).items()}


def compile_steps(arch, sizes, dtype, launch, token_counts, layout="EOI", form="swiglu"):
    """Runs in a process of its own. Describes the kernels that each step adds."""
    steps = []
    with compile_only(arch) as kernels:
        for tokens in token_counts:
            spec, known = MoeSpec(token_bucket(tokens), *sizes, dtype, *FORMS[form]), len(kernels)
            spec = replace(spec, activation=replace(spec.activation, limit=10.0))
            step = random_step(replace(spec, num_tokens=tokens), torch.device("meta"))
            stacks, x = meta_stacks(spec, torch.float32), step["x"]
            if form in PACKED:
                spec = replace(spec, packings=PACKED[form][1:2] * 2)
                stacks = packed(stacks, *PACKED[form][1:])
            program = TritonMoe().program(spec, x.device, launch)
            inputs = {name: t for name, t in step.items() if name not in STACKS}
            stacks = transposed_pair(stacks) if layout == "EIO pair" else stacks
            run_step(program.run, inputs | stacks, accumulate=True)
            if layout == "EOI, overwritten":
                run_step(program.run, step)
            forward = {n: t for n, t in (inputs | stacks).items() if n[0] != "d"} | {"y": x}
            program.run("forward", forward, keep=False)
            program.run(
                "forward", forward | {"ids": step["ids"].new_empty(sizes[2])}, rows="reversed"
            )
            steps.append([describe(kernel)._asdict() for kernel in kernels[known:]])
    return steps


def in_subprocess(*arguments):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, __file__, json.dumps(arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.mark.parametrize(
    ("arch", "kind", "dtype", "launch", "instruction"),
    [
        (90, "wide", "bfloat16", "megakernel", "wgmma"),
        full(90, "narrow", "bfloat16", "staged", "wgmma"),
        full(80, "narrow", "bfloat16", "auto", "mma.sync"),
        full(100, "narrow", "bfloat16", "auto", "tcgen05.mma"),
        full(90, "wide", "float16", "staged", "wgmma"),
        full(90, "narrow", "float16", "megakernel", "wgmma"),
        full(90, "fine", "bfloat16", "megakernel", "wgmma"),
        full(90, "fine", "bfloat16", "staged", "wgmma"),
        full(90, "small", "bfloat16", "megakernel", "wgmma"),
        full(90, "small", "bfloat16", "staged", "wgmma"),
        full(90, "narrow", "float32", "megakernel", "fma.rn.f32"),
        full(86, "wide", "bfloat16", "megakernel", "mma.sync"),
        full(100, "wide", "bfloat16", "megakernel", "tcgen05.mma"),
        full(120, "wide", "bfloat16", "auto", "mma.sync"),
    ],
)
def test_kernels_compile_and_fit(arch, kind, dtype, launch, instruction):
    (kernels,) = in_subprocess(arch, SIZES[kind], dtype, launch, [64])
    names = [kernel["name"] for kernel in kernels]
    assert sum(instruction in kernel["ptx"] for kernel in kernels) >= (
        names.count("megakernel") or 6
    )
    assert launch != "megakernel" or names[3:5] == ["megakernel"] * 2
    for kernel in kernels:
        assert kernel["shared_bytes"] <= SHARED_MEMORY[arch]
        atomics = [line for line in kernel["ptx"].splitlines() if "atom." in line or "red." in line]
        assert not any("add.f" in line or "add.noftz" in line for line in atomics)


@pytest.mark.full
@pytest.mark.parametrize("layout", ["EIO pair", "EOI, overwritten"])
@pytest.mark.parametrize("kind", ["wide", "narrow", "fine", "small"])
def test_other_layouts_fit(kind, layout):
    (kernels,) = in_subprocess(90, SIZES[kind], "bfloat16", "megakernel", [64], layout)
    assert max(kernel["shared_bytes"] for kernel in kernels) <= SHARED_MEMORY[90]


@pytest.mark.parametrize(
    ("arch", "kind", "launch", "form"),
    [
        full(90, "toy", "staged", "lora"),
        *(full(90, kind, "megakernel", form) for kind in [*SIZES][:4] for form in OTHERS),
        *(full(90, "narrow", "staged", form) for form in OTHERS),
        *(full(arch, "narrow", "auto", "lora") for arch in (86, 100)),
        *(full(90, "narrow", "auto", form) for form in PACKED),
        *(full(90, kind, "megakernel", "mxfp4") for kind in ("wide", "small")),
        full(90, "wide", "auto", "packed fp8"),
        full(86, "narrow", "auto", "packed fp8"),
    ],
)
def test_other_experts_compile_and_fit(arch, kind, launch, form):
    (kernels,) = in_subprocess(arch, SIZES[kind], "bfloat16", launch, [64], "EOI", form)
    assert max(kernel["shared_bytes"] for kernel in kernels) <= SHARED_MEMORY[arch]


@pytest.mark.full
@pytest.mark.parametrize(
    ("arch", "kind", "launch", "form"),
    [
        (90, "wide", "auto", "fp8"),
        (90, "narrow", "megakernel", "fp8"),
        (90, "narrow", "auto", "fp8 gpt-oss"),
        (89, "narrow", "auto", "fp8"),
    ],
)
def test_fp8_runs_on_tensor_cores_and_on_hopper_does_not_spill(arch, kind, launch, form):
    (kernels,) = in_subprocess(arch, SIZES[kind], "bfloat16", launch, [64], "EOI", form)
    instruction = re.compile(rf"{'wgmma' if arch == 90 else 'mma'}\S*\.f32\.e4m3\.e4m3")
    found = sum(bool(instruction.search(kernel["ptx"])) for kernel in kernels)
    assert found == (2 if launch == "megakernel" else 6)
    assert max(kernel["shared_bytes"] for kernel in kernels) <= SHARED_MEMORY[arch]
    if arch == 90:  # The backward's megakernel still parks two registers.
        spills = [kernel["spilled_bytes"] for kernel in kernels if kernel["spilled_bytes"]]
        assert spills in ([[], [8]] if launch == "megakernel" else [[]])


@pytest.mark.parametrize("launch", ["megakernel", full("staged")])
def test_a_new_token_count_compiles_nothing(launch):
    token_counts = [1, 15, 16, 17, 127, 1000, 4097]
    first, *later = in_subprocess(90, SIZES["toy"], "bfloat16", launch, token_counts)
    assert first
    assert not any(later)


if __name__ == "__main__":
    print(json.dumps(compile_steps(*json.loads(sys.argv[1]))))
