"""`tileweave bench model`: a Hugging Face MoE on Tileweave, beside transformers' default."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tileweave_bench.harness.cases import Case, run_cases
from tileweave_bench.harness.comparison import Comparison
from tileweave_bench.harness.options import make_parser, parse
from tileweave_bench.harness.results import OURS
from tileweave_bench.harness.timing import fastest_matmul_dtype, peak_bytes
from tileweave_kernels.reference.accuracy import relative_error
from tileweave_recipes.commands.arguments import count
from tileweave_recipes.machine.versions import missing_extra

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
_STOCK = "transformers"
_PROMPT_TOKENS = 4


def main(argv: list[str]) -> int:
    parser = make_parser("model", __doc__, "--device", "--dtype", "--rounds")
    parser.set_defaults(rounds=5)
    add = parser.add_argument
    add("--model", default=GRANITE, help="a hub name or a folder (default: %(default)s)")
    add("--tokens", type=count, help="in a step: 512, or 32 on a processor that lacks the dtype")
    add("--new-tokens", type=count, default=32, help="how many to generate")
    add("--lora-rank", type=count, help="time a step of LoRA on the experts, beside PEFT's")
    args = parse(parser, argv)
    device, dtype = args.device, args.dtype
    for package, extra in [
        ("transformers", "transformers"),
        *[("peft", "lora")] * bool(args.lora_rank),
    ]:
        if reason := missing_extra(package, extra):
            parser.error(reason)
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
    works = {
        f"generating {args.new_tokens} tokens": partial(
            _measure, partial(_generate, args.new_tokens)
        ),
        f"fine-tuning on {size[1]} tokens": partial(_measure, partial(_fine_tune, optimizer)),
    }
    if args.lora_rank:
        name = f"LoRA of rank {args.lora_rank} on {size[1]} tokens"
        works = {name: partial(_measure_lora, optimizer)}
    targets = None if (args.model, dtype) == (GRANITE, torch.bfloat16) else ()
    cases = [Case(n, partial(w, models, tokens, args.rounds), targets) for n, w in works.items()]
    print(args.model)
    return run_cases("model", cases, device, dtype, args.output_dir, ["transformers", "peft"])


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
    work: Callable[[Any, Tensor], None],
    models: Mapping[str, Any],
    tokens: Tensor,
    rounds: int,
    comparison: Comparison,
) -> None:
    expected = _loss(models[_STOCK], tokens)
    with comparison.attempt(OURS):
        error = relative_error(_loss(models[OURS], tokens), expected)
        comparison.check(OURS, error, models[OURS].dtype)
    comparison.time("step_ms", {n: partial(work, m, tokens) for n, m in models.items()}, rounds)


def _measure_lora(
    optimizer: torch.optim.Optimizer,
    models: Mapping[str, Any],
    tokens: Tensor,
    rounds: int,
    comparison: Comparison,
) -> None:
    """A peak is all but the frozen weights: it includes the factors and the optimizer's state."""
    work = partial(_fine_tune, optimizer)
    _measure(work, models, tokens, rounds, comparison)
    held = sum(t.nbytes for w, state in optimizer.state.items() for t in (w, *state.values()))
    for name in models.keys() - comparison.dropped:
        optimizer.zero_grad()
        peak = held + peak_bytes(partial(work, models[name], tokens), tokens.device)
        comparison.figures[name]["peak_mib"] = peak / 2**20
