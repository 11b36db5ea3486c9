"""A conversation through its tokenizer's template, and which tokens are the assistant's."""

import re
from functools import partial
from os.path import commonprefix
from typing import Any

import numpy as np

from tileweave_recipes.data.text import Chat


def encode_chat(chat: Chat, tokenizer: Any) -> tuple[np.ndarray, np.ndarray]:
    """The ids, and for each whether it is in one of the assistant's turns."""
    render = partial(tokenizer.apply_chat_template, tools=chat.tools, tokenize=False)
    if re.search(r"\{%-?\s*generation\s*-?%\}", tokenizer.get_chat_template(tools=chat.tools)):
        marked = render(chat.messages, tokenize=True, return_assistant_tokens_mask=True)
        return np.array(marked["input_ids"]), np.array(marked["assistant_masks"], bool)

    whole = render(chat.messages)
    encoded = tokenizer(whole, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    ids, (starts, stops) = np.array(encoded["input_ids"]), np.array(encoded["offset_mapping"]).T
    is_answer = np.zeros(len(ids), bool)
    for turn, message in enumerate(chat.messages):
        if message["role"] != "assistant" or turn == 0:  # A greeting answers nothing.
            continue
        prompt = render(chat.messages[:turn], add_generation_prompt=True)
        answered = render(chat.messages[: turn + 1])
        start, stop = len(commonprefix([whole, prompt])), len(answered)  # noqa: RUF071
        if not whole.startswith(answered):  # Qwen3's, for one, writes a last turn differently.
            closing = stops[np.isin(ids, tokenizer.all_special_ids) & (starts >= start)]
            stop = closing[0] if len(closing) else start
        if stop <= start or (start < len(prompt) and start < len(render(chat.messages[:turn]))):
            raise ValueError(
                "the assistant's turns cannot be found in it; put {% generation %} and "
                "{% endgeneration %} around them in the template"
            )
        is_answer |= (stops > start) & (starts < stop)
    return ids, is_answer
