"""`tileweave layouts`."""

import re
import shlex
from dataclasses import replace

import pytest

from tileweave_plan.moe import CollectiveMoe, MoeSpec, plan_collective_moe
from tileweave_plan.simulate import simulate
from tileweave_recipes import cli
from tileweave_recipes.compose import config_dir, find_hardware, load_config
from tileweave_recipes.planning.estimate import estimate, format_bytes
from tileweave_recipes.planning.placement import place
from tileweave_recipes.planning.step_time import step_time
from tileweave_testing.jobs import run_command

H100 = find_hardware("h100-sxm")
QWEN = "recipe=qwen3-30b-a3b train.device=cuda dry_run=true"


def layouts(capsys, words):
    """The table's rows, and the words after `tileweave train`."""
    assert cli.main(["layouts", *shlex.split(words)]) == 0
    _, table, ending = capsys.readouterr().out.split("\n\n")
    header, *rows = (re.split(r"\s\s+", line.strip()) for line in table.splitlines())
    command = shlex.split(ending.splitlines()[-1])
    assert command[:2] == ["tileweave", "train"]
    return [dict(zip(header, row, strict=True)) for row in rows], command[2:]


def job(words):
    return load_config(words.split())


def test_the_last_line_trains_the_first_row(capsys):
    rows, words = layouts(capsys, "model=deepseek-v3 --devices 1024 --top 999")
    config = load_config([*words, "dry_run=true"])
    assert (config.layout.num_ranks, config.train.dtype) == (1024, "bfloat16")
    assert config.layout.sizes == {key: int(rows[0][key]) for key in config.layout.sizes}
    assert rows[0]["memory"] == format_bytes(estimate(config).total_bytes)
    fitting = [row for row in rows if "too much" not in row["of device"]]
    assert 0 < len(fitting) < len(rows)
    assert rows[: len(fitting)] == fitting
    assert max(int(row["of device"][:-1]) for row in fitting) <= 90
    times = [float(row["step s"]) for row in fitting]
    assert times == sorted(times)
    for row in rows:
        crosses = int(row["ep"]) > 1 and int(row["ep"]) * int(row["tp"]) > 8
        assert row["experts cross hosts"] == ("yes" if crosses else "no")
        assert row["transport"] == (
            "megatron" if crosses else "none" if row["ep"] == "1" else "push"
        )


@pytest.mark.parametrize(
    ("words", "kept"),
    [
        ("layout.ep=16 train.recompute=true", {"ep": "16", "recompute": "yes"}),
        ("layout=ep8 train.micro_batch_size=2", {"ep": "8", "pp": "1", "micro-batch": "2"}),
        ("layout.stages=[11,13,13,11] layout.dp=2", {"pp": "4", "dp": "2"}),
        ("framework=deepspeed kernels=stock layout.ep=64", {"transport": "deepspeed"}),
        ("framework.dispatch=tileweave layout.ep=16", {"transport": "collective"}),
        ("kernels.transport=pull", {"experts cross hosts": "no"}),
    ],
)
def test_what_the_user_names_is_kept(capsys, words, kept):
    rows, command = layouts(capsys, f"recipe=qwen3-30b-a3b --devices 64 --top 999 {words}")
    assert all(kept.items() <= row.items() for row in rows)
    assert load_config([*command, "dry_run=true"]).layout.num_ranks == 64


def test_the_batch_grows_only_if_it_must(capsys):
    assert "global_batch" not in str(layouts(capsys, "model=qwen3-30b-a3b --devices 24")[1])
    config = load_config([*layouts(capsys, "--devices 7")[1], "dry_run=true"])
    assert (config.layout.dp, config.train.global_batch_size) == (7, 21)


def test_the_moe_time_is_the_simulators_with_tp_ranks_between_the_experts():
    config = job(f"{QWEN} layout.ep=8 layout.tp=2 layout.pp=2")
    spec = CollectiveMoe.of(MoeSpec(4096, 2048, 384, 16, 8), 8)
    forward, backward = (
        simulate(plan_collective_moe(spec, direction), replace(H100, ranks_per_host=4)).seconds
        for direction in ("forward", "backward")
    )
    time = step_time(config, H100)
    assert time.moe_seconds == pytest.approx(64 * 24 * (2 * forward + backward))
    assert time.moe_seconds > step_time(config, replace(H100, ranks_per_host=16)).moe_seconds


def test_on_instant_links_a_step_takes_its_matmuls_and_its_bubble():
    rates = ("memory", "link", "network")
    ideal = replace(H100, **{f"{name}_bytes_per_second": 1e30 for name in rates}, launch_seconds=0)
    words = f"{QWEN} train.seq_length=1024 model.vocab_size=256 train.recompute=false layout.ep=8"
    config = job(words)
    matmuls = 6 * estimate(config).num_active_parameters * 512 * 1024 / (8 * 989e12)
    whole = step_time(config, ideal).seconds
    assert matmuls < whole < 1.2 * matmuls  # Attention is the rest.
    staged = step_time(job(f"{words} layout.pp=4"), ideal).seconds
    assert staged == pytest.approx(whole / 4 * (64 + 3) / 64, rel=0.02)


def test_groups_that_do_not_fill_hosts_evenly_cross_them():
    config = job(f"{QWEN} layout.ep=4 layout.dp=4")
    crosses = [place(config, size).crosses_hosts for size in (0, 2, 4, 6, 8, 18)]
    assert crosses == [False, True, False, True, False, False]


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("model=deepseek-v3 --devices 8", "no layout fits: the smallest needs"),
        ("--devices 6 layout.ep=4", "with layout.ep=4, ep x tp x pp x dp is never 6"),
        ("--devices 7 train.global_batch_size=16", "does not divide train.global_batch_size=16"),
        ("--devices 2 model.top_k=9", "model.top_k=9 exceeds"),
        ("--devices 2 model.topk=2", "model.topk"),
        ("--devices 2 layout.ep=1,2", "layout.ep=1,2"),
        ("--devices 2 train.device=cpu", "name another --hardware"),
        ("--devices 2 --hardware a100", "none of"),
        ("--devices 2 --hardware packages/plan/tests/formats/hardware_v2.toml", "add memory_bytes"),
    ],
)
def test_a_mistake_names_itself(capsys, monkeypatch, words, complaint):
    monkeypatch.chdir(config_dir().parent)
    assert cli.main(["layouts", *words.split()]) == 1
    output = capsys.readouterr()
    assert complaint in output.err
    assert "tileweave train" not in output.out


@pytest.mark.full
def test_the_best_layout_on_cpus_trains(tmp_path, capsys):
    _, words = layouts(capsys, "--devices 2 --hardware cpu train.steps=2")
    assert "on 2 cpu rank(s)" in run_command(tmp_path, "train", *words)
