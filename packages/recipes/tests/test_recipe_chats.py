"""Which tokens of a conversation have a loss, in which forms it may come, and how it is packed."""

import json
import re
from dataclasses import replace

import pytest
import torch
from transformers import AutoTokenizer

from tileweave_recipes import cli
from tileweave_recipes.config import DataConfig
from tileweave_recipes.data import tokenizers
from tileweave_recipes.data.batches import Batches, WholeCorpus
from tileweave_recipes.data.corpus import open_corpus
from tileweave_recipes.data.records import to_document
from tileweave_recipes.trainers import NO_LABEL
from tileweave_recipes.trainers.megatron import MegatronConfig
from tileweave_testing.chats import FAMILIES, record, save_byte_tokenizer
from tileweave_testing.jobs import toy_config

CPU = torch.device("cpu")
MARKED = FAMILIES["llama3.1"].replace(
    "{{ m.content | trim }}",
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}"
    "{% else %}{{ m.content }}{% endif %}",
)
OTHERS = {
    "marked": MARKED,
    "always prompts": FAMILIES["llama3.1"].replace("if add_generation_prompt", "if true"),
    "no markers": "{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}",
}


@pytest.fixture(scope="module")
def tokenizer_of(tmp_path_factory):
    root = tmp_path_factory.mktemp("tokenizers")
    return {name: save_byte_tokenizer(root / name, t) for name, t in (FAMILIES | OTHERS).items()}


def said(role, content, **more):
    return {"role": role, "content": content, **more}


ROUNDS = [said("user", "q"), said("assistant", "ab"), said("user", "r"), said("assistant", "cd")]
CALL = {"function": {"name": "f", "arguments": '{"city": "Köln"}'}}
TOOL_USE = [ROUNDS[0], said("assistant", None, tool_calls=[CALL]), said("tool", "9"), *ROUNDS[1:]]


def encode(messages, name):
    return tokenizers.encode_conversation(to_document({"messages": messages}, None, "x"), name)


def learnt(messages, name):
    """The text of each run of tokens with a loss."""
    encoded, decode = encode(messages, name), AutoTokenizer.from_pretrained(name).decode
    ids = [int(i) if keep else 0 for i, keep in zip(encoded.ids, encoded.is_learnt, strict=True)]
    return [run for run in decode(ids).split("\0") if run]


@pytest.mark.parametrize(
    ("family", "answers", "call", "stops"),
    [
        ("qwen2.5", ["ab<|shut|>\n", "cd<|shut|>\n"], "<|shut|>\n", "<|shut|>"),
        ("qwen3", ["ab<|shut|>\n", "<think></think>cd<|shut|>\n"], "<|shut|>\n", "<|shut|>"),
        ("llama3.1", ["ab<|shut|>", "cd<|shut|>"], "<|call|>", "<|shut|><|call|>"),
        ("always prompts", ["ab<|shut|>", "cd<|shut|>"], "<|call|>", "<|shut|><|call|>"),
        ("deepseek-v3", ["ab</s>", "cd</s>"], "</s>", "</s>"),
        ("gpt-oss", ["ab<|shut|>", "cd</s>"], "<|call|>", "</s><|call|>"),
        ("glm", ["ab<|user|>", "cd<|user|>"], "<|tool|>", "<|user|><|tool|>"),
        ("mistral-nemo", ["ab</s>", "cd</s>"], "</s>", "</s>"),
    ],
)
def test_the_answers_and_what_ends_them_have_a_loss(tokenizer_of, family, answers, call, stops):
    name = tokenizer_of[family]
    assert learnt(ROUNDS, name) == answers
    assert learnt([said("system", "s"), *ROUNDS], name) == answers
    assert learnt([ROUNDS[0], ROUNDS[1] | {"weight": 0}, *ROUNDS[2:]], name) == answers[1:]
    assert learnt(TOOL_USE, name) == [f'f{{"city": "Köln"}}{call}', *answers]
    assert learnt(TOOL_USE[:2], name)[0].endswith(f'f{{"city": "Köln"}}{call}')
    tokenizer = AutoTokenizer.from_pretrained(name)
    assert tokenizer.decode(sorted(encode(TOOL_USE, name).stops)) == stops
    if family not in ("glm", "always prompts"):
        assert encode(ROUNDS, name).ids.tolist() == tokenizer.apply_chat_template(ROUNDS).input_ids


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("text", ["assistant", "a<|shut|>b</s><|user|>c", "<table>", "q"])
def test_what_a_message_says_does_not_move_the_mask(tokenizer_of, family, text):
    expected = learnt(ROUNDS, name := tokenizer_of[family])
    messages = [message | {"content": text} for message in ROUNDS]
    assert learnt(messages, name) == [re.sub("ab|cd", text, run) for run in expected]


def test_a_templates_own_marks_decide_and_gain_the_end_of_the_turn(tokenizer_of):
    name = tokenizer_of["marked"]
    assert learnt(ROUNDS, name) == ["ab<|shut|>", "cd<|shut|>"]
    assert learnt([*ROUNDS[:3], ROUNDS[3] | {"weight": 0}], name) == ["ab<|shut|>"]
    assert learnt([ROUNDS[0], ROUNDS[1] | {"weight": 0}, *ROUNDS[2:]], name) == ["cd<|shut|>"]


def test_a_greeting_is_learnt_and_a_template_without_markers_gets_an_end(tokenizer_of):
    assert learnt(ROUNDS[1:], tokenizer_of["gpt-oss"]) == ["ab<|shut|>", "cd</s>"]
    assert learnt(ROUNDS, tokenizer_of["no markers"]) == ["ab;", "cd;</s>"]


def test_the_last_answer_sees_the_system_message_as_it_will_in_use(tokenizer_of):
    ids = encode([said("system", "s"), *ROUNDS], name := tokenizer_of["mistral-nemo"]).ids
    expected = "<s><|open|>q<|shut|>ab</s><|open|>s r<|shut|>cd</s>"
    assert AutoTokenizer.from_pretrained(name).decode(ids) == expected


@pytest.fixture
def read(tmp_path, tokenizer_of):
    def read(name, records, family="qwen3", **settings):
        path = tmp_path / name
        if name.endswith(".parquet"):
            from pyarrow import Table, parquet

            parquet.write_table(Table.from_pylist(records), path)
        else:
            lines = [json.dumps(records)] if name.endswith(".json") else map(json.dumps, records)
            path.write_text("\n".join(lines))
        settings = {"tokenizer": tokenizer_of.get(family, family), **settings}
        [source] = open_corpus(DataConfig(str(path), cache_dir=str(tmp_path / "cache"), **settings))
        return source.entry.chats.read(
            0, len(source.entry.chats)
        ).tolist(), source.entry.summary.left_out

    return read


SHARE_GPT = [{"from": "human", "value": "q"}, {"from": "gpt", "value": "ab"}]
PARTS = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.parquet"])
@pytest.mark.parametrize(
    ("other", "messages"),
    [
        ({"conversations": SHARE_GPT, "system": "s"}, [said("system", "s"), *ROUNDS[:2]]),
        ({"instruction": "q", "input": "", "output": "ab"}, ROUNDS[:2]),
        ({"instruction": "q", "input": "r", "output": "ab"}, [said("user", "q\n\nr"), ROUNDS[1]]),
        ({"instruction": "r", "output": "cd", "history": [["q", "ab"]]}, ROUNDS),
        ({"prompt": "q", "completion": "ab"}, ROUNDS[:2]),
        ({"prompt": ROUNDS[:1], "completion": ROUNDS[1:2]}, ROUNDS[:2]),
        (
            {"messages": [said("user", PARTS), said("assistant", PARTS)]},
            [said("user", "ab"), ROUNDS[1]],
        ),
        ({"text": "", "messages": ROUNDS}, ROUNDS),
        ({"messages": json.dumps(ROUNDS)}, ROUNDS),
        ({"messages": TOOL_USE}, TOOL_USE),
        (
            {
                "conversations": [
                    SHARE_GPT[0],
                    {"from": "function_call", "value": json.dumps(CALL["function"])},
                ]
            },
            TOOL_USE[:2],
        ),
    ],
)
def test_every_form_gives_the_tokens_of_the_same_messages(read, name, other, messages):
    assert read(name, [other] * 2) == read("plain.jsonl", [{"messages": messages}] * 2)


def test_no_part_of_a_record_is_left_out_in_silence(read):
    thought = [ROUNDS[0], ROUNDS[1] | {"reasoning_content": "hm"}, *ROUNDS[2:], said("user", "bye")]
    records = [{"messages": thought, "id": 1, "tools": [{"name": "f"}]}, {"text": " "}]
    assert read("a.jsonl", records)[1] == dict.fromkeys(
        [
            "the field 'id'",
            "messages after the last answer",
            "a message's 'reasoning_content', which the template drops",
            "the list of tools, which the template drops",
            "an empty text",
        ],
        1,
    )
    both = [{"text": "q ab", "messages": ROUNDS}]
    assert read("b.jsonl", both, text_field="messages")[1] == {"the field 'text'": 1}
    assert read("b.jsonl", both, text_field="text") == ([], {"the field 'messages'": 1})


@pytest.mark.parametrize(
    ("template", "fields", "message"),
    [
        (None, {"messages": ROUNDS}, "has no chat template"),
        ("{{ raise_exception('no users') }}", {"messages": ROUNDS}, "template of .*: no users"),
        ("{{ messages | length }}", {"messages": ROUNDS}, "leaves out a message"),
        (
            "{{ messages | length }}"
            + FAMILIES["qwen2.5"].replace("m.content", "m.content + m.content | length | string"),
            {"messages": ROUNDS},
            "turns cannot be found",
        ),
        (OTHERS["no markers"], {"messages": TOOL_USE}, "leaves out a tool call of message 2"),
        (MARKED, {"messages": ROUNDS[:1]}, "no message has the role 'assistant'"),
        (MARKED, {"messages": [ROUNDS[0], said("assistant", None)]}, "message 2 is null"),
        (MARKED, {"messages": [{"speaker": "gpt"}]}, "a list of messages such as"),
        (MARKED, {"messages": [said("narrator", "a")]}, "the role 'narrator'"),
        (MARKED, {"messages": [ROUNDS[1] | {"weight": 0.5}]}, "weight must be 0 or 1"),
        (MARKED, {"messages": [said("user", [{"type": "image"}])]}, "a part that is not text"),
        (MARKED, {"messages": ROUNDS, "text": "a"}, "set data.text_field=messages"),
        (MARKED, {"messages": ROUNDS, "chat_template_kwargs": {"chat_template": ""}}, "may not"),
    ],
)
def test_a_bad_conversation_is_named_with_its_line(read, tmp_path, template, fields, message):
    name = save_byte_tokenizer(tmp_path / "tokenizer", template)
    with pytest.raises(ValueError, match=rf"a\.jsonl, line 2: .*{message}"):
        read("a.jsonl", [{"text": "fine"}, fields], family=name)


@pytest.mark.parametrize("pack", [True, False])
def test_each_conversation_is_in_one_row_whole(tmp_path, tokenizer_of, pack):
    """There are more than are packed at a time."""
    answers = [str(number) * (1 + number % 4) for number in range(600)]
    lines = [*(record("q", answer) for answer in answers), record("q", "long" * 20)]
    (tmp_path / "a.jsonl").write_text("".join(lines))
    config = toy_config(tmp_path / "cache", seq_length=48, global_batch_size=64)
    config.framework, config.model.vocab_size = MegatronConfig(), 384
    config.data = replace(
        config.data, path=str(tmp_path / "a.jsonl"), tokenizer=tokenizer_of["glm"], pack=pack
    )
    data, decode = WholeCorpus(config), AutoTokenizer.from_pretrained(tokenizer_of["glm"]).decode
    found, num_rows = [], 0
    for number in range(data.num_validation_batches):
        for batch in data.validation(number, 0, CPU):
            positions = (
                torch.arange(48).expand(4, -1) if batch.positions is None else batch.positions
            )
            for tokens, labels, places in zip(*batch, positions, strict=True):
                num_rows += bool((labels != NO_LABEL).any())
                starts = (places == 0).nonzero()[1:, 0]
                for own, wanted in zip(
                    tokens.tensor_split(starts), labels.tensor_split(starts), strict=True
                ):
                    if answer := decode(wanted[wanted != NO_LABEL]):
                        assert decode(own).startswith(f"<|user|>q<|assistant|>{answer[:-8]}")
                        found.append(answer)
    assert sorted(found) == sorted(f"{answer}<|user|>" for answer in answers)
    assert num_rows < 140 if pack else num_rows == 600
    [remark] = Batches(config).remarks()
    assert re.search("1 of 601 conversations are longer than .*=48.* needs 83", remark)
    config.train.seq_length = 2
    with pytest.raises(ValueError, match=r"no conversation of .* fits"):
        Batches(config).check_size()


def test_a_dry_run_shows_the_first_record(tmp_path, tokenizer_of, capsys, monkeypatch):
    monkeypatch.setattr("logging.shutdown", lambda handlers: None)
    (tmp_path / "a.jsonl").write_text(record("q\x1b", "ab", "r", "cd") + "broken")
    words = [f"data.path={tmp_path}/a.jsonl", f"data.tokenizer={tokenizer_of['glm']}"]
    assert cli.main(["train", *words, "dry_run=true", f"hydra.run.dir={tmp_path}/run"]) == 0
    shown = r"<|user|>q\x1b<|assistant|>⟦ab<|user|>⟧r<|assistant|>⟦cd<|user|>⟧"
    assert shown in capsys.readouterr().out
