"""`tileweave bench model`: a Hugging Face MoE on Tileweave, beside transformers' default."""

import argparse
import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tileweave_bench.cases import Case, run_cases
from tileweave_bench.report import Result
from tileweave_bench.roster import OURS, Roster
from tileweave_bench.targets import lora_targets, model_targets
from tileweave_bench.timing import fastest_matmul_dtype, peak_bytes
from tileweave_kernels.reference.accuracy import relative_error
from tileweave_recipes.commands.arguments import count
from tileweave_recipes.compose import compose
from tileweave_recipes.machine.versions import missing_extra

_STOCK = "transformers"
_PROMPT_TOKENS = 4


def main(argv: list[str]) -> int:
    standard = compose(["recipe=finetune"]).model.pretrained
    parser = _parser(standard)
    args = parser.parse_args(argv)
    device, dtype = torch.device(args.device), getattr(torch, args.dtype)
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: torch finds no CUDA device")
    if obstacle := missing_extra("transformers", "transformers"):
        parser.error(obstacle)
    if args.lora_rank and (obstacle := missing_extra("peft", "lora")):
        parser.error(obstacle)
    try:
        models = _load(args.model, dtype, device, args.lora_rank)
    except (OSError, ValueError) as error:
        parser.error(f"--model {args.model} cannot be used: {error}")
    num_tokens = args.tokens or (512 if fastest_matmul_dtype(dtype, device) == dtype else 32)
    size, vocabulary = (1, max(num_tokens, _PROMPT_TOKENS)), models[_STOCK].config.vocab_size
    tokens = torch.randint(vocabulary, size, generator=torch.manual_seed(0)).to(device)
    # At a rate of 0 the optimizer does all its work, and every step meets the same weights.
    trained = [weight for weight in models[_STOCK].parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=0, fused=True)
    has_targets = (args.model, dtype) == (standard, torch.bfloat16)
    print(args.model)
    if args.lora_rank:
        name = f"LoRA of rank {args.lora_rank} on {size[1]} tokens"
        measure = partial(_measure_lora, name, optimizer, models, tokens, args.rounds)
        case = Case(name, measure, lora_targets(args.lora_rank) * has_targets)
        return run_cases("model", [case], device, dtype, args.output_dir, ["transformers", "peft"])
    works = {
        f"generating {args.new_tokens} tokens": partial(_generate, args.new_tokens),
        f"fine-tuning on {size[1]} tokens": partial(_fine_tune, optimizer),
    }
    cases = []
    for name, work in works.items():
        measure = partial(_measure, name, work, models, tokens, args.rounds)
        cases.append(Case(name, measure, model_targets(work.func is _fine_tune) * has_targets))
    return run_cases("model", cases, device, dtype, args.output_dir, ["transformers"])


def _parser(standard: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tileweave bench model", description=__doc__)
    add = parser.add_argument
    add("--model", default=standard, help="a hub name or a folder (default: %(default)s)")
    add("--tokens", type=count, help="in a step: 512, or 32 on a processor that lacks the dtype")
    add("--new-tokens", type=count, default=32, help="how many to generate")
    add("--lora-rank", type=count, help="time a step of LoRA on the experts, beside PEFT's")
    add("--device", choices=("cuda", "cpu"), default="cuda" if torch.cuda.is_available() else "cpu")
    add("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    add("--rounds", type=count, default=5)
    add("--output-dir", type=Path, default=Path("outputs/bench"))
    return parser


def _load(
    name: str, dtype: torch.dtype, device: torch.device, lora_rank: int | None = None
) -> dict[str, Any]:
    """Two models over one set of weights."""
    from transformers import AutoModelForCausalLM

    from tileweave_transformers import apply

    stock = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)
    if lora_rank:
        from tileweave_recipes.trainers.huggingface.lora import add_lora

        stock.set_experts_implementation("grouped_mm")
        stock = add_lora(stock, lora_rank)
        generator = torch.Generator(device).manual_seed(0)
        for key, weight in stock.named_parameters():
            if "lora_B" in key:  # PEFT's zeros would keep the factors out of the compared losses.
                weight.detach().normal_(0, 0.01, generator=generator)
    ours = copy.deepcopy(stock, {id(weight): weight for weight in stock.parameters()})
    return {OURS: apply(ours), _STOCK: stock}


def _generate(num_tokens: int, model: Any, tokens: Tensor) -> None:
    prompt = tokens[:, :_PROMPT_TOKENS]
    lengths = {"min_new_tokens": num_tokens, "max_new_tokens": num_tokens}
    model.eval().generate(
        prompt, attention_mask=torch.ones_like(prompt), do_sample=False, **lengths
    )


def _fine_tune(optimizer: torch.optim.Optimizer, model: Any, tokens: Tensor) -> None:
    optimizer.zero_grad()
    model.train()(tokens, labels=tokens, use_cache=False).loss.backward()
    optimizer.step()


@torch.no_grad()
def _loss(model: Any, tokens: Tensor) -> Tensor:
    return model.eval()(tokens, labels=tokens).loss


def _measure(
    case: str,
    work: Callable[[Any, Tensor], None],
    models: Mapping[str, Any],
    tokens: Tensor,
    rounds: int,
) -> list[Result]:
    roster, losses = Roster(case, tokens.device), {_STOCK: _loss(models[_STOCK], tokens)}
    with roster.attempt(OURS):
        losses[OURS] = _loss(models[OURS], tokens)
        roster.judge_error(OURS, relative_error(losses[OURS], losses[_STOCK]), models[OURS].dtype)
    step_ms = roster.median_ms({n: partial(work, m, tokens) for n, m in models.items()}, rounds)
    results = []
    for name, ms in step_ms.items():
        figures = {"step_ms": ms, "loss": losses[name].item()}
        figures |= {"vs_stock": step_ms[_STOCK] / ms} if _STOCK in step_ms else {}
        results.append(Result(case, name, figures))
    return results + roster.absentees()


def _measure_lora(
    case: str,
    optimizer: torch.optim.Optimizer,
    models: Mapping[str, Any],
    tokens: Tensor,
    rounds: int,
) -> list[Result]:
    """A peak is all but the frozen weights: it includes the factors and the optimizer's state."""
    work = partial(_fine_tune, optimizer)
    results, peaks = _measure(case, work, models, tokens, rounds), {}
    held = sum(t.nbytes for w, state in optimizer.state.items() for t in (w, *state.values()))
    for name in (row.contender for row in results if row.figures):
        optimizer.zero_grad()
        peaks[name] = held + peak_bytes(partial(work, models[name], tokens), tokens.device)
    figures = {name: {"peak_mib": peak / 2**20} for name, peak in peaks.items()}
    if len(peaks) == 2:
        figures[OURS]["peak_ratio"] = peaks[OURS] / peaks[_STOCK]
    return [replace(r, figures={**r.figures, **figures.get(r.contender, {})}) for r in results]
