"""Bytes, or a Hugging Face tokenizer."""

from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from tileweave_recipes.config import BYTES
from tileweave_recipes.data.chat import encode_chat
from tileweave_recipes.data.text import END_OF_DOCUMENT, Chat, Piece
from tileweave_recipes.machine.files import find_broken_json
from tileweave_recipes.machine.versions import missing_extra

UNSCORED = 1 << 30
"""Set in the id of a token that is read, but has no loss."""


def vocab_size(tokenizer: str) -> int:
    return 256 if tokenizer == BYTES else len(load(tokenizer))


def token_dtype(tokenizer: str) -> np.dtype:
    return np.dtype("u1" if tokenizer == BYTES else "<i4")


def encode(pieces: Iterable[Piece], tokenizer: str) -> Iterator[bytes]:
    """Packed ids. A document ends with the end-of-text token, or in bytes with a newline."""
    last = ""
    for piece in pieces:
        if isinstance(piece, Chat):
            yield _encode_chat(piece, tokenizer).astype(token_dtype(tokenizer)).tobytes()
        elif tokenizer == BYTES:
            if piece is END_OF_DOCUMENT:
                piece = "" if last.endswith("\n") else "\n"
            yield (last := piece).encode()
        else:
            yield np.array(encode_text(piece, tokenizer), token_dtype(tokenizer)).tobytes()


def encode_text(piece: str | None, tokenizer: str) -> list[int]:
    loaded = load(tokenizer)
    if piece is END_OF_DOCUMENT:
        return [] if loaded.eos_token_id is None else [loaded.eos_token_id]
    try:
        return loaded.encode(piece, add_special_tokens=False, verbose=False)
    except Exception as error:
        raise ValueError(f"data.tokenizer={tokenizer} cannot encode: {error}") from error


def load_for_chat(tokenizer: str, where: str) -> Any:
    if tokenizer == BYTES or not load(tokenizer).chat_template:
        raise ValueError(
            f"{where}: data.tokenizer={tokenizer} has no chat template; name a chat model's"
        )
    return load(tokenizer)


def _encode_chat(chat: Chat, tokenizer: str) -> np.ndarray:
    loaded = load_for_chat(tokenizer, chat.where)
    try:
        ids, is_answer = encode_chat(chat, loaded)
    except Exception as error:  # A template raises what it likes.
        raise ValueError(f"{chat.where}: the chat template of {tokenizer}: {error}") from error
    return np.where(is_answer, ids, ids | UNSCORED)


def decode(ids: list[int], tokenizer: str) -> str:
    if tokenizer == BYTES:
        return bytes(ids).decode(errors="replace")
    return load(tokenizer).decode(ids, clean_up_tokenization_spaces=False)


def for_transformers(tokenizer: str) -> Any:
    if tokenizer != BYTES:
        return load(tokenizer)
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    each_byte = Tokenizer(models.BPE({sign: byte for byte, sign in bytes_to_unicode().items()}, []))
    each_byte.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    each_byte.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=each_byte)


@cache
def load(name: str) -> Any:
    if obstacle := missing_extra("transformers", "transformers"):
        raise ValueError(f"data.tokenizer={name}: {obstacle}")
    from transformers import AutoTokenizer

    try:
        loaded = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # The `tokenizers` library raises nothing more exact.
        raise ValueError(
            f"data.tokenizer={name} is not 'bytes', a tokenizer's folder or a Hugging Face name "
            f"that can be reached: {find_broken_json(Path(name)) or error}"
        ) from error
    if str(loaded.convert_ids_to_tokens(0)).startswith("\ufeff"):
        raise ValueError(f"data.tokenizer={name}: save its vocabulary without a byte-order mark")
    return loaded
