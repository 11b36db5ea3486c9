"""`tileweave bench qlora`: `recipe=finetune` with a LoRA on 4-bit experts, on a whole model."""

import argparse
import shlex
import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import torch.nn.functional as F

from tileweave_bench.harness.cases import Case, run_cases
from tileweave_bench.harness.comparison import Comparison, Unavailable, WrongResult
from tileweave_bench.harness.options import make_parser, parse
from tileweave_bench.harness.results import OURS
from tileweave_bench.model import GRANITE
from tileweave_recipes.commands.arguments import count
from tileweave_recipes.compose import load_config
from tileweave_recipes.config import Config
from tileweave_recipes.data.batches import Batches
from tileweave_recipes.machine import devices, signals
from tileweave_recipes.machine.shell import format_override
from tileweave_recipes.machine.versions import installed_version, missing_extra
from tileweave_recipes.planning.estimate import estimate
from tileweave_recipes.reports.metrics import Row, read_metrics
from tileweave_recipes.trainers import Batch
from tileweave_recipes.training import loop, ranks

_NUM_LAYERS, _RANK = 24, 8
_ORACLE, _LOSS_ERROR = "bitsandbytes", 1e-4
_JOB = f"""recipe=finetune framework.lora_rank={_RANK} train.global_batch_size=1
    train.warmup_steps=0 train.tensorboard=false"""
_PACKAGES = ("transformers", "peft", "deepspeed", _ORACLE)


def main(argv: list[str]) -> int:
    parser = make_parser("qlora", __doc__, "--device")
    add = parser.add_argument
    add("case", choices=("gpt-oss", "nf4"), help="gpt-oss-20b's shapes, or a real model in NF4")
    add("--layers", type=count, default=_NUM_LAYERS, help="of gpt-oss (default: %(default)s)")
    add("--model", default=GRANITE, help="for NF4, a hub name or a folder (default: %(default)s)")
    add("--tokens", type=count, default=512, help="in a step (default: %(default)s)")
    add("--steps", type=count, help="default: 3 for gpt-oss, and 10 for NF4")
    add("--offload-experts", action="store_true", help="keep them in host memory")
    args = parse(parser, argv)
    if reason := missing_extra("peft", "lora") or missing_extra("deepspeed", "deepspeed"):
        parser.error(reason)
    if args.case == "nf4":
        name = f"{'Granite 1B' if args.model == GRANITE else args.model} in NF4"
        measure, dtype = _nf4, torch.float32
    else:
        name = "gpt-oss-20b's shapes" + f" in {args.layers} layers" * (args.layers != _NUM_LAYERS)
        measure, dtype = _gpt_oss, torch.bfloat16
    name += f" on {args.tokens} tokens" + ", experts on the host" * args.offload_experts
    case = Case(name, partial(measure, args))
    with signals.on_stop_signal(signals.interrupt):  # So that no checkpoint is left behind.
        return run_cases(
            "qlora", [case], args.device, dtype, args.output_dir, _PACKAGES, "tokens_per_second"
        )


def _gpt_oss(args: argparse.Namespace, comparison: Comparison) -> None:
    from tileweave_bench.gpt_oss import write_checkpoint

    with _scratch(args) as folder:
        write_checkpoint(folder / "model", args.layers)
        words = "data.tokenizer=bytes train.recompute=true train.validate_every=0"
        _train(_job(args, folder / "model", args.steps or 3, words), folder / "run", comparison)


def _nf4(args: argparse.Namespace, comparison: Comparison) -> None:
    """In FP32, whose rounding cannot hide a difference in the weights."""
    if not installed_version(_ORACLE):
        raise Unavailable(f"it is checked against {_ORACLE}; pip install {_ORACLE}")
    words = "model.quantize=nf4 train.dtype=float32 train.lr=1e-3 train.validation_batches=2"
    config = _job(args, args.model, args.steps or 10, words)
    with _scratch(args) as folder:
        rows = _train(config, folder, comparison)
    first, before = _losses_by_bitsandbytes(config)
    ours, after = rows[0]["loss"], rows[-1]["validation_loss"]
    comparison.record("first_loss", {OURS: ours, _ORACLE: first})
    comparison.record("held_out_loss", {OURS: after, _ORACLE: before})
    comparison.check(OURS, abs(ours / first - 1), _LOSS_ERROR)
    if not after < before:
        raise WrongResult(f"tuning took the held-out loss from {before:.4f} to {after:.4f}")


@contextmanager
def _scratch(args: argparse.Namespace) -> Iterator[Path]:
    """Beside the report, because the system's temporary folder may lie in memory."""
    with TemporaryDirectory(prefix="qlora-", dir=args.output_dir) as folder:
        yield Path(folder).absolute()


def _job(args: argparse.Namespace, model: str | Path, num_steps: int, words: str) -> Config:
    settings = {
        "model.pretrained": model,
        "framework.offload_experts": args.offload_experts,
        "train.device": args.device.type,
        "train.seq_length": args.tokens,
        "train.steps": num_steps,
    }
    own = " ".join(format_override(key, value) for key, value in settings.items())
    return load_config(shlex.split(f"{_JOB} {words} {own}"))


def _train(config: Config, folder: Path, comparison: Comparison) -> list[Row]:
    """The first step, which compiles the kernels, is timed only if there is no other."""
    peak = ranks.run(config, _on_rank, folder)
    rows = read_metrics(folder)
    comparison.figures[OURS] |= {
        "tokens_per_second": statistics.median(r["tokens_per_second"] for r in rows[1:] or rows),
        "peak_gb": peak / 1e9,
        "estimated_gb": estimate(config).total_bytes / 1e9,
        "expert_imbalance": rows[-1]["expert_imbalance"],
    }
    return rows


def _on_rank(device: torch.device, config: Config, folder: Path) -> int:
    """The peak covers loading, the steps and the checkpoint."""
    loop.train(config, folder, device)
    return devices.peak_memory(device)


@torch.no_grad()
def _losses_by_bitsandbytes(config: Config) -> tuple[float, float]:
    """Stock transformers' on the first batch and the held-out ones, before any tuning."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit
    from transformers import AutoModelForCausalLM

    from tileweave_transformers.experts import is_transposed
    from tileweave_transformers.packed.stacks import stacks_of

    model = AutoModelForCausalLM.from_pretrained(
        config.model.pretrained, dtype=torch.float32, trust_remote_code=False
    )
    for name, stack in stacks_of(model).items():
        is_turned = is_transposed(model.get_submodule(name.rpartition(".")[0]))
        for matrix in stack.mT if is_turned else stack:
            matrix.copy_(dequantize_4bit(*quantize_4bit(matrix.contiguous(), quant_type="nf4")))

    def loss(batches: Sequence[Batch]) -> float:
        logits = torch.cat([model(batch.tokens, use_cache=False).logits for batch in batches])
        labels = torch.cat([batch.labels for batch in batches])
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten()).item()

    data, host = Batches(config), torch.device("cpu")
    rounds = range(data.num_validation_batches)
    held_out = [batch for number in rounds for batch in data.validation(number, 0, host)]
    return loss(data.training(0, host)), loss(held_out)
