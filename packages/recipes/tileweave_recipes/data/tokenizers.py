"""Bytes, or a Hugging Face tokenizer."""

import json
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from tileweave_recipes.config import BYTES
from tileweave_recipes.data.chat import EncodedChat, encode_chat
from tileweave_recipes.data.records import Chat
from tileweave_recipes.data.templates import Template
from tileweave_recipes.machine.files import find_broken_json
from tileweave_recipes.machine.versions import missing_extra

UNSCORED = 1 << 30
"""Set in the id of a token that is read, but has no loss."""

_OVERLAP_CHARS = 4096
_AGREED_TOKENS = 16


def vocab_size(tokenizer: str) -> int:
    return 256 if tokenizer == BYTES else len(load(tokenizer))


def token_dtype(tokenizer: str) -> np.dtype:
    return np.dtype("u1" if tokenizer == BYTES else "<i4")


@cache
def digests(tokenizer: str) -> tuple[str, str]:
    """Of what each id stands for, and of all that decides the ids of a text."""
    if tokenizer == BYTES:
        return BYTES, BYTES
    loaded = load(tokenizer)
    vocabulary = json.dumps(loaded.get_vocab(), sort_keys=True)
    rules = loaded.backend_tokenizer.to_str() if loaded.is_fast else vocabulary
    rules += repr((loaded.chat_template, loaded.special_tokens_map, _frame(tokenizer)))
    return xxhash.xxh3_64_hexdigest(vocabulary.encode()), xxhash.xxh3_64_hexdigest(rules.encode())


def encode_document(pieces: Iterable[str], tokenizer: str) -> Iterator[np.ndarray]:
    """The ids of the whole text, and then the end-of-text token, or in bytes a newline."""
    dtype, last = token_dtype(tokenizer), ""
    if tokenizer == BYTES:
        for last in pieces:
            yield np.frombuffer(last.encode(), dtype)
        yield np.frombuffer(b"" if last.endswith("\n") else b"\n", dtype)
        return
    loaded, (opening, closing) = load(tokenizer), _frame(tokenizer)
    if loaded.eos_token_id not in (None, *closing):
        closing = [*closing, loaded.eos_token_id]
    yield np.array(opening, dtype)
    for ids in _as_one_text(pieces, lambda text: _encode(text, tokenizer)):
        yield np.array(ids, dtype)
    yield np.array(closing, dtype)


def encode_prompt(text: str, tokenizer: str) -> list[int]:
    """The beginning of a document. Without a BOS, an empty one is the end of the one before."""
    if tokenizer == BYTES:
        return [*(text or "\n").encode()]
    if ids := [*_frame(tokenizer)[0], *_encode(text, tokenizer)] or end_of_text(tokenizer):
        return ids
    raise ValueError(f"--prompt is empty, and data.tokenizer={tokenizer} has no end-of-text token")


def end_of_text(tokenizer: str) -> list[int]:
    token = None if tokenizer == BYTES else load(tokenizer).eos_token_id
    return [] if token is None else [token]


def _encode(text: str, tokenizer: str) -> list[int]:
    try:
        return load(tokenizer).encode(text, add_special_tokens=False, verbose=False)
    except Exception as error:
        raise ValueError(f"data.tokenizer={tokenizer} cannot encode: {error}") from error


@cache
def _frame(tokenizer: str) -> tuple[list[int], list[int]]:
    """The tokens that the tokenizer puts before and after a text."""
    framed = load(tokenizer)("a", return_special_tokens_mask=True)
    ids, is_added = framed["input_ids"], framed["special_tokens_mask"]
    return ids[: is_added.index(0)], ids[len(ids) - is_added[::-1].index(0) :]


def _as_one_text(pieces: Iterable[str], encode: Callable[[str], list[int]]) -> Iterator[list[int]]:
    """`encode("".join(pieces))` in parts, without holding more than two pieces.

    A cut changes only the tokens near it. So each piece is encoded with the end of the text before
    it, and the two encodings are joined at a place in that overlap where they agree.
    """
    text, ids, num_given, waiting, needed = "", list[int](), 0, "", 0
    for piece in pieces:
        if len(waiting := waiting + piece) < needed:
            continue
        if len(overlap := text[-_OVERLAP_CHARS:]) == _OVERLAP_CHARS:
            alone, following = encode(overlap), encode(overlap + waiting)
            first = len(alone) - _num_equal(alone[::-1], ids[num_given:][::-1])
            if (last := _num_equal(alone, following)) - first >= _AGREED_TOKENS:
                middle = (first + last) // 2
                yield ids[num_given : len(ids) - len(alone) + middle]
                text, ids, num_given, waiting, needed = overlap + waiting, following, middle, "", 0
                continue
            needed = len(text)  # Where they never agree, the window doubles.
        text, waiting = text + waiting, ""
        ids = encode(text)
    yield (encode(text + waiting) if waiting else ids)[num_given:]


def _num_equal(first: list[int], second: list[int]) -> int:
    pairs = zip(first, second, strict=False)
    return next((i for i, (a, b) in enumerate(pairs) if a != b), min(len(first), len(second)))


@cache
def load_template(tokenizer: str) -> Template:
    if not has_template(tokenizer):
        raise ValueError(f"data.tokenizer={tokenizer} has no chat template; name a chat model's")
    try:
        return Template(load(tokenizer))
    except Exception as error:  # A template raises what it likes.
        raise ValueError(f"the chat template of {tokenizer}: {error}") from error


def has_template(tokenizer: str) -> bool:
    return tokenizer != BYTES and bool(getattr(load(tokenizer), "chat_template", None))


def encode_conversation(chat: Chat, tokenizer: str) -> EncodedChat:
    where = chat.where
    try:
        template = load_template(tokenizer)
        where += f": the chat template of {tokenizer}"
        return encode_chat(chat, template)
    except Exception as error:
        raise ValueError(f"{where}: {error}") from error


def decode(ids: list[int], tokenizer: str, shows_special: bool = False) -> str:
    if tokenizer == BYTES:
        return bytes(ids).decode(errors="replace")
    return load(tokenizer).decode(
        ids, skip_special_tokens=not shows_special, clean_up_tokenization_spaces=False
    )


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
    if reason := missing_extra("transformers", "transformers"):
        raise ValueError(f"data.tokenizer={name}: {reason}")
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
