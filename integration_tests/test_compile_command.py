"""`tileweave compile` covers what real trainers go on to launch."""

import sys
from pathlib import Path

import pytest

from tileweave_recipes import cli
from tileweave_testing.jobs import run_command
from tileweave_testing.transformers_cases import tiny_model

JOBS = [
    "layout.ep=1 layout.dp=2 train.dtype=bfloat16",
    "layout.ep=2 kernels.transport=push model.mhc=shifted",
    "framework=deepspeed layout.ep=2 kernels.transport=collective",
]
MORE_JOBS = [
    "layout.ep=2 framework.dispatch=megatron train.dtype=bfloat16",
    "layout.ep=1 layout.tp=2 train.dtype=float16 train.recompute=true model.swiglu_limit=10",
    "layout.ep=1 layout.pp=2 model.mhc=shifted train.dtype=bfloat16",
    "layout.ep=2 kernels.transport=collective train.dtype=bfloat16 model.num_experts=18",
    "framework=deepspeed layout.ep=1 layout.tp=2 train.dtype=bfloat16",
    "framework=deepspeed layout.ep=2 kernels.transport=pull model.num_experts=2",
    "framework=deepspeed layout.ep=2 framework.autoep=true model.mhc=shifted",
    "framework=deepspeed layout.ep=1 layout.dp=2 model.pretrained=./moe framework.lora_rank=4",
]


@pytest.mark.full
@pytest.mark.parametrize("jobs", [JOBS, MORE_JOBS])
def test_a_step_launches_only_what_was_rehearsed(tmp_path, monkeypatch, jobs):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    tiny_model("mixtral").save_pretrained(tmp_path / "moe")
    script = f"from tileweave_testing.launch_coverage import check; check({jobs})"
    run_command(tmp_path, "-c", script, program=[sys.executable])


@pytest.mark.full
def test_it_fills_the_cache_without_a_gpu(tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "kernels"))
    (tmp_path / "mine/model").mkdir(parents=True)
    (tmp_path / "mine/model/plain.yaml").write_text("defaults: [tiny, _self_]\nmhc: none")
    words = ["model=plain", "--config-dir=mine", "layout.ep=1", "train.dtype=bfloat16"]
    output = run_command(tmp_path, "compile", "--arch=80", *words)
    assert f" {len(list(tmp_path.glob('kernels/*/*.cubin')))} kernels in" in output
    assert all(".target sm_80" in ptx.read_text() for ptx in tmp_path.glob("kernels/*/*.ptx"))


@pytest.mark.parametrize("words", ["kernels=native", "train.device=cpu"])
def test_a_job_on_the_cpu_gets_the_native_kernels(capsys, words):
    assert cli.main(["compile", words]) == 0
    assert Path(capsys.readouterr().out.removeprefix("native kernels: ").strip()).is_file()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("kernels=stock", "launches no Triton kernel"),
        ("--arch=70", "--arch 70 is not one of 80"),
        ("layout.ep=3", "does not divide"),
        ("train.stpes=1", "train.stpes"),
        ("--config-dir=absent", "absent is not a folder"),
    ],
)
def test_a_mistake_names_itself(capsys, words, message):
    assert cli.main(["compile", words]) == 1
    assert message in capsys.readouterr().err
