"""`tileweave compile`: compiles the kernels of a training job ahead of it."""

import argparse
import time
from pathlib import Path

from tileweave_recipes.compose import compose
from tileweave_recipes.config import Config


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="tileweave compile",
        description="Compile the kernels that `tileweave train` would run with the same settings: "
        "Triton's into TRITON_CACHE_DIR, and the CPU's into TILEWEAVE_CACHE. It needs no GPU and "
        "allocates no model.",
    )
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="as for tileweave train")
    parser.add_argument(
        "--arch", type=int, help="compute capability, such as 90; default: this GPU's, or 90"
    )
    parser.add_argument("--config-dir", type=Path, help="your own config folder")
    arguments = parser.parse_intermixed_args(argv)
    from tileweave_recipes.training.preflight import Machine, prepare

    config = prepare(compose(arguments.overrides, arguments.config_dir), Machine(here=False))
    backend, device = config.kernels.backend, config.train.device
    if backend == "native" or (backend, device) == ("auto", "cpu"):
        _compile_native(required=True)
    elif backend in ("auto", "triton") and device == "cuda":
        _compile(config, arguments.arch)
    else:
        raise ValueError(
            f"kernels={backend} on train.device={device} launches no Triton kernel of "
            "Tileweave's, and no native one; use kernels=auto"
        )


def _compile_native(required: bool) -> None:
    from tileweave_kernels.native import build

    if (problem := build.load()) and required:
        raise ValueError(f"the native kernels cannot be built: {problem}")
    print(f"native kernels: {problem or build.library_path()}")


def _compile(config: Config, arch: int | None) -> None:
    import torch
    from triton import knobs

    import tileweave
    from tileweave_kernels.triton import interpreting
    from tileweave_kernels.triton.offline import SHARED_MEMORY, compile_only, gpu_of
    from tileweave_recipes.planning.precompile import rehearsals

    present = gpu_of(torch.device("cuda")).arch if torch.cuda.is_available() else None
    arch = arch or present or 90
    if arch != present and arch not in SHARED_MEMORY:
        raise ValueError(f"--arch {arch} is not one of {', '.join(map(str, SHARED_MEMORY))}")
    if interpreting():
        raise ValueError("Triton's interpreter compiles nothing; unset TRITON_INTERPRET")
    tileweave.use_tile_table(config.kernels.tile_table)
    layout = config.layout
    job = f"{config.framework.name}, ep {layout.ep}, tp {layout.tp}, {config.train.dtype}"
    print(f"compiling for sm_{arch}: {job}", flush=True)
    for name, rehearse in rehearsals(config, arch):
        began = time.perf_counter()
        with compile_only(arch) as kernels:
            rehearse()
        if arch == present:
            for kernel in kernels:
                kernel._init_handles()  # Builds and caches its host-side launcher too.
        seconds = time.perf_counter() - began
        print(f"  {name:<18}{len(kernels):>3} kernels in {seconds:.1f} s", flush=True)
    print(f"cache: {knobs.cache.dir}")
    if present is None and config.kernels.backend == "auto":
        _compile_native(required=False)  # On this machine the job would run on the CPU.
