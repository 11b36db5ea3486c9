import gzip
import json
import os
import re
import shutil
import tracemalloc
import unicodedata
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch

from tileweave_recipes.config import DataConfig
from tileweave_recipes.data.batches import Batches, WholeCorpus
from tileweave_recipes.data.corpus import open_corpus
from tileweave_recipes.data.order import Cursor, mix, shuffle
from tileweave_recipes.trainers import NO_LABEL
from tileweave_recipes.training.data_state import fingerprint
from tileweave_testing.chats import save_tokenizer
from tileweave_testing.jobs import toy_config

LINES = ["First line, plain.", "  Grüße aus Köln, indented", "日本語のテキスト 🙂", "last\u2028one"]
TEXT = "\n".join(LINES) + "\n"
RECORDS = "".join(json.dumps({"id": 1, "text": line}, ensure_ascii=False) + "\n" for line in LINES)
CPU = torch.device("cpu")

SAVED_AS = {
    "clean": str.encode,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "joined files with marks": lambda text: text.replace("\n", "\n\ufeff").encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 big-endian": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "UTF-16 unmarked": lambda text: text.encode("utf-16-le"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "decomposed accents": lambda text: unicodedata.normalize("NFD", text).encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n\n \t\n")).encode(),
    "no last newline": lambda text: text.rstrip("\n").encode(),
}


@pytest.fixture
def read(tmp_path):
    def read(path, content=None, **settings):
        path = tmp_path / path
        if content is not None:
            path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
        [source] = open_corpus(
            DataConfig(str(path), cache_dir=str(tmp_path / ".cache"), **settings)
        )
        return source.read_text(0, source.num_text_tokens).tolist()

    return read


@pytest.mark.parametrize("form", SAVED_AS)
def test_every_way_of_saving_gives_the_clean_tokens(read, form):
    files = {"a.txt": TEXT, "a.txt.gz": TEXT, "a.jsonl": RECORDS, "A.JSONL.gz": RECORDS}
    for name, text in files.items():
        is_content = form == "blank lines" and ".txt" in name
        expected = SAVED_AS[form](TEXT) if is_content else TEXT.encode()
        assert bytes(read(name, SAVED_AS[form](text))) == expected, name


@pytest.mark.parametrize(
    "name",
    ["train.jsonl.00", "a.jl", "a.jsonlines", "a.json-001.gz", "a.ndjson.part-aa", "xaa", "a.txt"],
)
def test_json_lines_are_known_under_any_name(read, name):
    assert bytes(read(name, SAVED_AS["blank lines"](RECORDS))) == TEXT.encode()


def test_text_that_resembles_json_lines_stays_text(read):
    for name, text in {
        "julia.jl": b"f(x) = 2x\n",
        "about.jsonl.md": b"One object a line.\n",
        "log.txt": b'{"level": 1}\n',
        "quote.txt": b'{"text": is how it begins\n',
    }.items():
        assert bytes(read(name, text)) == text


def test_files_are_known_again_by_all_their_bytes(tmp_path):
    def source(name, end):
        (path := tmp_path / name).write_text("a" * 70000 + end)
        os.utime(path, (0, 0))  # As after unpacking an archive.
        return open_corpus(DataConfig(str(path), cache_dir=str(tmp_path / "cache")))[0]

    first = source("a.txt", "b")
    assert source("moved.txt", "b").digest == first.digest != source("a.txt", "c").digest
    released = fingerprint([source("a.txt", "b")], DataConfig(cache_dir=str(tmp_path / "cache")))
    assert released.startswith("70002-29f728f3-")


def test_json_escapes_another_field_and_a_named_encoding(read):
    escaped = "".join(json.dumps({"body": line}) + "\n" for line in [*LINES, " "])
    assert bytes(read("a.jsonl", escaped.encode(), text_field="body")) == TEXT.encode()
    assert bytes(read("b.jsonl", b'{"text": "a\\r\\n\\r\\nb\\n"}')) == b"a\n\nb\n"
    assert bytes(read("c.txt", "Köln".encode("cp1252"), encoding="cp1252")) == "Köln\n".encode()


def test_a_folder_is_read_in_order_without_hidden_files(read, tmp_path):
    (tmp_path / "corpus/b").mkdir(parents=True)
    (tmp_path / "corpus/c.md").write_text("three")
    (tmp_path / "corpus/b/x.jsonl").write_text('{"text": "two"}')
    (tmp_path / "corpus/a.txt").write_text("one")
    (tmp_path / "corpus/.DS_Store").write_bytes(b"\0\1")
    for name in ("Thumbs.db", "desktop.ini", "~$a.docx", "a.txt:Zone.Identifier"):
        (tmp_path / "corpus" / name).write_text("[Windows]")
    assert bytes(read("corpus")) == b"one\ntwo\nthree\n"
    (tmp_path / "corpus/a.txt").write_text("edited")
    assert bytes(read("corpus")) == b"edited\ntwo\nthree\n"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"body": "b"}\n', r"line 3: no field 'text'.*'body'"),
        ("a.jsonl.gz", b'{"text": "a"}\r\n{"text": "b\r\n', "line 2: broken JSON"),
        ("a.jsonl", b'{"text": 7}', "line 1: field 'text' is 7"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "line 1: .* surrogate"),
        ("a.json", b'[{"text": "a"}, "b"]', "record 2: expected an object"),
        ("a.json", b'[{"text": "a"}, {"text": "b', "record 2: broken JSON"),
        ("a.jsonl.01", b'half"}\n{"text": "a"}', "line 1: broken JSON"),
        ("a.jl", b'{"body": "a"}', "line 1: no field 'text'"),
        ("a.txt", "fine\nKöln".encode("cp1252"), "line 2: .*data.encoding"),
        ("a.pdf", b"%PDF\n\0\0\0", "line 2: .* a NUL byte"),
    ],
)
def test_a_bad_file_is_named_with_its_line(read, tmp_path, name, content, message):
    with pytest.raises(ValueError, match=f"{re.escape(name)}, {message}"):
        read(name, content)
    assert not list(tmp_path.glob(".cache/*.tokens"))


def test_a_cut_archive_and_a_missing_path_are_named(read, tmp_path):
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(TEXT.encode())[:-12])
    with pytest.raises(ValueError, match=r"b\.txt: cannot read .* truncated data"):
        read("b.txt", "fine\ncut".encode("utf-16")[:-1])
    with pytest.raises(ValueError, match=r"a\.txt\.gz: cannot read"):
        read("a.txt.gz")
    with pytest.raises(ValueError, match=r"data\.path=.*absent"):
        read("absent")


def test_a_tokenizers_folder_has_one_cache_however_it_is_spelt(tmp_path, monkeypatch):
    """`tileweave evaluate` names it by its whole path, and must not tokenize the corpus again."""
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text("a a")
    for folder in (save_tokenizer(tmp_path / "words"), "words", "./words/"):
        open_corpus(DataConfig("text.txt", tokenizer=str(folder), cache_dir="cache"))
    assert len(list(Path("cache").glob("*.tokens"))) == 1


def test_a_hugging_face_tokenizer_ends_each_document(read, tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"<end>": 0, "?": 1, "a": 2, "ü": 70000}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    folder = str(tmp_path / "tokenizer")
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained(folder)
    records = '{"text": "a ü"}\n{"text": "b a"}\n'
    for form, save in SAVED_AS.items():
        assert read(f"{form}.jsonl", save(records), tokenizer=folder) == [2, 70000, 0, 1, 2, 0]
    assert read("long.txt", b"a a a\n" * 30000, tokenizer=folder) == [2] * 90000 + [0]

    marked = Path(shutil.copytree(folder, tmp_path / "marked")) / "tokenizer.json"
    marked.write_text(marked.read_text(), "utf-8-sig")
    with pytest.raises(ValueError, match=r"tokenizer\.json must be .* without a byte-order mark"):
        read("long.txt", tokenizer=str(marked.parent))
    (bert := tmp_path / "bert").mkdir()
    (bert / "tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer"}')
    (bert / "vocab.txt").write_text("a\n[UNK]\n", "utf-8-sig")
    with pytest.raises(ValueError, match="vocabulary without a byte-order mark"):
        read("long.txt", tokenizer=str(bert))


def test_megatron_data_sets(read, tmp_path):
    """`formats/tokens.*` was written by Megatron-Core's IndexedDatasetBuilder."""
    formats = Path(__file__).parent / "formats"
    expected = [5, 6, 300, 0, 65535, 1, 0]
    for name in ("tokens", "tokens.bin", "tokens.idx"):
        assert read(formats / name) == expected
    index, data = (formats / "tokens.idx").read_bytes(), (formats / "tokens.bin").read_bytes()
    for prefix in ("a.part", "b.part"):
        (tmp_path / f"{prefix}.idx").write_bytes(index)
        (tmp_path / f"{prefix}.bin").write_bytes(data)
    assert read(".") == expected * 2
    (tmp_path / "notes.txt").touch()
    with pytest.raises(ValueError, match=r"both the Megatron data set .* such as .*notes\.txt"):
        read(".")
    (tmp_path / "notes.txt").unlink()

    config = toy_config(tmp_path, seq_length=2, global_batch_size=4)
    config.data.path = str(tmp_path)
    with pytest.raises(ValueError, match=r"a\.part\.bin, token 2: id 300 .* model\.vocab_size"):
        Batches(config).check_size()
    for name, content, message in (
        ("a.part.bin", data[:-2], r"a\.part\.bin has 12 bytes, but a\.part\.idx describes 14"),
        ("a.part.idx", index[:40], "cut short"),
        ("a.part.idx", b"", "not a Megatron index"),
        ("c.bin", data, r"c\.idx is missing"),
    ):
        with pytest.raises(ValueError, match=message):
            read(name, content)


@pytest.mark.parametrize("name", ["big.txt", "big.jsonl", "big.json"])
def test_memory_does_not_grow_with_the_corpus(tmp_path, name):
    records, path = [{"text": "a" * 4000}] * 4000, tmp_path / name
    texts = {".txt": "no newline in sight " * 800_000, ".json": json.dumps(records)}
    path.write_text(texts.get(path.suffix) or "\n".join(map(json.dumps, records)))
    config = toy_config(tmp_path)
    config.data.path = str(path)
    tracemalloc.start()
    batches = Batches(config)
    batches.training(0, CPU)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert batches.sources[0].num_tokens > 15_000_000
    assert peak < 2_000_000


def test_a_short_corpus_is_told_how_much_it_needs(tmp_path):
    config = toy_config(tmp_path)
    config.data.path = str(tmp_path / "short.txt")
    for size in (0, 1088):
        Path(config.data.path).write_text("a" * max(size - 1, 0))
        with pytest.raises(ValueError, match=rf"short\.txt is too short.* {size} tokens.* 1089;"):
            Batches(config).check_size()
    Path(config.data.path).write_text("a" * 1088)
    assert Batches(config).sizes == [16]


@pytest.mark.parametrize("size", [1, 2, 7, 64, 1000])
def test_the_shuffle_is_a_permutation(size):
    assert sorted(shuffle(index, size, "key") for index in range(size)) == list(range(size))


def test_batches_cover_an_epoch_once_whatever_the_layout(tmp_path):
    config = toy_config(tmp_path, seq_length=2, global_batch_size=8)
    config.data = replace(config.data, path=str(tmp_path / "a.txt"), validation_fraction=0.2)
    Path(config.data.path).write_bytes(bytes(range(33, 113)))

    def starts(config, position):
        parts = []
        for rank in range(config.layout.ep):
            batches = Batches(config)
            parts += [batches.training(rank, CPU) for _ in range(position // 8 + 1)][-1]
        return torch.cat([part.tokens[:, 0] for part in parts]).tolist()

    first, second = ([s for p in range(e, e + 32, 8) for s in starts(config, p)] for e in (0, 32))
    assert sorted(first) == sorted(second) == list(range(33, 97, 2))
    assert len({tuple(first), tuple(second), tuple(sorted(first))}) == 3
    assert starts(replace(config, layout=replace(config.layout, ep=2)), 8) == first[8:16]
    assert starts(replace(config, train=replace(config.train, seed=1)), 0) != first[:8]

    held_out = Batches(config).validation(0, 0, CPU)
    assert np.array_equal(held_out[0].labels[:, 0], held_out[0].tokens[:, 1])
    assert sorted(t for part in held_out for t in part.tokens[:, 0].tolist()) == [
        *range(97, 113, 2)
    ]


@pytest.mark.parametrize("weights", [[3, 1], [0.5, 0.3, 0.2], [0, 2, 0, 5, 0], [7]])
def test_a_mix_draws_from_each_source_in_order_and_in_proportion(weights):
    drawn = [mix(place, weights) for place in range(140)]
    for source, weight in enumerate(weights):
        own = [index for which, index in drawn if which == source]
        assert own == list(range(len(own)))
        assert len(own) == pytest.approx(140 * weight / sum(weights), abs=1.5 * (weight > 0))


@pytest.mark.parametrize(("weights", "share"), [(None, 0.25), ([3, 1], 0.75), ([0, 1], 0)])
def test_a_list_of_paths_is_mixed_and_each_holds_out_its_end(tmp_path, weights, share):
    (tmp_path / "a.txt").write_text("a" * 64 + "A" * 64)
    (tmp_path / "b.txt").write_text("b" * 192 + "B" * 192)
    config = toy_config(tmp_path, seq_length=4, global_batch_size=16)
    paths = [str(tmp_path / name) for name in ("a.txt", "b.txt")]
    config.data = replace(config.data, path=paths, weights=weights, validation_fraction=0.5)
    batches = Batches(config)
    for parts, letters in (
        (batches.training(0, CPU), "ab"),
        (batches.validation(0, 0, CPU), "AB"),
    ):
        text = bytes(torch.cat([part.tokens for part in parts]).flatten().tolist()).decode()
        assert [text.count(letter) for letter in letters] == [64 * share, 64 * (1 - share)]

    (tmp_path / "a.txt").write_text("short")
    with pytest.raises(ValueError, match=r"a\.txt is too short: it ends after 6 tokens"):
        Batches(config).check_size()
    config.data.path = ["0.7", *paths]
    with pytest.raises(ValueError, match=r"weights go in data\.weights"):
        Batches(config)


def test_a_whole_corpus_gives_every_label_once(tmp_path):
    texts = {"a.txt": "0123456789\n", "b.txt": "xy\n"}
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    config = toy_config(tmp_path, seq_length=4, global_batch_size=3, micro_batch_size=1)
    config.data.path = [str(tmp_path / name) for name in texts]
    data = WholeCorpus(config)
    parts = [p for n in range(data.num_validation_batches) for p in data.validation(n, 0, CPU)]
    labels = torch.cat([part.labels for part in parts])
    assert sorted(labels[labels != NO_LABEL].tolist()) == sorted(b"123456789\ny\n")


def test_a_cache_is_private_whole_and_without_stale_copies(read, tmp_path):
    def entries():
        return {path: path.stat().st_mtime_ns for path in tmp_path.glob(".cache/*.tokens")}

    (tmp_path / ".cache").mkdir()
    (released := tmp_path / f".cache/{'0' * 32}.tokens").write_text("secret")
    assert bytes(read("a.txt", b"secret\n")) == b"secret\n"
    assert {path.stat().st_mode & 0o777 for path in tmp_path.glob(".cache/*")} == {0o600}
    released.unlink()
    [kept] = before = entries()
    (tmp_path / "a.txt").chmod(0o600)
    read("a.txt")
    assert entries() == before
    for damaged in (b"sec", b"\0\0\0ret\n"):
        kept.write_bytes(damaged)
        assert bytes(read("a.txt")) == b"secret\n"

    [in_use] = open_corpus(DataConfig(str(tmp_path / "a.txt"), cache_dir=str(kept.parent)))
    read("a.txt", b"edited\n")
    assert [path.read_bytes() for path in entries()] == [b"edited\n"]
    assert bytes(in_use.read_text(0, 6).tolist()) == b"secret"


def trained_tokenizer(kind, text, folder):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = {
        "SentencePiece": pre_tokenizers.Metaspace(prepend_scheme="first", split=False),
        "byte level": pre_tokenizers.ByteLevel(add_prefix_space=False),
    }[kind]
    trainer = trainers.BpeTrainer(
        vocab_size=300, special_tokens=["<s>", "</s>"], show_progress=False
    )
    tokenizer.train_from_iterator([text[:6000], "a" * 64, "1234567890\n\n"], trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")
    wrapped.save_pretrained(folder)
    return wrapped


@pytest.mark.parametrize("kind", ["SentencePiece", "byte level"])
def test_a_document_has_the_ids_that_the_tokenizer_gives_the_whole(read, tmp_path, kind):
    """Its pieces end inside words, and inside a run that every cut would divide otherwise."""
    prose = "\n\n \n".join(topics.values())
    text = f"\n{prose[:70_001]}{'a' * 65_001}{prose[70_001:140_000]}."
    tokenizer = trained_tokenizer(kind, text, folder := str(tmp_path / "tokenizer"))
    expected = [*tokenizer(text).input_ids, 1]
    assert expected[0] == 0
    assert read("book.txt", text.encode(), tokenizer=folder) == expected
    short = json.dumps({"text": "one\n\ntwo"}) + "\n"
    assert (
        read("a.jsonl", short.encode() * 2, tokenizer=folder)
        == [*tokenizer("one\n\ntwo").input_ids, 1] * 2
    )


def test_an_accent_at_a_pieces_end_is_composed(read):
    text = "a" * 65535 + "e\u0301\n"
    assert bytes(read("a.txt", text.encode())) == ("a" * 65535 + "é\n").encode()


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_json_array_and_spread_out_records_are_read(read, form):
    records = [{"text": line, "id": 2**40} for line in LINES]
    for name, text in {
        "one line.json": json.dumps(records, ensure_ascii=False),
        "array.json.gz": json.dumps(records, ensure_ascii=False, indent=2),
        "spread.jsonl": "\n".join(json.dumps(record, indent=1) for record in records),
    }.items():
        assert bytes(read(name, SAVED_AS[form](text))) == TEXT.encode(), name


def test_parquet_is_read(read, tmp_path):
    from pyarrow import parquet, table

    parquet.write_table(table({"text": LINES}), tmp_path / "a.parquet", row_group_size=3)
    assert bytes(read("a.parquet")) == TEXT.encode()
    with pytest.raises(ValueError, match=r"a\.parquet, row 1: no field 'body'"):
        read("a.parquet", text_field="body")
    with pytest.raises(ValueError, match=r"a\.parquet: cannot read"):
        read("a.parquet", (tmp_path / "a.parquet").read_bytes()[:-9])


@pytest.mark.parametrize("new_size", [10, 20, 5, 7, 33])
def test_an_epoch_that_is_cut_anew_reads_the_rest_and_nothing_twice(new_size):
    cursor = Cursor()
    before = {cursor.draw(10, 0) for _ in range(4)}
    rest = {index for index in range(new_size) if index * 10 // new_size not in before}
    skipping = replace(cursor)
    assert sorted(cursor.draw(new_size, 0) for _ in rest) == sorted(rest)
    assert sorted(cursor.draw(new_size, 0) for _ in range(new_size)) == [*range(new_size)]
    skipping.skip(len(rest) + new_size, new_size, 0)
    assert skipping.draw(new_size, 0) == cursor.draw(new_size, 0)
