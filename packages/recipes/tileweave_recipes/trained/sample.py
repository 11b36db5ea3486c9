"""Continues a text. Each token takes a forward over the last `train.seq_length` before it."""

import logging
from collections.abc import Collection
from contextlib import closing
from typing import NamedTuple

import torch
import torch.distributed as dist
from tqdm import trange

from tileweave_recipes.config import BYTES, Config
from tileweave_recipes.data import text, tokenizers
from tileweave_recipes.trained.run import Run
from tileweave_recipes.trainers import Predictor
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
    name, length = run.config.data.tokenizer, run.config.train.seq_length
    ids, ends = _encode(text.clean(request.prompt, "--prompt"), request.chat, name)
    if len(ids) > length:
        _logger.warning("only the prompt's last train.seq_length=%d tokens are read", length)
    run.verify()
    new = ranks.run(run.config, _on_rank, run, request, ids, ends, tokenizers.vocab_size(name))
    return tokenizers.decode(ids + new if request.prompt and not request.chat else new, name)


def _encode(prompt: str, chat: bool, name: str) -> tuple[list[int], Collection[int]]:
    """Also the tokens that end a sample. With no prompt, it begins as a document does."""
    if chat:
        tokenizer = tokenizers.load_for_chat(name, "--chat")
        turn = [{"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(turn, add_generation_prompt=True)["input_ids"]
        return ids, tokenizer.all_special_ids
    if name == BYTES:
        return [*(prompt or "\n").encode()], ()
    ends = tokenizers.encode_text(text.END_OF_DOCUMENT, name)
    if not (ids := tokenizers.encode_text(prompt, name) or ends):
        raise ValueError(f"--prompt is empty, and data.tokenizer={name} has no end-of-text token")
    return ids, ends


def _on_rank(
    device: torch.device,
    config: Config,
    run: Run,
    request: Request,
    prompt: list[int],
    ends: Collection[int],
    num_known: int,
) -> list[int]:
    """The last rank chooses. It is in the last pipeline stage."""
    ids, chooser = [*prompt], dist.get_world_size() - 1
    generator = torch.Generator().manual_seed(request.seed)
    with closing(run.load(device)) as model:
        if not isinstance(model, Predictor):
            raise ValueError(f"framework={config.framework.name} gives no logits to sample from")
        for _ in trange(request.max_tokens, disable=dist.get_rank() > 0, delay=5, leave=False):
            window = ids[-config.train.seq_length :]
            padding = [0] * (-len(window) % config.layout.tp)
            logits = model.logits(torch.tensor([window + padding], device=device))
            token = torch.zeros(1, dtype=torch.int64, device=device)
            if logits is not None:
                scores = logits[0, len(window) - 1, :num_known].cpu().double()
                if request.temperature:
                    chances = ((scores - scores.max()) / request.temperature).softmax(0)
                    token[0] = torch.multinomial(chances, 1, generator=generator).item()
                else:
                    token[0] = scores.argmax().item()
            dist.broadcast(token, chooser)
            if int(token) in ends:
                break
            ids.append(int(token))
    return ids[len(prompt) :]
