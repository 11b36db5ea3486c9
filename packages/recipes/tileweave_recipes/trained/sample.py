"""Continues a text, as transformers' `generate` does."""

import logging
from collections.abc import Iterator
from contextlib import closing
from itertools import takewhile
from typing import NamedTuple

import torch
import torch.distributed as dist
from tqdm import trange

from tileweave_recipes.config import BYTES, Config
from tileweave_recipes.data import tokenizers
from tileweave_recipes.data.records import clean
from tileweave_recipes.trained.run import Run
from tileweave_recipes.trainers import Predictor
from tileweave_recipes.trainers.huggingface.source import read_generation_config
from tileweave_recipes.trainers.huggingface.stops import as_list
from tileweave_recipes.training import ranks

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
        if generate := request.max_tokens and getattr(model, "generate", None):
            is_bytes = config.data.tokenizer == BYTES
            new = generate(
                torch.tensor([prompt], device=device),
                max_new_tokens=request.max_tokens,
                eos_token_id=sorted(stops) or None,
                do_sample=request.temperature > 0,
                **{"temperature": request.temperature} if request.temperature else {},
                **{"suppress_tokens": [*range(num_known, config.model.vocab_size)]}
                if is_bytes
                else {},
            )[0, len(prompt) :].tolist()
            return [*takewhile(lambda token: token not in stops, new)]
        penalty = getattr(settings, "repetition_penalty", None) or 1.0
        draws = _draw(model, device, config, request, prompt, num_known, penalty)
        return [*takewhile(lambda token: token not in stops, draws)]


def _draw(
    model: Predictor,
    device: torch.device,
    config: Config,
    request: Request,
    prompt: list[int],
    num_known: int,
    repetition_penalty: float,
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
            scores = logits[0, len(window) - 1, :num_known].cpu().double()
            seen = scores[ids]
            scores[ids] = seen.where(seen > 0, seen * repetition_penalty**2) / repetition_penalty
            if request.temperature:
                chances = ((scores - scores.max()) / request.temperature).softmax(0)
                token[0] = torch.multinomial(chances, 1, generator=generator).item()
            else:
                token[0] = scores.argmax().item()
        dist.broadcast(token, chooser)
        ids.append(int(token))
        yield ids[-1]
