"""How a tokenizer's chat template ends the assistant's turns, found by rendering a probe.

A control token is one that was added to the tokenizer's vocabulary, such as `<|im_end|>`. A tag is
a word put into a copy of a conversation, to see where the template writes that part.
"""

import re
from os.path import commonprefix
from typing import Any

UNCLEAR = (
    "the assistant's turns cannot be found in it; put {% generation %} and {% endgeneration %} "
    "around them in the template"
)
_TAG = re.compile(r"zqTAG(\d+)qz")


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        added = sorted(filter(str.strip, tokenizer.get_added_vocab()), key=len, reverse=True)
        self.control = re.compile("|".join(map(re.escape, added)) or "(?!)")

        roles = ["user", "assistant"] * 2
        probe = [{"role": role, "content": with_tag("", i)} for i, role in enumerate(roles)]
        try:
            tagged = tokenizer.apply_chat_template(probe, tokenize=False)
        except Exception:  # A template raises what it likes, and some need a system message.
            probe_with_system = [{"role": "system", "content": "Answer."}, *probe]
            tagged = tokenizer.apply_chat_template(probe_with_system, tokenize=False)
        text, ends = find_tags(tagged)
        if len(ends) < len(probe):
            raise ValueError("it leaves out a message of a plain conversation")
        between, prompt, last = text[ends[1] : ends[2]], text[ends[2] : ends[3]], text[ends[3] :]

        self.trailer = ""
        """A generation prompt that the template writes even when none is asked for."""
        if last == prompt and (closer := self.control.search(last)):
            self.trailer = last[closer.end() :].lstrip()
        last = last.removesuffix(self.trailer)

        self.last_closer = self.last_control(last)
        """The token that ends a last answer. GLM's has none, and stops at the next role's."""
        following = self.control.search(between)
        self.closer = self.last_control(shared(between, last)) or (
            following[0] if following else ""
        )
        """The token that ends an earlier answer."""

    @property
    def stop(self) -> str:
        return self.last_closer or self.closer or self.tokenizer.eos_token or ""

    def last_control(self, text: str) -> str:
        return "".join(self.control.findall(text)[-1:])


def with_tag(text: str, number: int) -> str:
    """Before the white space at its end, which a template may strip."""
    return f"{text.rstrip()}zqTAG{number}qz{text[len(text.rstrip()) :]}"


def find_tags(tagged: str) -> tuple[str, dict[int, int]]:
    """The text without its tags, and where in that each one was."""
    text, *rest = _TAG.split(tagged)
    places = {}
    for number, piece in zip(rest[::2], rest[1::2], strict=True):
        places[int(number)] = len(text)
        text += piece
    return text, places


def shared(first: str, second: str) -> str:
    return commonprefix([first, second])  # noqa: RUF071
