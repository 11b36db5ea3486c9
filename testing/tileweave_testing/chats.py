"""Small tokenizers with chat templates, and conversations for them."""

import json
import random

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

WORDS = ["<end>", "<done>", "?", "system", "user", "assistant", "hmm", "ü", *"abcdefgh"]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} TURN {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)


def save_tokenizer(folder, turn="{{ m.content }} <done>"):
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(
        tokenizer_object=words,
        eos_token="<end>",
        extra_special_tokens=["<done>"],
        chat_template=turn and TEMPLATE.replace("TURN", turn),
    ).save_pretrained(folder)
    return str(folder)


def record(*contents):
    roles = ("user", "assistant")
    messages = [{"role": roles[i % 2], "content": text} for i, text in enumerate(contents)]
    return json.dumps({"messages": messages}, ensure_ascii=False) + "\n"


def save_chats(path, count=200):
    """Random questions, some longer than a short sequence. The answer is always the same."""
    draw = random.Random(0)
    questions = (" ".join(draw.choices("abcdefgh", k=draw.randint(1, 20))) for _ in range(count))
    path.write_text("".join(record(question, "hmm ü") for question in questions))
    return str(path)


# Templates of our own, each with the structure of a published family's.
_CALLS = "{% for call in m.tool_calls or [] %}CALL{% endfor %}"
_AS_JSON = _CALLS.replace("CALL", "{{ call.function.name }}{{ call.function.arguments | tojson }}")
_CHATML = (
    "{% for m in messages %}<|open|>{{ m.role + '\n' }}BODY<|shut|>{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|open|>assistant{{ '\n' }}{% endif %}"
)
FAMILIES = {
    "qwen2.5": _CHATML.replace("BODY", "{{ m.content }}" + _AS_JSON),
    # Only the last answer shows its reasoning.
    "qwen3": _CHATML.replace(
        "BODY",
        "{% if loop.last and m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>"
        "{% endif %}{{ m.content }}" + _AS_JSON,
    ),
    "llama3.1": (
        "{{ bos_token }}{% for m in messages %}<|open|>{{ m.role }}<|body|>{{ m.content | trim }}"
        + _AS_JSON
        + "{{ '<|call|>' if m.tool_calls else '<|shut|>' }}{% endfor %}"
        "{% if add_generation_prompt %}<|open|>assistant<|body|>{% endif %}"
    ),
    # It takes arguments as text, has no header after a tool's reply, and prompts for reasoning.
    "deepseek-v3": (
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}"
        "{% if loop.previtem.role != 'tool' %}<|assistant|>{% endif %}{{ m.content }}"
        + _CALLS.replace("CALL", "{{ call.function.name + call.function.arguments }}")
        + "{{ eos_token }}{% else %}<|user|>{{ m.content }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt and messages[-1].role != 'tool' %}<|assistant|><think>"
        "{% endif %}"
    ),
    # A last answer ends with another token than an earlier one.
    "gpt-oss": (
        "{% for m in messages %}<|open|>{{ m.role }}<|body|>{{ m.content }}"
        + _AS_JSON
        + "{% if m.tool_calls %}<|call|>{% elif loop.last and m.role == 'assistant' %}"
        "{{ eos_token }}{% else %}<|shut|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|open|>assistant<|body|>{% endif %}"
    ),
    # No token ends a turn.
    "glm": (
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}" + _AS_JSON + "{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{% endif %}"
    ),
    # The system message goes into a user's message, and only while that is the last.
    "mistral-nemo": (
        "{{ bos_token }}{% for m in messages if m.role != 'system' %}"
        "{% if m.role == 'assistant' %}{{ m.content }}" + _AS_JSON + "{{ eos_token }}{% else %}"
        "<|open|>{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }} "
        "{% endif %}{{ m.content }}<|shut|>{% endif %}{% endfor %}"
    ),
}
_MARKERS = "open shut body call system user assistant tool"


def save_byte_tokenizer(folder, template=None, adds_bos=False):
    """One token a byte. Its markers are special only in `tokenizer.json`."""
    each = Tokenizer(models.BPE({sign: byte for byte, sign in bytes_to_unicode().items()}, []))
    each.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    each.decoder = decoders.ByteLevel()
    each.add_special_tokens(["<s>", "</s>", *(f"<|{name}|>" for name in _MARKERS.split())])
    if adds_bos:
        each.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 256)])
    PreTrainedTokenizerFast(
        tokenizer_object=each, bos_token="<s>", eos_token="</s>", chat_template=template
    ).save_pretrained(folder)
    return str(folder)
