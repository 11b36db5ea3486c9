"""A resumed job is the same job: its settings, its schedule and its place in the data."""

import json
import shutil
import sys
import tarfile
from dataclasses import asdict
from pathlib import Path

import pytest
import torch

from tileweave_recipes.data.batches import Batches
from tileweave_recipes.reports.metrics import read_metrics
from tileweave_recipes.reports.records import JobRecord
from tileweave_recipes.training import checkpoints, data_state
from tileweave_testing.jobs import TOY, Session, run_command, toy_config, trace

FORMATS = Path(__file__).parent / "formats"
TRAIN = ("train", *TOY, "layout.ep=1", "train.validate_every=0")


def write_corpus(folder, name, count=80):
    """Each line is one sequence of 8 tokens."""
    (folder / name).write_text("".join(f"{name[0]}{number:06d}\n" for number in range(count + 1)))


def read_on(folder, steps, state=None, length=8, **data):
    """The lines that some steps read, and the state after them."""
    config = toy_config(folder / "cache", seq_length=length, global_batch_size=4)
    data["path"] = [str(folder / name) for name in data.get("path", ["a.txt", "b.txt"])]
    vars(config.data).update(data)
    batches, unused = Batches(config), []
    if state:
        place = data_state.find_position(batches, config, state)
        batches.seek(place.position, place.marks, place.cursors)
        unused = place.unused
    rows = [
        batch.tokens for _ in range(steps) for batch in batches.training(0, torch.device("cpu"))
    ]
    sources = data_state.source_states(batches, config) + unused
    lines = bytes(torch.cat(rows).flatten().tolist()).decode().split()
    return lines, checkpoints.TrainingState(0, batches.position, asdict(config), sources)


@pytest.fixture
def corpus(tmp_path):
    for name in ("a.txt", "b.txt", "c.txt"):
        write_corpus(tmp_path, name)
    return tmp_path


def test_each_path_of_a_mix_carries_on_where_it_was(corpus):
    first, state = read_on(corpus, 5, weights=[1, 1])
    assert (
        first + read_on(corpus, 5, state, weights=[1, 1])[0]
        == read_on(corpus, 10, weights=[1, 1])[0]
    )
    second, state = read_on(corpus, 5, state, weights=[3, 1])
    (corpus / "a.txt").rename(corpus / "moved.txt")
    third, state = read_on(corpus, 2, state, path=["c.txt", "moved.txt"])
    fourth, state = read_on(corpus, 2, state, path=["b.txt"])
    lines = first + second + third + fourth
    for letter, name in zip("abc", ("moved.txt", "b.txt", "c.txt"), strict=True):
        own = [line for line in lines if line[0] == letter]
        assert own == read_on(corpus, 10, path=[name])[0][: len(own)]


def test_longer_sequences_go_on_with_what_is_unread(corpus):
    first, state = read_on(corpus, 3, path=["a.txt"], length=16)
    second, after = read_on(corpus, 13, state, path=["a.txt"])
    assert sorted(first + second) == [f"a{number:06d}" for number in range(76)]
    assert after.sources[0]["held_out_from"] == state.sources[0]["held_out_from"]


def test_data_that_changed_under_its_name_is_refused(corpus):
    _, state = read_on(corpus, 1)
    with pytest.raises(ValueError, match=r"would hold out text .* at most 0\.05"):
        read_on(corpus, 1, state, validation_fraction=0.5)
    write_corpus(corpus, "b.txt", 81)
    with pytest.raises(ValueError, match=r"b\.txt has changed .* data\.accept_changes=true"):
        read_on(corpus, 1, state)
    read_on(corpus, 1, read_on(corpus, 1, state, accept_changes=True)[1])


def test_a_state_of_version_3_is_read(corpus):
    state = checkpoints.read_state(FORMATS / "state-v3")
    assert read_on(corpus, 1, state)[0] == read_on(corpus, 4)[0][12:]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("resume")


@pytest.fixture(scope="module")
def session(home):
    write_corpus(home, "book.txt", 4000)
    with Session(home) as session:
        yield session


def saved_steps(folder):
    return [int(path.name[5:]) for path in checkpoints.list_checkpoints(folder)]


@pytest.mark.full
def test_a_job_resumes_with_its_own_settings_and_schedule(session, home):
    words = [*TRAIN, "data.path=book.txt", "checkpoint.keep=100", "checkpoint.every=2"]
    words += ["train.schedule=cosine", "train.warmup_steps=0", "train.lr=0.02"]
    session.run(*words, "train.steps=10", "train.decay_steps=6", "hydra.run.dir=whole")
    session.run(*words, "train.steps=6", "hydra.run.dir=a", "checkpoint.dir=kept")
    session.run("train", "train.steps=8", "hydra.run.dir=a")
    assert saved_steps(home / "kept") == [2, 4, 6, 8]
    assert not (home / "a/earlier").exists()

    (elsewhere := home / "elsewhere").mkdir()
    run_command(elsewhere, "train", "train.steps=10", "checkpoint.resume=../a", "hydra.run.dir=b")
    rows = read_metrics(home / "a") + read_metrics(elsewhere / "b")
    assert trace(rows) == trace(read_metrics(home / "whole"))
    assert saved_steps(home / "kept") == [2, 4, 6, 8]

    session.run(*words, "train.steps=12", "train.decay_steps=null", "hydra.run.dir=a")
    assert read_metrics(home / "a")[-2]["lr"] > read_metrics(home / "a")[-1]["lr"]


@pytest.mark.full
def test_a_repeated_recipe_leaves_what_was_set_on_top_of_it(session, home):
    def resumed(*words):
        session.run("train", "--config-dir=mine", *words, "hydra.run.dir=c")
        return JobRecord.read(home / "c").config

    (recipe := home / "mine/recipe/own.yaml").parent.mkdir(parents=True)
    recipe.write_text("train: {steps: 1, lr: 0.5}\ncheckpoint: {keep: 1}")
    resumed(*TRAIN[1:], "recipe=own", "checkpoint.keep=9", "train.seed=3")
    for steps in (2, 3):
        recipe.write_text(f"train: {{steps: {steps}, lr: 0.25}}\ncheckpoint: {{keep: 1}}")
        train = resumed("recipe=own")["train"]
    assert (train["lr"], train["seed"], train["micro_batch_size"]) == (0.25, 3, 16)
    config = resumed("layout=ep2", "train.steps=4")
    assert (config["layout"]["ep"], config["train"]["micro_batch_size"]) == (2, 8)
    assert saved_steps(home / "c/checkpoints") == [1, 2, 3, 4]


@pytest.mark.full
def test_every_rank_under_torchrun_takes_the_checkpoints_settings(session, home):
    session.run(
        *TRAIN, "data.path=book.txt", "train.seq_length=8", "train.steps=2", "hydra.run.dir=d"
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    words = ["-m", "tileweave_recipes", "train", "train.steps=3", "hydra.run.dir=d"]
    run_command(home, *words, program=torchrun)
    assert JobRecord.read(home / "d").config["layout"]["dp"] == 2
    assert saved_steps(home / "d/checkpoints") == [2, 3]


@pytest.mark.full
def test_evaluate_never_calls_trained_text_held_out(session, home):
    shutil.copy(home / "book.txt", home / "own.txt")
    session.run(*TRAIN, "data.path=own.txt", "train.steps=1", "hydra.run.dir=e")
    assert "that was trained on" in session.run(
        "evaluate", "e", "data.validation_fraction=0.9", code=1
    )
    assert "held-out part: 1,600 tokens" in session.run("evaluate", "e")
    assert "held-out part: 1,607 tokens" in session.run("evaluate", "e", "train.seq_length=4096")
    write_corpus(home, "own.txt", 99)
    assert "own.txt has changed" in session.run("evaluate", "e", code=1)
    assert "own.txt, all" in session.run("evaluate", "e", "data.path=own.txt")

    [state] = home.glob("e/checkpoints/*/state.json")
    state.write_text(state.read_text().replace('"own.txt"', '"${oc.env:HOME}"'))
    assert "holds an interpolation" in session.run("evaluate", "e", code=1)


@pytest.mark.full
def test_a_released_mix_goes_on_with_the_corrected_tokens(tmp_path):
    """The release dropped the blank lines of a.txt."""
    with tarfile.open(FORMATS / "runs-v2.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    output = run_command(
        tmp_path, "train", "train.steps=3", "checkpoint.every=1", "hydra.run.dir=mix"
    )
    assert "a.txt now gives other tokens" in output
    rows = read_metrics(tmp_path / "mix")
    assert rows[2]["lr"] == rows[1]["lr"]
    state = json.loads((tmp_path / "mix/checkpoints/step-00000003/state.json").read_text())
    assert state["config"]["checkpoint"]["keep"] == 100
    assert [5 <= source["cursor"]["slot"] <= 6 for source in state["sources"]] == [True, True]
