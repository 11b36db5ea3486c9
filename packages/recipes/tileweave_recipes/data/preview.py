"""A source's first record as the model will see it, for a dry run."""

from collections.abc import Iterator
from itertools import groupby

import numpy as np

from tileweave_recipes.config import DataConfig
from tileweave_recipes.data import corpus, tokenizers
from tileweave_recipes.data.records import Chat

_MOST_TEXT_TOKENS = 200


def preview(config: DataConfig) -> Iterator[str]:
    for setting in config.paths:
        try:
            files = corpus.find_files(setting)
        except ValueError as error:  # A dry run may be for another machine.
            yield f"No record is shown: {error}"
            continue
        if corpus.indexed_prefixes(files):
            continue
        documents = corpus.read_documents(files, config)
        if not (first := next((d for d in documents if isinstance(d, Chat) or d.pieces), None)):
            raise ValueError(f"data.path={setting} holds no text")
        notes, is_cut = first.notes, False
        if isinstance(first, Chat):
            ids, is_learnt, _, dropped = tokenizers.encode_conversation(first, config.tokenizer)
            notes += dropped
        else:
            ids = np.empty(0, np.int64)
            for part in tokenizers.encode_document(first.pieces, config.tokenizer):
                if is_cut := len(ids := np.append(ids, part)) > _MOST_TEXT_TOKENS:
                    break
            is_learnt = np.ones(len(ids := ids[:_MOST_TEXT_TOKENS]), bool)
        count = f"its first {len(ids)}" if is_cut else f"{len(ids):,}"
        yield f"{first.where}, {count} tokens, with the learnt ones in ⟦ ⟧:"
        yield _marked(ids.tolist(), is_learnt.tolist(), config.tokenizer)
        yield from (f"left out: {note}" for note in notes)


def _marked(ids: list[int], is_learnt: list[bool], tokenizer: str) -> str:
    """Each run is decoded with all before it, as a decoder drops a text's first space."""
    shown, done, count = "", "", 0
    for learnt, run in groupby(is_learnt):
        count += len([*run])
        whole = tokenizers.decode(ids[:count], tokenizer, shows_special=True)
        shown += f"⟦{whole[len(done) :]}⟧" if learnt else whole[len(done) :]
        done = whole
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in shown)
