"""A conversation's tokens, and which of them have a loss.

A turn is what the template marks with `{% generation %}`, or else what it writes after its
generation prompt. Either way it runs to the token that ends it.
"""

import copy
import inspect
import json
import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tileweave_recipes.data.records import Chat, Message
from tileweave_recipes.data.templates import UNCLEAR, Template, find_tags, shared, with_tag


class EncodedChat(NamedTuple):
    ids: np.ndarray
    is_learnt: np.ndarray
    stops: set[int]  # The tokens with which it teaches the model to hand back control.
    notes: tuple[str, ...]  # What the template leaves out.


class _Turn(NamedTuple):
    start: int  # In characters.
    stop: int
    number: int | None  # Of its message, where that is known.


def encode_chat(chat: Chat, template: Template) -> EncodedChat:
    tokenizer = template.tokenizer
    reserved = inspect.signature(tokenizer.apply_chat_template).parameters.keys()
    if taken := reserved & chat.keywords.keys() - {"tools", "documents"}:
        raise ValueError(f"chat_template_kwargs may not hold {min(taken)!r}")
    if getattr(tokenizer, "sanitize_control_tokens", False) and any(
        template.control.search(message["content"]) for message in chat.messages
    ):
        raise ValueError("a message holds a control token, which this tokenizer forbids there")
    rendered = _Rendered(chat, template)
    text, turns, notes = rendered.locate_turns()
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    starts, stops = np.array(encoded["offset_mapping"]).T
    is_learnt, closers = np.zeros(len(starts), bool), set()
    for turn in turns:
        is_learnt |= (stops > turn.start) & (starts < turn.stop)
        if turn is turns[-1] or rendered.calls(turn.number):
            closers.add(template.last_control(text[turn.start : turn.stop]))
    stop_ids = {*tokenizer.convert_tokens_to_ids([*closers - {""}])}
    return EncodedChat(np.array(encoded["input_ids"]), is_learnt, stop_ids, notes)


class _Rendered:
    def __init__(self, chat: Chat, template: Template) -> None:
        self.chat, self.template, self.messages = chat, template, copy.deepcopy(chat.messages)
        functions = [c["function"] for one in self.messages for c in one.get("tool_calls", ())]
        try:
            self.text = self._render(self.messages)
            wants_text = any(f["arguments"] and str(f["arguments"]) in self.text for f in functions)
        except Exception:  # A template raises what it likes.
            if not (wants_text := bool(functions)):
                raise
        if wants_text:  # DeepSeek-V3's writes the arguments as they are.
            for function in functions:
                function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
            self.text = self._render(self.messages)

    def calls(self, number: int | None) -> list[dict[str, Any]]:
        return [] if number is None else self.messages[number].get("tool_calls", [])

    def locate_turns(self) -> tuple[str, list[_Turn], tuple[str, ...]]:
        """The text to learn from, the turns in it that have a loss, and what is left out."""
        text, last = self.text, len(self.messages) - 1
        lost, notes = self._left_out(last + 1)
        # Mistral's shows the system message only while a user's message is the last.
        is_in_prompt = bool(lost) and last not in lost and not self._left_out(last)[0]
        complaint = f"it leaves out {lost[min(lost)]}; use a template that shows it" if lost else ""
        if lost and not is_in_prompt:
            raise ValueError(complaint)
        source = self.template.tokenizer.get_chat_template(tools=self.chat.keywords.get("tools"))
        if re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", source):
            turns = self._marked_turns()
        else:
            turns = [*map(self._unmarked_turn, sorted(self.chat.learnt))]
        if is_in_prompt:
            prompt, start = self._render(self.messages[:last], prompts=True), self._start(last)
            if any(turn.stop > len(shared(text, prompt)) for turn in turns[:-1]):
                raise ValueError(complaint)
            text, shift = prompt + text[start:], len(prompt) - start
            turns[-1] = _Turn(turns[-1].start + shift, turns[-1].stop + shift, last)
        for index, turn in enumerate(turns):
            text, stop = self._close(text, turn)
            turns[index] = turn._replace(stop=stop)
        return text, turns, notes

    def _render(self, messages: list[Message], prompts: bool = False, **keywords: Any) -> str:
        text = self.template.tokenizer.apply_chat_template(
            messages, add_generation_prompt=prompts, tokenize=False, **self.chat.keywords | keywords
        )
        return text if prompts else text.removesuffix(self.template.trailer)

    def _marked_turns(self) -> list[_Turn]:
        marked = self.template.tokenizer.apply_chat_template(
            self.messages,
            return_assistant_tokens_mask=True,
            tokenizer_kwargs={"return_offsets_mapping": True, "verbose": False},
            **self.chat.keywords,
        )
        edges = np.flatnonzero(np.diff([0, *marked["assistant_masks"], 0])).reshape(-1, 2)
        offsets = marked["offset_mapping"]
        spans = [(offsets[first][0], offsets[after - 1][1]) for first, after in edges]
        answers = [i for i, message in enumerate(self.messages) if message["role"] == "assistant"]
        if len(spans) == len(answers):
            turns = (_Turn(*span, number) for span, number in zip(spans, answers, strict=True))
            return [turn for turn in turns if turn.number in self.chat.learnt]
        if not spans or len(answers) > len(self.chat.learnt):
            raise ValueError("its {% generation %} marks do not give each answer one part")
        return [_Turn(*span, None) for span in spans]

    def _unmarked_turn(self, number: int) -> _Turn:
        template, text, start = self.template, self.text, self._start(number)
        if text.startswith(as_last := self._render(self.messages[: number + 1])):
            return _Turn(start, len(as_last), number)
        # Qwen3's and gpt-oss's write a last turn differently from an earlier one.
        later = [other for other in self._ends if other > number]
        limit = self._content_start(min(later)) if later else len(text)
        closer = template.last_control(as_last) if self.calls(number) else ""
        if not closer or (place := text.rfind(closer, start, limit)) < 0:
            closer = template.closer
            place = text.find(closer, self._ends.get(number, start), limit)
        if not closer or place < 0:
            raise ValueError(UNCLEAR)
        stop, after = place + len(closer), as_last.rpartition(closer)[2]
        line_end = after[: len(after) - len(after.lstrip())] if template.last_closer else ""
        return _Turn(start, stop + len(shared(text[stop:], line_end)), number)

    def _start(self, number: int) -> int:
        if number == 0:  # A greeting has no prompt.
            return self._content_start(0)
        if self.text.startswith(prompt := self._render(self.messages[:number], prompts=True)):
            return len(prompt)
        prompt, ends = find_tags(self._render(self._tagged[:number], prompts=True))
        if number - 1 not in ends.keys() & self._ends.keys():
            raise ValueError(UNCLEAR)
        before = self._ends[number - 1]
        start = before + len(shared(self.text[before:], prompt[ends[number - 1] :]))
        return min(start, self._content_start(number)) if number in self._ends else start

    def _close(self, text: str, turn: _Turn) -> tuple[str, int]:
        """Extends a turn to the token that ends it, which the last one may have to be given."""
        template, own, rest = (
            self.template,
            text[turn.start : turn.stop],
            text[turn.stop :].lstrip(),
        )
        closer, wanted = template.last_control(own), template.stop
        if not template.last_closer and (calls := self.calls(turn.number)):
            reply = {"role": "tool", "content": "", "tool_call_id": calls[0].get("id")}
            so_far = self.messages[: (turn.number or 0) + 1]
            before, after = self._render(so_far), self._render([*so_far, reply])
            marker = template.control.search(after, len(shared(before, after)))
            wanted = marker[0] if marker else wanted
        if closer and own.rstrip().endswith(closer) and (template.last_closer or closer == wanted):
            return text, turn.stop
        if following := template.control.match(rest):
            is_header = template.last_closer and closer in (template.closer, template.last_closer)
            return text, turn.stop if is_header else len(text) - len(rest) + following.end()
        if rest or (closer and template.last_closer):
            return text, turn.stop
        if not wanted:
            raise ValueError("no token ends the assistant's turn, so the model would never stop")
        return text + wanted, len(text + wanted)

    @cached_property
    def _tagged(self) -> list[Message]:
        """With a tag at the end of each message's content. An empty answer stays empty."""
        return [
            message | {"content": with_tag(message["content"], number)}
            if message["content"].strip() or message["role"] != "assistant"
            else message
            for number, message in enumerate(self.messages)
        ]

    @cached_property
    def _ends(self) -> dict[int, int]:
        """Where each message's content ends in the text."""
        text, ends = find_tags(self._render(self._tagged))
        if text != self.text:
            raise ValueError(UNCLEAR)
        return ends

    def _content_start(self, number: int) -> int:
        if number not in self._ends:
            raise ValueError(UNCLEAR)
        end, content = self._ends[number], self.messages[number]["content"].strip()
        return end - len(shared(self.text[:end][::-1], content[::-1]))

    def _left_out(self, count: int) -> tuple[dict[int, str], tuple[str, ...]]:
        """Of the first messages: by number, what an answer needs and lacks; and all else."""
        messages, tools = copy.deepcopy((self.messages[:count], self.chat.keywords.get("tools")))
        parts = [*_parts(messages, tools)]
        for index, (holder, key, *_) in enumerate(parts):
            holder[key] = with_tag(holder[key], index)
        _, shown = find_tags(self._render(messages, count < len(self.messages), tools=tools))
        missing = [(number, what) for i, (*_, number, what) in enumerate(parts) if i not in shown]
        lost = {n: f"{what} message {n + 1}" for n, what in missing if n is not None}
        notes = {f"{what}, which the template drops" for n, what in missing if n is None}
        for message in messages:
            thought, ends, _ = message["content"].partition("</think>")
            if ends and thought.strip().removeprefix("<think>").strip() not in self.text:
                notes.add("reasoning, which the template drops")
        return lost, tuple(sorted(notes))


def _parts(messages: list[Message], tools: Any) -> Iterator[tuple[Any, str, int | None, str]]:
    """Each text's holder and key, its message's number if an answer needs it, and its name."""
    for tool in (tools or [])[:1]:
        if isinstance((function := tool.get("function", tool)).get("name"), str):
            yield function, "name", None, "the list of tools"
    for number, message in enumerate(messages):
        for call in message.get("tool_calls", ()):
            yield call["function"], "name", number, "a tool call of"
        if message["content"].strip() and "tool_calls" in message:
            yield message, "content", None, "text beside a tool call"
        elif message["content"].strip():
            yield message, "content", number, f"the {message['role']}'s"
        for key, value in message.items():
            is_label = key in ("role", "content") or message["role"] == "tool"
            if isinstance(value, str) and value.strip() and not is_label:
                yield message, key, None, f"a message's {key!r}"
