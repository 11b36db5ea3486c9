"""`tileweave bench model`: a Hugging Face MoE on Tileweave, beside transformers' own experts."""

import argparse
import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tileweave_bench.harness.cases import Case, run_cases
from tileweave_bench.harness.comparison import Comparison
from tileweave_bench.harness.options import make_parser, parse
from tileweave_bench.harness.precision import coarser, peer_dtypes, training_dtype
from tileweave_bench.harness.results import OURS
from tileweave_bench.harness.timing import Work, peak_bytes
from tileweave_kernels.reference.accuracy import relative_error
from tileweave_recipes.commands.arguments import count
from tileweave_recipes.machine.devices import total_memory
from tileweave_recipes.machine.versions import missing_extra
from tileweave_recipes.machine.widening import is_emulated

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
_GRANITE_SIZES = {
    "vocab_size": 49155,
    "hidden_size": 1024,
    "intermediate_size": 512,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_local_experts": 32,
    "num_experts_per_tok": 8,
    "tie_word_embeddings": True,
}
_STOCK = "transformers"
_WORKS = ("generating", "fine-tuning")
_PROMPT_TOKENS, _CHECKED_TOKENS = 4, 32
_MEMORY_SHARE = 0.6


def main(argv: list[str]) -> int:
    parser = make_parser("model", __doc__, "--device", "--dtype", "--rounds")
    parser.set_defaults(rounds=5)
    add = parser.add_argument
    add("--model", default=GRANITE, help="a hub name or a folder (default: %(default)s)")
    add("--random-weights", action="store_true", help="load none; Granite then needs no download")
    add("--only", choices=_WORKS, help="default: both")
    add("--layers", type=count, help="train the first N (default: as many as fit in memory)")
    add("--tokens", type=count, help="in a step: 512, or 32 on a processor that lacks the dtype")
    add("--new-tokens", type=count, default=32, help="how many to generate")
    add("--lora-rank", type=count, help="time a step of LoRA on the experts, beside PEFT's")
    args = parse(parser, argv)
    if args.lora_rank and args.only:
        parser.error("--lora-rank times a step of LoRA alone; leave out --only")
    reason = missing_extra("transformers", "transformers")
    if reason := reason or (args.lora_rank and missing_extra("peft", "lora")):
        parser.error(reason)
    try:
        config = _config(args)
        cases = [_case(work, config, args) for work in ([args.only] if args.only else _WORKS)]
    except (OSError, ValueError) as error:
        parser.error(f"--model {args.model} cannot be used: {error}")
    print(args.model)
    cases, packages = cases[-1:] if args.lora_rank else cases, ["transformers", "peft"]
    return run_cases("model", cases, args.device, args.dtype, args.output_dir, packages)


def _config(args: argparse.Namespace) -> Any:
    from transformers import AutoConfig

    if args.random_weights and args.model == GRANITE:
        return AutoConfig.for_model("granitemoe", **_GRANITE_SIZES)
    return AutoConfig.from_pretrained(args.model, trust_remote_code=False)


def _case(work: str, config: Any, args: argparse.Namespace) -> Case:
    is_standard = args.model == GRANITE
    if work == "generating":
        name = f"generating {args.new_tokens} tokens"
        return Case(name, partial(_generation, config, args), None if is_standard else ())
    num_tokens = args.tokens or (32 if is_emulated(args.dtype, args.device) else 512)
    text_config = (config := copy.deepcopy(config)).get_text_config()
    total = text_config.num_hidden_layers
    num_layers = min(total, args.layers or (total if args.lora_rank else _fitting(config, args)))
    text_config.num_hidden_layers = num_layers
    name = f"LoRA of rank {args.lora_rank}" if args.lora_rank else work
    if num_layers < total:
        name += f"{' in' if args.lora_rank else ''} {num_layers} of {total} layers"
    name += f" on {num_tokens} tokens"
    targets = None if is_standard and args.dtype == training_dtype(args.device) else ()
    return Case(name, partial(_training, config, max(num_tokens, 2), args), targets)


def _fitting(config: Any, args: argparse.Namespace) -> int:
    """Halves the layers until their weights, gradients and AdamW's two moments fit."""
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        size = AutoModelForCausalLM.from_config(config, trust_remote_code=False).num_parameters()
    size *= 4 * sum(dtype.itemsize for dtype in peer_dtypes(args.dtype, args.device).values())
    num_layers = config.get_text_config().num_hidden_layers
    while size > _MEMORY_SHARE * total_memory(args.device.type) and num_layers > 1:
        size, num_layers = size / 2, num_layers // 2
    return num_layers


def _load(config: Any, args: argparse.Namespace, trains: bool) -> dict[str, Any]:
    """The contenders. Those of one dtype share their weights."""
    from transformers import AutoModelForCausalLM

    from tileweave_transformers import apply

    torch.manual_seed(0)
    how = {"dtype": args.dtype, "trust_remote_code": False}
    if args.random_weights:
        with args.device:
            stock = AutoModelForCausalLM.from_config(config, **how)
    else:
        stock = AutoModelForCausalLM.from_pretrained(args.model, config=config, **how)
    stock.to(args.device)
    if args.lora_rank:
        from tileweave_recipes.trainers.huggingface.lora import add_lora

        stock.set_experts_implementation("grouped_mm")
        stock = add_lora(stock, args.lora_rank)
        for key, weight in stock.named_parameters():
            if "lora_B" in key:  # PEFT's zeros would keep the factors out of the compared losses.
                weight.detach().normal_(0, 0.01)

    def twin(model: Any) -> Any:
        return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})

    models = {OURS: apply(twin(stock))}
    for suffix, dtype in peer_dtypes(args.dtype, args.device, memory_bound=not trains).items():
        models[_STOCK + suffix] = peer = copy.deepcopy(stock).to(dtype) if suffix else stock
        if not trains:  # A loop over the experts can be the faster way for one token.
            models[f"{_STOCK}, eager{suffix}"] = eager = twin(peer)
            eager.set_experts_implementation("eager")
    return models


def _generation(config: Any, args: argparse.Namespace, comparison: Comparison) -> None:
    lengths = {"min_new_tokens": args.new_tokens, "max_new_tokens": args.new_tokens}

    def generate(model: Any, tokens: Tensor) -> Work:
        prompt = tokens[:, :_PROMPT_TOKENS]
        mask = torch.ones_like(prompt)
        return partial(model.generate, prompt, attention_mask=mask, do_sample=False, **lengths)

    _compare(_load(config, args, False), _CHECKED_TOKENS, generate, args.rounds, comparison)


def _training(
    config: Any, num_tokens: int, args: argparse.Namespace, comparison: Comparison
) -> None:
    """A peak is all but the frozen weights: it includes LoRA's factors and AdamW's state."""
    models = _load(config, args, True)
    optimizers: dict[torch.dtype, torch.optim.Optimizer] = {}

    def train(model: Any, tokens: Tensor) -> Work:
        # At a rate of 0 the optimizer does all its work, and every step meets the same weights.
        trained = [weight for weight in model.train().parameters() if weight.requires_grad]
        optimizer = optimizers.setdefault(model.dtype, torch.optim.AdamW(trained, 0, fused=True))

        def step() -> None:
            model(tokens, labels=tokens, use_cache=False).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        return step

    steps = _compare(models, num_tokens, train, args.rounds, comparison)
    for name in steps.keys() - comparison.dropped if args.lora_rank else ():
        states = optimizers[models[name].dtype].state.items()
        held = sum(tensor.nbytes for weight, each in states for tensor in (weight, *each.values()))
        comparison.figures[name]["peak_mib"] = (held + peak_bytes(steps[name], args.device)) / 2**20


def _compare(
    models: dict[str, Any],
    num_tokens: int,
    make_work: Callable[[Any, Tensor], Work],
    rounds: int,
    comparison: Comparison,
) -> dict[str, Work]:
    """Times the models whose loss on random tokens is stock's."""
    vocabulary = models[_STOCK].config.get_text_config().vocab_size
    tokens = torch.randint(vocabulary, (1, num_tokens), generator=torch.manual_seed(0))
    tokens, works = tokens.to(comparison.device), {}

    @torch.no_grad()
    def loss(model: Any) -> Tensor:
        return model.eval()(tokens, labels=tokens).loss

    expected, dtype = loss(models[_STOCK]), models[_STOCK].dtype
    for name, model in models.items():
        with comparison.attempt(name):
            error = relative_error(loss(model), expected)
            comparison.check(name, error, coarser(dtype, model.dtype))
            works[name] = make_work(model, tokens)
    comparison.time("step_ms", works, rounds)
    return works
