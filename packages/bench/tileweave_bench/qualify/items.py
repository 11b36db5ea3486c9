"""What `tileweave qualify` runs, the most valuable first. A new check is one more `Item`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tileweave_bench.mhc.problems import FORMS, SHAPES
from tileweave_bench.model import GRANITE
from tileweave_bench.moe import external
from tileweave_bench.moe.problems import LAUNCHES


class Item(NamedTuple):
    """One command. Keep it to a few minutes on a GPU, since a stopped item starts afresh."""

    name: str
    title: str
    """Its row in the table of what has run where. Items may share one."""
    command: str
    """Passes if it exits with 0. A benchmark's report in `{out}` is recorded with it."""
    size: str = ""
    """The command's last arguments."""
    tiny: str | None = None
    """What a rehearsal on a CPU passes in their place. Without it, the item is not rehearsed."""
    devices: Sequence[str] = ("cuda",)
    num_devices: int = 1
    blocks: Sequence[str] = ("moe", "mhc")
    """Whose kernels it runs. It runs again when their fingerprint changes."""
    needs: Sequence[str] = ()
    """Packages or programs without which it is skipped."""
    min_arch: int = 80
    """The least compute capability of a GPU that runs it."""
    probe: str = ""
    """A command that shows whether this machine can run it. If that fails, it is skipped."""
    peers: Sequence[str] = ()
    """Packages that it uses if they are installed. It runs again when one more is."""
    precompile: Sequence[str] = ()
    """Jobs for `precompile.py`, which compile its Triton kernels while earlier items run."""


_TILEWEAVE = "{python} -m tileweave_recipes"
_CHECK = "{python} -m tileweave_bench.qualify.checks"
_PYTEST = "{python} -m pytest -v --full --junitxml {out}/tests.xml"
_TINY_MOE = "--shapes 16,32,16,4,2 --rounds 1"
_V4 = (
    "model=deepseek-v4-flash model.vocab_size=256 model.num_layers=4 model.hidden_size=64 "
    "model.num_heads=4 model.head_dim=128 model.num_experts=8 model.top_k=2 model.expert_size=32 "
    "model.deepseek_v4.query_rank=32 model.deepseek_v4.output_rank=16 "
    "train.steps=3 train.seq_length=136 train.global_batch_size=2"
)
_CPU, _BOTH, _ALL = ("cpu",), ("cuda", "cpu"), ("cuda", "cpu", "npu")
_NPU, _SYMMETRIC_HEAP = ("npu",), "NPU_SHMEM_SYMMETRIC_SIZE=4G"
_ASCEND_BUILD = "tileweave_kernels.npu.megakernel.build"
_HAS_PTO = f"{{python}} -c 'import {_ASCEND_BUILD} as build; build.pto_headers()'"
_TESTED_WITH = ("liger-kernel", "transformers", "peft", "torchao")
_FRAMEWORKS = ("megatron-core", "deepspeed")
_QLORA = ("hydra-core", "deepspeed", "peft")
_LINES = "integration_tests/test_megatron_launch_lines.py"
# The formats' own libraries are too large to travel as wheels.
_LEFT_OUT = f"--ignore {_LINES} --ignore-glob '*/transformers/tests/test_packed_*'"
_TE = "transformer-engine"
_FIRST_WITH_FP8 = 89
_SANITIZER = "compute-sanitizer --error-exitcode 1 --report-api-errors no"
_DEVICE_TESTS = (
    "kernels packages/core packages/adapters packages/megatron packages/deepspeed"
    " packages/transformers packages/bench/tests/test_bench_peers.py"
)
"""The other tests without the mark `gpu` use no GPU, and some need a developer's machine."""


def _kernels(device: str, moe_shapes: Sequence[str]) -> Item:
    """The benchmarks' shapes in BF16, and one that fills no tile in the other dtypes."""
    problems = [f"moe/{shape}/bfloat16" for shape in moe_shapes]
    problems += [f"mhc/{t}x{h}/bfloat16/{form}" for t, h in SHAPES[device] for form in FORMS]
    for dtype, form in zip(("float16", "float32"), FORMS, strict=True):
        problems += [f"moe/301,200,72,5,3/{dtype}", f"mhc/301x200/{dtype}/{form}"]
    ours = {"moe": LAUNCHES, "mhc": ["tileweave"]}
    return Item(
        "kernels",
        "The kernels against the reference",
        f"{_CHECK} kernels --device {{device}}",
        size=f"--problems {' '.join(problems)}",
        tiny="--problems moe/19,48,24,4,2/float32 mhc/5x48/float32/shifted",
        devices=[device],
        precompile=[f"{problem} {name}" for problem in problems for name in ours[problem[:3]]],
    )


def _recipe(name: str, title: str, layout: str, **fields: Any) -> Item:
    command = f"{_CHECK} recipe {{out}} train.device={{device}} layout={layout}"
    return Item(name, title, command, devices=_ALL, needs=["hydra-core", "megatron-core"], **fields)


def _doctor(name: str, title: str, dtype: str, **fields: Any) -> Item:
    command = f"{_TILEWEAVE} doctor --device {{device}} --dtype {dtype}"
    return Item(name, title, command, devices=_ALL)._replace(**fields)


def _bench(name: str, words: str, size: str, **fields: Any) -> Item:
    """`words` are the benchmark and the option that chooses its kind, as its title has them."""
    device = "train.device={device}" if words == "step" else "--device {device}"
    command = f"{_TILEWEAVE} bench {words.split()[0]} {device} --output-dir {{out}}"
    return Item(name, f"`bench {words}`", command, size, blocks=["moe"])._replace(**fields)


def _gpu_moe(shape: str, tiny: str | None = None) -> Item:
    jobs = [f"moe/{shape}/bfloat16 {name}" for name in (*LAUNCHES, "liger")]
    peers = ["liger-kernel", "sonic-moe", _TE]
    return _bench(
        f"moe-{shape}", "moe", f"--shapes {shape}", tiny=tiny, peers=peers, precompile=jobs
    )


def _cpu_moe(name: str, options: str) -> Item:
    return _bench(name, "moe", options, devices=_CPU, peers=external.PEERS)


def _mhc(shape: str, form: str, device: str = "cuda", tiny: str | None = None) -> Item:
    names = ("tileweave", "liger", "megatron-fused")
    return _bench(
        f"mhc-{shape}-{form}",
        "mhc",
        f"--shape {shape} --forms {form}",
        tiny=tiny,
        devices=[device],
        blocks=["mhc"],
        peers=["megatron-core", *["liger-kernel", _TE] * (device == "cuda")],
        precompile=[f"mhc/{shape}/bfloat16/{form} {name}" for name in names],
    )


def _fp8(shape: str, tiny: str | None = None) -> Item:
    fields = {"tiny": tiny, "blocks": ["moe", "fp8"], "min_arch": _FIRST_WITH_FP8, "peers": [_TE]}
    return _bench(f"fp8-{shape}", "fp8", f"--shapes {shape}", **fields)


def _packed(shape: str, device: str, tiny: str | None = None) -> Item:
    fields = {"tiny": tiny, "devices": [device], "blocks": ["moe", "packed"]}
    peers = ["kt-kernel"] * (device == "cpu" and not shape.startswith("decode"))
    return _bench(f"packed-{shape}", "packed", f"--shapes {shape}", peers=peers, **fields)


def _ep(name: str, ep: int, options: str, **fields: Any) -> Item:
    size = f"--ep {ep} {options}"
    return _bench(name, "moe --ep", size, num_devices=ep, peers=_FRAMEWORKS, **fields)


def _other_experts(options: str, **fields: Any) -> Item:
    return _bench("experts", "moe --other-experts", f"--other-experts {options}", **fields)


def _step(name: str, framework: str, mhc: str, tiny: str | None = None) -> Item:
    return _bench(
        f"step-{name}",
        "step",
        f"framework={framework} model.mhc={mhc}",
        tiny=tiny,
        devices=_BOTH,
        blocks=["moe"] if mhc == "none" else ["moe", "mhc"],
        needs=["hydra-core", "megatron-core" if framework == "megatron" else framework],
        peers=[_TE],
    )


def _granite(name: str, words: str, options: str, *needs: str) -> Item:
    """It is skipped where the weights are neither in Hugging Face's cache nor to be had."""
    fetch = f'import huggingface_hub as h; h.hf_hub_download("{GRANITE}", "model.safetensors")'
    probe = f"{{python}} -c '{fetch}'"
    return _bench(name, words, options, devices=_CPU, needs=["transformers", *needs], probe=probe)


def _gpt_oss(name: str, options: str, devices: Sequence[str]) -> Item:
    """It is skipped without room for the checkpoint, on the disk or in host memory."""
    disk = "shutil.disk_usage(sys.argv[1]).free"
    memory = 'os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")'
    fits = f'{disk} > 15e9 and {memory} > 20e9, "it needs 15 GB of disk and 20 GB of memory"'
    fields = {"devices": devices, "blocks": ["moe", "packed"], "needs": ["transformers", *_QLORA]}
    probe = f"{{python}} -c 'import os, shutil, sys; assert {fits}' {{out}}"
    return _bench(name, "qlora gpt-oss", f"gpt-oss {options}".strip(), probe=probe, **fields)


def _tests(name: str, title: str, selection: str, num_parts: int) -> list[Item]:
    return [
        Item(
            f"{name}-{part}",
            title,
            f"env OMP_NUM_THREADS=1 {_PYTEST} {_LEFT_OUT} --part {part}/{num_parts}",
            size=f"-n 8 --dist loadfile {selection}",
            tiny="-m gpu packages/core" if (name, part) == ("gpu-tests", 1) else None,
            needs=["pytest-xdist", "hydra-core", *_FRAMEWORKS, *_TESTED_WITH],
            peers=[_TE],
        )
        for part in range(1, num_parts + 1)
    ]


def _megatron(name: str, tests: str, num_devices: int) -> Item:
    """Megatron's `pretrain` with and without `--spec`. The launch lines take two devices."""
    kind = "launch lines" if num_devices > 1 else "FP8, CUDA graphs and offloading"
    return Item(
        f"megatron-{name}",
        f"Megatron's {kind} against stock",
        f"{_PYTEST} -m gpu {_LINES} -k 'on_{num_devices}_gpu and ({tests})'",
        num_devices=num_devices,
        min_arch=_FIRST_WITH_FP8 if tests == "fp8" else 80,
        blocks=["moe"],
        needs=["pytest", "megatron-core", _TE, *["deep-ep"] * (name in ("qwen3", "fp8-lines"))],
    )


def _single_launch(name: str, ep: int) -> list[Item]:
    fields: dict[str, Any] = {"devices": _NPU, "num_devices": ep, "probe": _HAS_PTO}
    title = "across ranks" if ep > 1 else "against the reference"
    check = f"{_CHECK} single-launch --device {{device}} --ep {ep}"
    bench = f"{_TILEWEAVE} bench npu --output-dir {{out}} --ep {ep}"
    return [
        Item(f"npu-{name}", f"The single-launch Ascend kernels {title}", check, **fields),
        Item(f"npu-bench-{name}", "`bench npu`", f"env {_SYMMETRIC_HEAP} {bench}", **fields),
    ]


_GPU_SHAPES = ("qwen3-30b", "dsv3-ep32", "fine-7b", "small-batch", "dsv3-ep8")
_GPU_KERNELS = _kernels("cuda", _GPU_SHAPES)

ITEMS = [
    _GPU_KERNELS,
    _kernels("cpu", ["cpu", "granite-1b"]),
    _recipe("recipe", "The default recipe against stock", "single", tiny="train.steps=2"),
    _gpu_moe("qwen3-30b", f"{_TINY_MOE} --peers grouped_mm liger"),
    _mhc("8192x4096", "classic", tiny="--shape 8x32 --forms classic --rounds 1 --peers liger"),
    *map(_gpu_moe, _GPU_SHAPES[1:]),
    _mhc("8192x4096", "shifted"),
    *(_mhc("4096x7168", form) for form in FORMS),
    _cpu_moe("moe-cpu", "--shapes cpu"),
    _cpu_moe("moe-granite-1b", "--shapes granite-1b"),
    _cpu_moe("moe-granite-1b-2048", "--shapes granite-1b-2048 --scale 1"),
    _cpu_moe("moe-few-wide", "--shapes few-wide --scale 1"),
    _cpu_moe("one-thread", "--shapes cpu granite-1b --scale 1 --threads 1 --peers kt-kernel"),
    _cpu_moe("moe-other-dtype", "--shapes cpu --routings even --scale 1 --dtype {other_dtype}"),
    _cpu_moe("decode", "--shapes decode-1 decode-8 --dtype bfloat16"),
    *(_mhc(f"{t}x{h}", form, "cpu") for t, h in SHAPES["cpu"] for form in FORMS),
    Item(
        "kernels-fp8",
        "The FP8 kernels against their reference",
        f"{_PYTEST} packages/core/tests/test_moe_fp8.py",
        tiny="-k refusals",
        blocks=["fp8"],
        min_arch=_FIRST_WITH_FP8,
        needs=["pytest"],
    ),
    _fp8("dsv3-ep32", _TINY_MOE),
    _fp8("dsv3-ep8"),
    Item(
        "kernels-packed",
        "The kernels for packed experts against expanded ones",
        f"{_PYTEST} packages/core/tests/test_packed.py",
        size="-k triton",
        tiny="-k extreme_scales",
        blocks=["packed"],
        needs=["pytest"],
    ),
    Item(
        "offloaded-experts",
        "Packed experts in host memory beside a GPU, under `Trainer`",
        f"{_PYTEST} packages/transformers/tests/test_offloaded_experts.py",
        size="-m gpu",
        tiny="-k only_rows_cross",
        blocks=["packed"],
        needs=["pytest", "transformers", "peft"],
    ),
    _packed("qwen3-30b", "cuda", f"{_TINY_MOE} --formats nf4"),
    _packed("dsv3-ep32", "cuda"),
    *(_packed(shape, "cpu") for shape in ("granite-1b", "granite-1b-2048", "decode-1")),
    _doctor("doctor", "`tileweave doctor`", "bfloat16", tiny="--no-transports"),
    _doctor("doctor-fp32", "`tileweave doctor`", "float32"),
    _doctor("transports", "The transports", "bfloat16", devices=("cuda", "npu"), num_devices=2),
    _recipe("recipe-ep2", "The default recipe at ep 2", "ep2", num_devices=2),
    Item(
        "npu-build",
        "The single-launch Ascend kernels through CANN's compiler",
        f"{{python}} -m {_ASCEND_BUILD} device",
        devices=_NPU,
        probe=_HAS_PTO,
    ),
    *_single_launch("kernels", 1),
    *_single_launch("ep-2", 2),
    _recipe("recipe-v4", "A small DeepSeek-V4 against stock", "single", size=_V4, tiny=_V4),
    _ep("ep-2", 2, "--shapes qwen3-30b", tiny=f"--ep 2 {_TINY_MOE}"),
    *(_ep(f"ep-{ep}", ep, "--shapes qwen3-30b") for ep in (4, 8)),
    _ep("ep-2", 2, "--rounds 31", devices=_CPU),
    _ep("ep-2-top-8", 2, "--shapes 1024,512,256,32,8 --rounds 5", devices=_CPU),
    _GPU_KERNELS._replace(
        name="sanitizer",
        title="The kernels under compute-sanitizer",
        command=f"env PYTORCH_NO_CUDA_MEMORY_CACHING=1 {_SANITIZER} {_GPU_KERNELS.command}",
        # Some sandboxes do not let it attach to the GPU.
        probe=f"{_SANITIZER} {{python}} -c 'import torch; print(torch.ones(8).cuda().sum())'",
        tiny=None,
        needs=["compute-sanitizer"],
    ),
    *_tests("gpu-tests", "The tests marked `gpu`", "-m gpu", 3),
    *_tests(
        "tests",
        "The unit tests, with compiled kernels",
        f"-m 'not gpu and not full' {_DEVICE_TESTS}",
        4,
    ),
    _megatron("graphs", "graph", 1),
    _megatron("settings", "not graph", 1),
    _megatron("mixtral", "mixtral", 2),
    _megatron("qwen3", "qwen3 and not mxfp8", 2),
    _megatron("fp8-lines", "fp8", 2),
    _step("megatron", "megatron", "none", "model=tiny layout=single train.global_batch_size=2"),
    _step("megatron-mhc", "megatron", "classic"),
    _step("deepspeed", "deepspeed", "none"),
    Item(
        "layouts",
        "Layouts of 1,024 devices in 30 s",
        f"timeout 30 {_TILEWEAVE} layouts model=deepseek-v3 --devices 1024",
        devices=_CPU,
        needs=["hydra-core", "megatron-core"],
    ),
    _granite("model", "model", "--only fine-tuning"),
    _granite("generate", "model", "--only generating --dtype bfloat16"),
    _other_experts("--shapes qwen3-30b dsv3-ep32", tiny=f"--other-experts {_TINY_MOE}"),
    _other_experts("--rounds 31", devices=_CPU),
    _granite("lora", "model --lora-rank", "--lora-rank 16", "peft"),
    _bench(
        "lora",
        "model --lora-rank",
        "--lora-rank 16 --random-weights",
        tiny="--lora-rank 2 --random-weights --layers 1 --tokens 4 --rounds 1",
        needs=["transformers", "peft"],
    ),
    _granite("qlora-nf4", "qlora nf4", "nf4", *_QLORA, "bitsandbytes"),
    _gpt_oss("qlora-gpt-oss", "", _BOTH),
    _gpt_oss("qlora-gpt-oss-offloaded", "--offload-experts", ["cuda"]),
]
