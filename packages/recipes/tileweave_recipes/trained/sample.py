"""Continues a text, as transformers' `generate` does."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from tqdm import trange

from tileweave_recipes.config import BYTES, Config
from tileweave_recipes.data import tokenizers
from tileweave_recipes.data.records import clean
from tileweave_recipes.trained.run import Run
from tileweave_recipes.trainers import Predictor
from tileweave_recipes.trainers.huggingface.source import build_on_meta, read_generation_config
from tileweave_recipes.trainers.huggingface.stops import as_list
from tileweave_recipes.training import ranks

Processor = Callable[[Tensor, Tensor], Tensor]
"""From the ids so far [1, S] and the next token's logits [1, V] to the scores to choose by."""

_logger = logging.getLogger(__name__)


class Request(NamedTuple):
    prompt: str
    chat: bool
    max_tokens: int
    temperature: float
    seed: int


def sample(run: Run, request: Request) -> str:
    """The prompt and what follows it, or in a chat the answer alone."""
    run.require_tokenizer()
    config, name = run.config, run.config.data.tokenizer
    prompt, stops = clean(request.prompt, "--prompt"), run.taught_stops()
    if request.chat:
        turn = [{"role": "user", "content": prompt}]
        tokenizer = tokenizers.load_template(name).tokenizer
        ids = tokenizer.apply_chat_template(turn, add_generation_prompt=True)["input_ids"]
    else:
        ids = tokenizers.encode_prompt(prompt, name)
    if len(ids) > (length := config.train.seq_length) and not config.model.pretrained:
        _logger.warning("only the prompt's last train.seq_length=%d tokens are read", length)
    run.verify()
    new = ranks.run(config, _on_rank, run, request, ids, stops, tokenizers.vocab_size(name))
    return tokenizers.decode(ids + new if prompt and not request.chat else new, name)


def _on_rank(
    device: torch.device,
    config: Config,
    run: Run,
    request: Request,
    prompt: list[int],
    taught: set[int],
    num_known: int,
) -> list[int]:
    """The new tokens, without the one that it stopped at."""
    settings = read_generation_config(config.model.pretrained) if config.model.pretrained else None
    stops = taught | {*as_list(settings and settings.eos_token_id)}
    with closing(run.load(device)) as model:
        if not isinstance(model, Predictor):
            raise ValueError(f"framework={config.framework.name} gives no logits to sample from")
        torch.manual_seed(request.seed)
        keywords: dict[str, Any] = {
            "max_new_tokens": request.max_tokens,
            "eos_token_id": sorted(stops) or None,
            "do_sample": request.temperature > 0,
        }
        if request.temperature:
            keywords["temperature"] = request.temperature
        if config.data.tokenizer == BYTES:
            keywords["suppress_tokens"] = [*range(num_known, config.model.vocab_size)]
        if not request.max_tokens:
            return []
        if generate := getattr(model, "generate", None):
            new = generate(torch.tensor([prompt], device=device), **keywords)[0, len(prompt) :]
            return [*takewhile(lambda token: token not in stops, new.tolist())]
        if config.model.pretrained:
            process = _logits_processors(config.model.pretrained, prompt, keywords)
        else:
            process = partial(_with_temperature, request.temperature or 1.0, num_known)
        draws = _draw(model, device, config, request, prompt, process)
        return [*takewhile(lambda token: token not in stops, draws)]


def _logits_processors(name: str, prompt: list[int], keywords: dict[str, Any]) -> Processor:
    """All that `generate` does to this model's logits, such as its penalties and top-k."""

    def hand_back(_model: Any, _ids: Tensor, logits_processor: Processor, **_: Any) -> Processor:
        return logits_processor

    model = build_on_meta(name)
    model.generation_config = read_generation_config(name)
    with warnings.catch_warnings(action="ignore"):  # That the model is on another device.
        return model.generate(torch.tensor([prompt]), custom_generate=hand_back, **keywords)


def _with_temperature(temperature: float, num_known: int, _ids: Tensor, logits: Tensor) -> Tensor:
    scores = logits[:, :num_known].double()
    return (scores - scores.max()) / temperature


def _draw(
    model: Predictor,
    device: torch.device,
    config: Config,
    request: Request,
    prompt: list[int],
    process: Processor,
) -> Iterator[int]:
    """Without a cache of keys and values. The last rank chooses, as it is in the last stage."""
    ids, chooser = [*prompt], dist.get_world_size() - 1
    generator = torch.Generator().manual_seed(request.seed)
    for _ in trange(request.max_tokens, disable=dist.get_rank() > 0, delay=5, leave=False):
        # A model from scratch has never seen a longer context.
        window = ids if config.model.pretrained else ids[-config.train.seq_length :]
        padding = [0] * (-len(window) % config.layout.tp)
        logits = model.logits(torch.tensor([window + padding], device=device))
        token = torch.zeros(1, dtype=torch.int64, device=device)
        if logits is not None:
            scores = process(torch.tensor([ids]), logits[:, len(window) - 1].cpu().float())
            if request.temperature:
                token[0] = torch.multinomial(scores.softmax(1), 1, generator=generator).item()
            else:
                token[0] = scores.argmax().item()
        dist.broadcast(token, chooser)
        ids.append(int(token))
        yield ids[-1]
