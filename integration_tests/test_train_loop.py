"""The shared loop on two real ranks: metrics, resume and its guards."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tileweave_recipes import trainers
from tileweave_recipes.config import CheckpointConfig
from tileweave_recipes.reports.metrics import read_metrics
from tileweave_recipes.training import checkpoints, loop
from tileweave_testing import toy_framework
from tileweave_testing.jobs import toy_config, trace
from tileweave_testing.ranks import run_ranks


def _train_all(rank, root, config):
    trainers.BUILT_IN["toy"] = f"{toy_framework.__name__}:Toy"

    def run(name, *, framework=config.framework, saving=None, **train):
        changed = replace(config, framework=framework, train=replace(config.train, **train))
        loop.train(replace(changed, checkpoint=CheckpointConfig(**saving or {})), root / name)

    run("whole", saving={"every": 2, "keep": 3}, tensorboard=True)
    run("moved", saving={"resume": str(root / "whole/checkpoints/step-00000006")})
    # A job that was lost at step 7 carries on from its checkpoint of step 4.
    with pytest.raises(FloatingPointError, match="the loss is nan at step 7"):
        run("again", saving={"every": 4}, framework=toy_framework.ToySettings(nan_at_call=7))
    saved = [path.name for path in (root / "again/checkpoints").iterdir()]
    run("again")
    run("again")
    run("unvalidated", validate_every=0, saving={"at_end": False})
    return saved


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    config = toy_config(root, ep=2, steps=10, schedule="cosine", warmup_steps=2, validate_every=4)
    saved, _ = run_ranks(2, _train_all, root, config)
    return root, config, saved


def test_each_step_is_recorded(runs):
    rows = read_metrics(runs[0] / "whole")
    assert [row["step"] for row in rows] == list(range(1, 11))
    assert [row["step"] for row in rows if "validation_loss" in row] == [4, 8, 10]
    assert rows[-1]["validation_loss"] < rows[3]["validation_loss"]
    for row in rows:
        assert min(row["grad_norm"], row["tokens_per_second"], row["peak_memory_bytes"]) > 0
        assert sum(row["expert_load"]) == pytest.approx(1, abs=1e-3)
        assert row["expert_imbalance"] == pytest.approx(8 * max(row["expert_load"]), abs=1e-3)
    board = EventAccumulator(str(runs[0] / "whole/tensorboard")).Reload()
    assert [e.value for e in board.Scalars("loss")] == pytest.approx([r["loss"] for r in rows])


def test_a_resumed_run_equals_an_unbroken_one(runs):
    whole, moved, again, unvalidated = (
        trace(read_metrics(runs[0] / name)) for name in ("whole", "moved", "again", "unvalidated")
    )
    assert moved == whole[6:]
    assert again == whole
    assert unvalidated == whole


def test_only_the_newest_finite_checkpoints_are_kept(runs):
    root, _, saved_before_nan = runs
    kept = sorted(path.name for path in (root / "whole/checkpoints").iterdir())
    assert kept == ["step-00000006", "step-00000008", "step-00000010"]
    assert saved_before_nan == ["step-00000004"]
    assert not (root / "unvalidated/checkpoints").exists()


def test_a_wrong_resume_is_refused(runs, tmp_path):
    root, config, _ = runs

    def start(resume, folder=tmp_path, **model):
        changed = replace(config, model=replace(config.model, **model))
        changed.checkpoint = CheckpointConfig(resume=str(resume))
        return checkpoints.find_start(changed, folder)

    newest = root / "whole/checkpoints/step-00000010"
    assert start(root / "whole") == start(newest.parent) == start(newest, root / "whole") == newest
    with pytest.raises(ValueError, match=r"model\.mhc was classic and is now shifted"):
        start(newest, mhc="shifted")
    with pytest.raises(ValueError, match="no complete checkpoint"):
        start(root / "unvalidated")
    with pytest.raises(ValueError, match="would mix two runs"):
        start(newest, root / "again")

    copy = Path(shutil.copytree(newest, tmp_path / "copy"))
    for text, message in ((json.dumps({"version": 9}), "format version 9"), ("{", "damaged")):
        (copy / "state.json").write_text(text)
        with pytest.raises(ValueError, match=message):
            start(copy)
