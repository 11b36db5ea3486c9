"""What a record says: a text, or a conversation in any of the usual forms."""

import json
import re
from collections.abc import Iterable
from typing import Any, NamedTuple
from unicodedata import normalize

Message = dict[str, Any]


class Text(NamedTuple):
    pieces: Iterable[str]  # Empty for a record with no text.
    where: str
    notes: tuple[str, ...] = ()  # What of the record is left out.


class Chat(NamedTuple):
    messages: list[Message]  # As transformers has them. The last is the assistant's.
    learnt: set[int]  # The messages that have a loss.
    keywords: dict[str, Any]  # For the template: `tools` and the like.
    where: str
    notes: tuple[str, ...] = ()


Document = Text | Chat

_CHAT_FIELDS = ("messages", "conversations", "conversation")
CONTENT_FIELDS = ("text", *_CHAT_FIELDS, "instruction", "prompt")
_ROLES = {"human": "user", "observation": "tool", "function_call": "assistant"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bot", "model"), "assistant")
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")


def to_document(record: Any, field: str | None, where: str) -> Document:
    """`field` is `data.text_field`."""
    if not isinstance(record, dict):
        raise ValueError(f'{where}: expected an object, such as {{"text": "..."}}')
    try:
        return _to_document({k: v for k, v in record.items() if v is not None}, field, where)
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from None


def _to_document(rest: dict[str, Any], field: str | None, where: str) -> Document:
    """Takes from `rest` all that it reads."""
    forms = [name for name in _CHAT_FIELDS if rest.get(name)]
    forms += ["instruction"] * ({"instruction", "output"} <= rest.keys())
    forms += ["prompt"] * ({"prompt", "completion"} <= rest.keys())
    name = field or "text"
    is_blank = not str(rest.get(name, "")).strip()
    if name == "text" and is_blank and forms:
        name = forms[0]
    elif field is None and forms:
        raise ValueError(
            f"it has both 'text' and {forms[0]!r}; set data.text_field={forms[0]} to learn the "
            "answers, or data.text_field=text to learn all of the text"
        )
    if name not in rest:
        raise ValueError(
            f"no field {name!r}, only {list(rest)}, and no conversation; set data.text_field to "
            "the text's"
        )
    value = rest.pop(name)
    if name not in forms and not isinstance(value, list):
        text = clean(value, f"field {name!r}")
        notes = _unread(rest) if text.strip() else ("an empty text",)
        return Text([text] * bool(text.strip()), where, notes)

    turns = _turns(name, value, rest)
    if system := rest.pop("system", None):
        turns.insert(0, {"role": "system", "content": system})
    messages = [_message(turn, f"message {number}") for number, turn in enumerate(turns, 1)]
    weights = [message.pop("weight", 1) for message in messages]
    if any(weight not in (0, 1) for weight in weights):
        raise ValueError(f"a message's weight must be 0 or 1, and these are {weights}")
    learnt = {i for i, one in enumerate(messages) if one["role"] == "assistant" and weights[i]}
    if not learnt:
        raise ValueError(
            "no message has the role 'assistant' and a weight, so none would be learnt"
        )
    keywords = _decoded(rest.pop("chat_template_kwargs", {}), dict, "chat_template_kwargs")
    for key in ("tools", "documents"):
        if given := _decoded(rest.pop(key, None) or [], list, key):
            keywords[key] = given
    notes = _unread(rest) + ("messages after the last answer",) * (max(learnt) + 1 < len(messages))
    odd = {key for one in messages for key in one if not isinstance(one[key], str)}
    notes += tuple(
        f"a message's {key!r}, unless the template reads it" for key in odd - {"tool_calls"}
    )
    return Chat(messages[: max(learnt) + 1], learnt, keywords, where, notes)


def _unread(rest: dict[str, Any]) -> tuple[str, ...]:
    return tuple(f"the field {key!r}" for key, value in rest.items() if value not in ("", []))


def _turns(name: str, value: Any, rest: dict[str, Any]) -> list[Any]:
    def said(role: str, content: Any) -> list[Any]:
        is_messages = isinstance(content, list) and all(map(_is_message, content))
        return content if is_messages else [{"role": role, "content": content}]

    if name == "instruction":  # Alpaca's form.
        parts = [clean(value, "field 'instruction'"), clean(rest.pop("input", ""), "field 'input'")]
        history = _decoded(rest.pop("history", []), list, "history")
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise ValueError("field 'history' is not a list of [instruction, output] pairs")
        pairs = [*history, ("\n\n".join(filter(str.strip, parts)), rest.pop("output"))]
        return [turn for ask, say in pairs for turn in said("user", ask) + said("assistant", say)]
    if name == "prompt" and "completion" in rest:
        context = [{**turn, "weight": 0} for turn in said("user", value)]
        return context + said("assistant", rest.pop("completion"))
    if not all(map(_is_message, turns := _decoded(value, list, name))):
        raise ValueError(
            f"field {name!r} is not a string, or a list of messages such as "
            '{"role": "user", "content": "..."}'
        )
    return [*turns]


def _is_message(turn: Any) -> bool:
    return isinstance(turn, dict) and isinstance(turn.get("role") or turn.get("from"), str)


def _message(turn: Message, what: str) -> Message:
    # Tables that are saved as JSON give each message every key, and null where it had none.
    message = {key: value for key, value in turn.items() if value not in (None, [])}
    said = (message.pop("role", None) or message.pop("from")).strip().lower()
    if (role := _ROLES.get(said, said)) not in _KNOWN_ROLES:
        raise ValueError(
            f"{what} has the role {said!r}, which is none of {', '.join(_KNOWN_ROLES)}"
        )
    content = message.pop("content") if "content" in message else message.pop("value", None)
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if said == "function_call":  # ShareGPT's form.
        calls, content = content, ""
    if calls:
        calls = _decoded(calls, (list, dict), f"the tool calls of {what}")
        message["tool_calls"] = [
            _call(c, what) for c in (calls if type(calls) is list else [calls])
        ]
    if isinstance(content, list):
        if not all(isinstance(part, dict) and part.get("type") == "text" for part in content):
            raise ValueError(f"{what} has a part that is not text, and only text is trained on")
        content = "".join(clean(part.get("text"), f"a part of {what}") for part in content)
    content = clean("" if calls and content is None else content, f"the content of {what}")
    return {"role": role, "content": content, **message}


def _call(call: Any, what: str) -> dict[str, Any]:
    """With its arguments as an object. OpenAI's files have them as JSON text."""
    call = call if isinstance(call, dict) and "function" in call else {"function": call}
    if not (isinstance(function := call["function"], dict) and type(function.get("name")) is str):
        raise ValueError(f"a tool call of {what} has no function name")
    arguments = _decoded(function.get("arguments") or {}, dict, f"a tool call of {what}")
    return {"type": "function", **call, "function": function | {"arguments": arguments}}


def _decoded(value: Any, kind: type | tuple[type, ...], what: str) -> Any:
    """Tables often hold nested values as JSON text."""
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise ValueError(f"{what} holds broken JSON ({error.msg})") from None
    if not isinstance(value, kind):
        wanted = "an object" if kind is dict else "a list"
        raise ValueError(f"{what} is {repr(value)[:40]}, not {wanted}")
    return value


def clean(text: object, what: str) -> str:
    if not isinstance(text, str):
        raise ValueError(f"{what} is {json.dumps(text, default=repr)[:40]}, not a string")
    if re.search("[\ud800-\udfff]", text):
        raise ValueError(f"{what} holds half of a \\u surrogate pair, or bytes that do not decode")
    return normalize("NFC", re.sub("\r\n?", "\n", text))
