"""What `tileweave qualify` runs, the most valuable first. A new check is one more `Item`."""

from collections.abc import Sequence
from typing import NamedTuple

from tileweave_bench import mhc
from tileweave_bench.moe import LAUNCHES
from tileweave_bench.moe_problems import SHAPES


class Item(NamedTuple):
    """One command. Keep it to a few minutes on a GPU, since a stopped item starts afresh."""

    name: str
    shows: str
    """Its row in the table of what has run where. Items may share one."""
    command: str
    """Passes if it exits with 0. A benchmark's report in `{out}` is recorded with it."""
    size: str = ""
    """The command's last arguments."""
    tiny: str | None = None
    """What a rehearsal on a CPU passes in their place. None leaves that to a like item."""
    devices: Sequence[str] = ("cuda",)
    num_devices: int = 1
    blocks: Sequence[str] = ("moe", "mhc")
    """Whose kernels it runs. It runs again when their fingerprint changes."""
    needs: Sequence[str] = ()
    """Packages or programs without which it is skipped."""
    peers: Sequence[str] = ()
    """Packages that it uses if they are installed. It runs again when one more is."""
    ahead: Sequence[str] = ()
    """Jobs for `ahead.py`, which compile its Triton kernels while earlier items run."""


_TILEWEAVE = "{python} -m tileweave_recipes"
_CHECK = "{python} -m tileweave_bench.qualify.checks"
_ON_DEVICE = "--device {device}"
_TINY_MOE = "--shapes 16,32,16,4,2 --rounds 1"
_CPU, _BOTH, _ALL = ("cpu",), ("cuda", "cpu"), ("cuda", "cpu", "npu")
_TESTED_WITH = ("liger-kernel", "transformers", "peft", "torchao")
_FRAMEWORKS = ("megatron-core", "deepspeed")
_LINES = "integration_tests/test_megatron_launch_lines.py"


def _kernels(device: str, moe_shapes: Sequence[str]) -> Item:
    """The benchmarks' shapes in BF16, and one that fills no tile in the other dtypes."""
    problems = [f"moe/{shape}/bfloat16" for shape in moe_shapes]
    problems += [
        f"mhc/{t}x{h}/bfloat16/{form}" for t, h in mhc.SHAPES[device] for form in mhc.FORMS
    ]
    for dtype, form in zip(("float16", "float32"), mhc.FORMS, strict=True):
        problems += [f"moe/301,200,72,5,3/{dtype}", f"mhc/301x200/{dtype}/{form}"]
    ours = {"moe": LAUNCHES, "mhc": ["tileweave"]}
    return Item(
        "kernels",
        "The kernels against the reference",
        f"{_CHECK} kernels {_ON_DEVICE}",
        size=f"--problems {' '.join(problems)}",
        tiny="--problems moe/19,48,24,4,2/float32 mhc/5x48/float32/shifted",
        devices=[device],
        ahead=[f"{problem} {name}" for problem in problems for name in ours[problem[:3]]],
    )


def _recipe(name: str, overrides: str) -> Item:
    return Item(
        name,
        "The default recipe against stock",
        f"{_CHECK} recipe {{out}} train.device={{device}} {overrides}",
        devices=_ALL,
        needs=["hydra-core", "megatron-core"],
    )


def _doctor(name: str, shows: str, options: str) -> Item:
    return Item(name, shows, f"{_TILEWEAVE} doctor {_ON_DEVICE} {options}", devices=_ALL)


def _moe(shape: str, device: str = "cuda", dtype: str = "bfloat16") -> Item:
    shapes = [name for name in SHAPES if name.startswith(shape)]
    return Item(
        f"moe-{shape}" + "-fp32" * (dtype == "float32"),
        "`bench moe`",
        f"{_TILEWEAVE} bench moe {_ON_DEVICE} --dtype {dtype} --output-dir {{out}}",
        size=f"--shapes {' '.join(shapes)}",
        devices=[device],
        blocks=["moe"],
        peers=["liger-kernel", "sonic-moe", "transformer-engine"] * (device == "cuda"),
        ahead=[f"moe/{shape}/{dtype} {name}" for name in (*LAUNCHES, "liger")],
    )


def _other_experts(name: str, device: str, options: str) -> Item:
    return Item(
        name,
        "`bench moe --other-experts`",
        f"{_TILEWEAVE} bench moe {_ON_DEVICE} --other-experts --output-dir {{out}}",
        size=options,
        devices=[device],
        blocks=["moe"],
    )


def _fp8(shape: str) -> Item:
    return Item(
        f"fp8-{shape}",
        "`bench fp8`",
        f"{_TILEWEAVE} bench fp8 {_ON_DEVICE} --output-dir {{out}}",
        size=f"--shapes {shape}",
        blocks=["moe", "fp8"],
        peers=["transformer-engine"],
    )


def _mhc(shape: str, form: str, device: str = "cuda") -> Item:
    names = ("tileweave", "liger", "megatron-fused")
    return Item(
        f"mhc-{shape}-{form}",
        "`bench mhc`",
        f"{_TILEWEAVE} bench mhc {_ON_DEVICE} --forms {form} --out {{out}}",
        size=f"--shape {shape}",
        devices=[device],
        blocks=["mhc"],
        peers=["megatron-core", *["liger-kernel", "transformer-engine"] * (device == "cuda")],
        ahead=[f"mhc/{shape}/bfloat16/{form} {name}" for name in names],
    )


def _ep(name: str, ep: int, device: str, options: str) -> Item:
    return Item(
        name,
        "`bench moe --ep`",
        f"{_TILEWEAVE} bench moe {_ON_DEVICE} --ep {ep} --output-dir {{out}}",
        size=options,
        devices=[device],
        num_devices=ep,
        blocks=["moe"],
        peers=_FRAMEWORKS,
    )


def _tests(name: str, shows: str, marker: str, num_parts: int) -> list[Item]:
    return [
        Item(
            f"{name}-{part}",
            shows,
            f"env OMP_NUM_THREADS=1 {{python}} -m pytest -v --full -m '{marker}'"
            f" --ignore {_LINES} --part {part}/{num_parts}",
            size="-n 8 --dist loadfile",
            tiny="packages/core" if (marker, part) == ("gpu", 1) else None,
            needs=["pytest-xdist", "hydra-core", *_FRAMEWORKS, *_TESTED_WITH],
            peers=["transformer-engine"],
        )
        for part in range(1, num_parts + 1)
    ]


def _megatron(name: str, tests: str, num_devices: int) -> Item:
    """Megatron's `pretrain` with and without `--spec`. The launch lines take two devices."""
    kind = "launch lines" if num_devices > 1 else "FP8, CUDA graphs and offloading"
    return Item(
        f"megatron-{name}",
        f"Megatron's {kind} against stock",
        f"{{python}} -m pytest -v -m gpu {_LINES} -k 'on_{num_devices}_gpu and ({tests})'",
        num_devices=num_devices,
        blocks=["moe"],
        needs=["pytest", "megatron-core", "transformer-engine"]
        + ["deep-ep"] * (tests != "mixtral" and num_devices > 1),
    )


def _step(name: str, framework: str, overrides: str, devices: Sequence[str] = _BOTH) -> Item:
    package = "megatron-core" if framework == "megatron" else framework
    return Item(
        f"step-{name}",
        "`bench step`",
        f"{_TILEWEAVE} bench step --output {{out}} train.device={{device}} framework={framework}"
        f" {overrides}",
        devices=devices,
        blocks=["moe"] if "mhc=none" in overrides else ["moe", "mhc"],
        needs=["hydra-core", package],
        peers=["transformer-engine"],
    )


_GPU_SHAPES = ("qwen3-30b", "dsv3-ep32", "fine-7b", "small-batch", "dsv3-ep8")
_ON_A_GPU = _kernels("cuda", _GPU_SHAPES)
_CPU_DTYPES = ("bfloat16", "float32")

ITEMS = [
    _ON_A_GPU,
    _kernels("cpu", ["cpu", "granite-1b"]),
    _recipe("recipe", "layout=single")._replace(tiny="train.steps=2"),
    _moe("qwen3-30b")._replace(tiny=f"{_TINY_MOE} --peers grouped_mm liger"),
    _mhc("8192x4096", "classic")._replace(tiny="--shape 8x32 --rounds 1 --peers liger"),
    *map(_moe, _GPU_SHAPES[1:]),
    _mhc("8192x4096", "shifted"),
    *(_mhc("4096x7168", form) for form in mhc.FORMS),
    *(_moe(s, "cpu", dtype) for s in ("cpu", "granite-1b", "decode") for dtype in _CPU_DTYPES),
    *(_mhc("1024x512", form, "cpu") for form in mhc.FORMS),
    Item(
        "kernels-fp8",
        "The FP8 kernels against their reference",
        "{python} -m pytest -v --full packages/core/tests/test_moe_fp8.py",
        tiny="-k refusals",
        blocks=["fp8"],
        needs=["pytest"],
    ),
    _fp8("dsv3-ep32")._replace(tiny=_TINY_MOE),
    _fp8("dsv3-ep8"),
    _doctor("doctor", "`tileweave doctor`", "--dtype bfloat16")._replace(tiny="--no-transports"),
    _doctor("doctor-fp32", "`tileweave doctor`", "--dtype float32"),
    _doctor("transports", "The transports on two devices", "--dtype bfloat16")._replace(
        devices=("cuda", "npu"), num_devices=2
    ),
    _recipe("recipe-ep2", "layout=ep2")._replace(shows="The default recipe at ep 2", num_devices=2),
    _ep("ep-2", 2, "cuda", "--shapes qwen3-30b")._replace(tiny=_TINY_MOE),
    *(_ep(f"ep-{ep}", ep, "cuda", "--shapes qwen3-30b") for ep in (4, 8)),
    _ep("ep-2", 2, "cpu", "--rounds 31"),
    _ep("ep-2-fp32", 2, "cpu", "--rounds 31 --dtype float32"),
    _ep("ep-2-top-8", 2, "cpu", "--shapes 1024,512,256,32,8 --rounds 5 --dtype float32"),
    _ON_A_GPU._replace(
        name="sanitizer",
        shows="The kernels under compute-sanitizer",
        command="env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 "
        + _ON_A_GPU.command,
        tiny=None,
        needs=["compute-sanitizer"],
    ),
    *_tests("gpu-tests", "The tests marked `gpu`", "gpu", 3),
    *_tests("tests", "`make test`, with compiled kernels", "not gpu and not full", 4),
    _megatron("graphs", "graph", 1),
    _megatron("settings", "not graph", 1),
    _megatron("mixtral", "mixtral", 2),
    _megatron("qwen3", "qwen3 and not mxfp8", 2),
    _megatron("fp8-lines", "fp8", 2),
    _step("megatron", "megatron", "model.mhc=none")._replace(
        tiny="model=tiny layout=single train.global_batch_size=2 --steps 1"
    ),
    _step("megatron-mhc", "megatron", "model.mhc=classic"),
    _step("megatron-fp32", "megatron", "train.dtype=float32", _CPU),
    _step("deepspeed", "deepspeed", "model.mhc=none"),
    Item(
        "layouts",
        "Layouts of 1,024 devices in 30 s",
        f"timeout 30 {_TILEWEAVE} layouts model=deepseek-v3 --devices 1024",
        devices=_CPU,
        needs=["hydra-core", "megatron-core"],
    ),
    Item(
        "model",
        "`bench model`",
        f"{_TILEWEAVE} bench model {_ON_DEVICE} --output-dir {{out}}",
        devices=_CPU,
        blocks=["moe"],
        needs=["hydra-core", "transformers"],
    ),
    _other_experts("experts", "cuda", "--shapes qwen3-30b dsv3-ep32")._replace(tiny=_TINY_MOE),
    _other_experts("experts", "cpu", "--rounds 31"),
    _other_experts("experts-fp32", "cpu", "--rounds 31 --dtype float32"),
    Item(
        "lora",
        "`bench model --lora-rank`",
        f"{_TILEWEAVE} bench model {_ON_DEVICE} --lora-rank 16 --output-dir {{out}}",
        devices=_BOTH,
        blocks=["moe"],
        needs=["hydra-core", "transformers", "peft"],
    ),
]
