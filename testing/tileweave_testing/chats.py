"""A tokenizer of whole words with a chat template, and conversations for it."""

import json
import random

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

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
