"""Hashes the Triton kernels that `tileweave compile` builds for a few typical jobs.

Run as `python -m tileweave_bench.qualify.triton_ir ARCH`, with Triton's interpreter off. A kernel
is taken as Triton's first IR, inlined and without its name and source lines, and its launch
options. With Triton's version these decide its PTX, and they are much quicker to get.
"""

import json
import multiprocessing
import re
import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
import triton
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend

from tileweave import mega_moe
from tileweave.backends import load_backend
from tileweave_bench.moe.packed_problems import PUBLISHED, make_lora_problem
from tileweave_bench.moe.problems import SHAPES
from tileweave_bench.qualify.fingerprint import digest
from tileweave_kernels.triton.offline import compile_only
from tileweave_recipes.config import Config
from tileweave_recipes.planning.precompile import rehearsals
from tileweave_recipes.trainers import load_framework

_JOBS: list[tuple[str, dict[str, Any]]] = [
    *(("moe", {"shape": name}) for name in ("dsv3-ep32", "qwen3-30b", "fine-7b", "small-batch")),
    ("moe", {"dtype": "float32"}),
    ("moe", {"ep": 2, "transport": "auto"}),
    ("moe", {"ep": 2, "transport": "pull"}),
    ("fp8", {"shape": "dsv3-ep32", "fp8": "blockwise"}),
    *(("packed", {"packed": format}) for format in PUBLISHED),
    *(("mhc", {"mhc": form}) for form in ("classic", "shifted")),
]
_OPTIONS = ("num_warps", "num_ctas", "num_stages", "enable_fp_fusion")


def _config(
    shape: str = "qwen3-30b",
    dtype: str = "bfloat16",
    ep: int = 1,
    transport: str = "auto",
    mhc: str = "none",
    fp8: str | None = None,
) -> Config:
    config = Config(load_framework("megatron").settings())
    model, train = config.model, config.train
    _, train.seq_length, model.hidden_size, model.expert_size, *experts = SHAPES[shape]
    model.num_experts, model.top_k = experts
    model.mhc, model.num_dense_layers = mhc, 0 if mhc == "none" else model.num_layers
    train.dtype, train.micro_batch_size = dtype, 1
    config.layout.ep, config.kernels.transport, config.kernels.fp8 = ep, transport, fp8
    return config


def _first_ir(source: ASTSource, target: GPUTarget, options: dict[str, Any]) -> str:
    backend, context = make_backend(target), ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    parsed = backend.parse_options(options)
    helpers = (backend.get_codegen_implementation(parsed), backend.get_module_map())
    module = source.make_ir(target, parsed, *helpers, context)
    text = backend.make_ttir(module, {}, parsed, target.arch).str_nodebug()
    return re.sub(r"public @\w+", "", text) + str([options[name] for name in _OPTIONS])


def kernels_of(launches: Iterable[Callable[[], object]], arch: int) -> list[str]:
    """The text of each kernel that they start. The process can then compile no others."""
    triton.compiler.compile = _first_ir
    with compile_only(arch) as texts:
        for launch in launches:
            launch()
    return texts


def _kernels_of_job(arch: int, settings: dict[str, Any]) -> list[str]:
    if format := settings.get("packed"):
        meta = torch.device("meta")
        problem = make_lora_problem(SHAPES["qwen3-30b"], "even", format, torch.bfloat16, meta)
        vars(load_backend("triton"))["unavailable"] = lambda device: None
        return kernels_of([partial(problem.step, partial(mega_moe, backend="triton"))], arch)
    return kernels_of(dict(rehearsals(_config(**settings), arch)).values(), arch)


def main(arch: int) -> None:
    blocks = {block: [triton.__version__] for block, _ in _JOBS}
    with multiprocessing.get_context("fork").Pool() as pool:
        found = pool.map(partial(_kernels_of_job, arch), [job for _, job in _JOBS], 1)
    for (block, _), texts in zip(_JOBS, found, strict=True):
        blocks[block] += texts
    print(json.dumps({block: digest(texts) for block, texts in blocks.items()}))


if __name__ == "__main__":
    main(int(sys.argv[1]))
