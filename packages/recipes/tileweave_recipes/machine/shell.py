"""Settings in messages, spelt so that they can be pasted into a command."""

import re
import shlex

from hydra.core.override_parser.types import Quote, QuotedString


def format_override(key: str, value: object) -> str:
    """`key=value`, quoted for Hydra and then for the shell where either needs it."""
    text = "null" if value is None else str(value)
    if re.fullmatch(r"[\w./-]+", text, re.ASCII):
        return f"{key}={text}"
    return shlex.quote(f"{key}={QuotedString(text, Quote.double).with_quotes()}")
