"""`tileweave evaluate`, `sample` and `export` on mistakes, damaged checkpoints and kills."""

import json
import os
import pickle
import re
import shutil
from pathlib import Path

import pytest
import torch

from tileweave_recipes import cli
from tileweave_testing.jobs import Session
from tileweave_testing.trained_runs import (
    DEEPSPEED,
    MEGATRON,
    SMALL,
    train,
)
from tileweave_testing.transformers_cases import tiny_model

pytestmark = pytest.mark.usefixtures("own_cache")


def edit_state(run, change):
    [path] = run.glob("checkpoints/*/state.json")
    state = json.loads(path.read_text())
    change(state["config"])
    path.write_text(json.dumps(state))


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("evaluate absent", "absent is not a folder"),
        ("sample m/checkpoints/step-00000060/megatron", "there is no complete checkpoint"),
        ("evaluate .", "not one job's folder; name one, such as .*/m$"),
        ("evaluate m model.top_k=1", "model.top_k cannot be set"),
        ("evaluate m data.pth=a", "data.pth"),
        ("evaluate m data.path=absent", "data.path=absent"),
        ("evaluate m layout.ep=3", "layout.ep=3 does not divide"),
        ("evaluate m data.validation_fraction=0", "held out no data"),
        ("sample m --chat", "has no chat template"),
        ("sample m --prompt \udcff", "--prompt holds .* bytes that do not decode"),
        ("export m d", "d exists, and is not an empty folder"),
    ],
)
def test_a_mistake_names_itself(released, monkeypatch, capsys, words, complaint):
    monkeypatch.chdir(released)
    assert cli.main(words.split()) == 1
    assert re.search(complaint, capsys.readouterr().err, re.MULTILINE)


def test_a_run_that_cannot_be_exported_leaves_no_folder(released, capsys):
    def refusal(name):
        assert cli.main(["export", str(released / name), str(released / "model")]) == 1
        assert sorted(path.name for path in released.iterdir()) == ["d", "m"]
        return capsys.readouterr().err

    next(released.glob("d/**/layer_0_expert_1_mp_rank_01*")).write_bytes(b"PK")
    assert "layer_0_expert_1_mp_rank_01_model_states.pt is missing or damaged" in refusal("d")
    next(released.glob("m/**/__0_0.distcp")).unlink()
    assert "__0_0.distcp" in refusal("m")
    tokens = Path(__file__).parents[1] / "packages/recipes/tests/formats/tokens"
    edit_state(released / "m", lambda config: config["data"].update(path=str(tokens)))
    assert "name their tokenizer" in refusal("m")
    edit_state(released / "m", lambda config: config.pop("train"))
    assert "is damaged: its state.json lacks 'train'" in refusal("m")


@pytest.mark.full
def test_damage_is_named_with_an_older_checkpoint(tmp_path, capsys):
    tiny_model("mixtral").save_pretrained(tmp_path / "source")
    train(tmp_path, {"run": f"{DEEPSPEED} model.pretrained={tmp_path}/source checkpoint.every=2"})
    saved = tmp_path / "run/checkpoints/step-00000003/deepspeed/huggingface"
    with (saved / "model.safetensors").open("r+b") as stream:
        stream.seek(20000)
        stream.write(bytes(4096))
    for words in (["evaluate"], ["sample"], ["export", str(tmp_path / "model")]):
        assert cli.main([words[0], str(tmp_path / "run"), *words[1:]]) == 1
        message = r"model\.safetensors does not match .* name \S+/step-00000002$"
        assert re.search(message, capsys.readouterr().err)
    saved.rename(tmp_path / "moved")
    assert cli.main(["evaluate", str(tmp_path / "run")]) == 1
    assert "if it was moved, put it back" in capsys.readouterr().err


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_an_export_runs_no_pickle_and_says_that_checksums_are_missing(released, capsys, caplog):
    trap = MakesFolder(released / "ran")
    torch.save(trap, next(released.glob("d/**/mp_rank_00_model_states.pt")))
    next(released.glob("m/**/.metadata")).write_bytes(pickle.dumps(trap))
    for name in "dm":
        assert cli.main(["export", str(released / name), str(released / "model")]) == 1
        assert "a pickle in it calls posix.mkdir" in capsys.readouterr().err
    assert "has no checksums.json" in caplog.text
    assert not (released / "ran").exists()


def _plant_in_distributed_checkpoint(folder, trap):
    """In place of each object that is no tensor."""
    index = pickle.loads((folder / ".metadata").read_bytes())
    torch.save(trap, planted := folder / "planted.distcp")
    for key, place in index.storage_data.items():
        if not hasattr(index.state_dict_metadata[key.fqn], "size"):
            place.relative_path, place.offset, place.length = (
                planted.name,
                0,
                planted.stat().st_size,
            )
    (folder / ".metadata").write_bytes(pickle.dumps(index))


@pytest.mark.full
@pytest.mark.parametrize("framework", [MEGATRON, DEEPSPEED])
def test_no_command_runs_a_checkpoints_pickle(tmp_path, framework):
    words, trap = f"{SMALL} {framework} layout.ep=1".split(), MakesFolder(tmp_path / "ran")
    with Session(tmp_path) as session:
        session.run("train", *words, "hydra.run.dir=run")
        [saved] = tmp_path.glob("run/checkpoints/*")
        (saved / "checksums.json").unlink()
        if framework == MEGATRON:
            _plant_in_distributed_checkpoint(saved / "megatron", trap)
        for path in saved.glob("deepspeed/*/*_states.pt"):
            torch.save(trap, path)
        resume = ["train", *words, "train.steps=4", "hydra.run.dir=run"]
        for command in (["evaluate", "run"], ["sample", "run"], resume):
            output = session.run(*command, code=1)
            assert "a pickle in it calls posix.mkdir" in output, command
            assert "has no checksums.json" in output
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("moves_done", [0, 2])
def test_a_killed_export_can_be_repeated(released, monkeypatch, moves_done):
    """A copy of the folder at some moment is what a SIGKILL at that moment leaves."""
    rename, moves = Path.rename, []

    def copy_once(path, target):
        if len(moves) == moves_done:
            shutil.copytree(released / "whole", released / "killed")
        moves.append(path)
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", copy_once)
    words = ["export", str(released / "d")]
    assert cli.main([*words, str(released / "whole")]) == 0
    (notes := released / "killed/notes.txt").touch()
    assert cli.main([*words, str(released / "killed")]) == 1
    notes.unlink()
    assert cli.main([*words, str(released / "killed")]) == 0
    assert sorted(os.listdir(released / "killed")) == sorted(os.listdir(released / "whole"))
    assert cli.main([*words, str(released / "killed")]) == 1
