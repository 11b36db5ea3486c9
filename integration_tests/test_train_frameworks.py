"""The manual's main jobs as a user types them, on real Megatron-Core and DeepSpeed."""

import signal

import pytest

from tileweave_recipes.reports.jobs import load_jobs
from tileweave_recipes.reports.metrics import read_metrics
from tileweave_testing.jobs import Command, Session, assert_all_end, run_command, trace


def test_the_default_job_learns_english(tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    output = run_command(tmp_path, "train")
    [folder] = tmp_path.glob("outputs/*/*")
    rows = read_metrics(folder)
    assert rows[0]["loss"] > 5
    assert max(rows[-1]["loss"], rows[-1]["validation_loss"]) < 3
    assert "backend 'auto' chose" in output


@pytest.mark.full
@pytest.mark.parametrize("framework", ["megatron", "deepspeed"])
def test_an_interrupted_job_resumes_to_the_bit(tmp_path, framework):
    words = ["train", f"framework={framework}", "train.device=cpu", "train.global_batch_size=2"]
    with Command(tmp_path, *words, "train.steps=1000000", "hydra.run.dir=broken") as command:
        command.wait_until(lambda: read_metrics(tmp_path / "broken"))
        processes = command.descendants()
        command.process.send_signal(signal.SIGTERM)
        command.finish(128 + signal.SIGTERM)
    assert_all_end(processes)
    done = len(read_metrics(tmp_path / "broken"))
    both = ["-m", "checkpoint.resume=null,broken", "hydra.sweep.dir=both"]
    run_command(tmp_path, *words, f"train.steps={done + 3}", *both)
    whole, resumed = (trace(read_metrics(tmp_path / "both" / job)) for job in "01")
    assert trace(read_metrics(tmp_path / "broken")) + resumed == whole


@pytest.mark.full
def test_a_sweep_over_frameworks_layouts_and_kernels(tmp_path):
    words = ["framework=megatron,deepspeed", "layout.ep=1,2", "layout.tp=1,2", "kernels=auto,stock"]
    words += ["recipe=compare", "train.steps=3", "train.global_batch_size=4", "train.device=cpu"]
    run_command(tmp_path, "train", "-m", *words, "hydra.sweep.dir=.", timeout=550)
    jobs = load_jobs(tmp_path)
    assert len(jobs) == 16
    for ours, stock in zip(jobs[::2], jobs[1::2], strict=True):
        assert ours.series("loss") == pytest.approx(stock.series("loss"), abs=1e-4), ours.label
        assert ours.against_stock > 0


@pytest.mark.full
@pytest.mark.parametrize("framework", ["megatron", "deepspeed"])
def test_a_job_can_resume_in_fp8(tmp_path, framework):
    words = ["train", f"framework={framework}", "train.device=cpu", "train.global_batch_size=2"]
    words += ["layout.ep=1", "train.validate_every=0", "train.tensorboard=false"]
    with Session(tmp_path) as session:
        session.run(*words, "train.steps=1", "hydra.run.dir=first")
        both = ["-m", "kernels.fp8=null,blockwise", "checkpoint.resume=first", "hydra.sweep.dir=."]
        assert "for checking and not for speed" in session.run(*words, "train.steps=3", *both)
    plain, fp8 = ([row["loss"] for row in read_metrics(tmp_path / job)] for job in "01")
    assert len(fp8) == 2
    assert fp8 != plain
    assert fp8 == pytest.approx(plain, rel=1e-3)
