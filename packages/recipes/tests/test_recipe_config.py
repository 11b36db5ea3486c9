import math
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from tileweave_plan.hardware import load_hardware
from tileweave_recipes import cli
from tileweave_recipes.compose import compose, config_dir, for_hydra, load_config
from tileweave_recipes.config import TrainConfig
from tileweave_recipes.machine import devices, versions
from tileweave_recipes.machine.shell import format_override
from tileweave_recipes.planning.estimate import estimate
from tileweave_recipes.reports.records import JobRecord
from tileweave_recipes.training.loop import learning_rate
from tileweave_recipes.training.preflight import Machine, prepare


@pytest.fixture(autouse=True)
def _leave_logging_alone(monkeypatch):
    """Hydra closes every log handler, and with one of them the file that pytest captures into."""
    monkeypatch.setattr("logging.shutdown", lambda handlers: None)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("train.stpes=3", "train.stpes"),
        ("+train.stpes=3", "train.stpes"),
        ("train.steps=many", "train.steps"),
        ("train.steps=0", "train.steps=0 must be finite and positive"),
        ("train.lr=nan", "train.lr=nan"),
        ("train.dtype=bf16", "train.dtype=bf16 is not one of float32, bfloat16"),
        ("data.validation_fraction=1", "data.validation_fraction=1.0 .* below 1"),
        ("data.encoding=klingon", "data.encoding=klingon"),
        ("data.path=", "data.path is empty, as an unset shell variable"),
        ("checkpoint.resume=", "checkpoint.resume is empty"),
        ("hydra.run.dir=", "hydra.run.dir is empty"),
        ("model.pretrained=''", "model.pretrained has an empty value"),
        ("data.path=[a,'']", "data.path has an empty value"),
        ("framework=deepspeed framework.trainable=", "framework.trainable has an empty value"),
        ("data.path=[]", r"data.path=\[\] is not a path or a list"),
        ("data.path=[a,b] data.weights=[1]", "a number for each of the 2 path"),
        ("data.path=[a,b] data.weights=[1,-1]", "not negative"),
        ("data.path=[a,b] data.weights=[0,0]", "not all zero"),
        ("data.path=[a,b] data.weights=[1,nan]", "finite"),
        ("kernels=cutlass", "kernels/cutlass"),
        ("kernels.backend=cutlass", "kernels.backend=cutlass is not one of auto, stock"),
        ("kernels.fp8=e5m2", "kernels.fp8=e5m2 is not one of blockwise"),
        ("kernels=stock kernels.fp8=blockwise", "not built for backend='stock'"),
        ("kernels.transport=pigeon", "kernels.transport=pigeon"),
        ("kernels.tile_table=absent.json", "kernels.tile_table=absent.json"),
        (f"kernels.tile_table={config_dir()}/train.yaml", "the tile table .* cannot be used"),
        ("train.seed=99999999999999999999", "train.seed=9+ .* below 2"),
        ("model.head_dim=33", "model.head_dim=33 .* even"),
        ("model.latent_attention.rope_dim=7", "model.latent_attention.rope_dim=7"),
        ("layout.ep=0", "layout.ep=0"),
        ("layout.ep=3", "layout.ep=3 does not divide model.num_experts=8"),
        ("layout.tp=3", "layout.tp=3 does not divide model.num_heads=4"),
        ("layout.pp=3", "layout.pp=3 exceeds model.num_layers=2"),
        ("layout.pp=2 layout.stages=[2,0]", r"layout.stages=\[2, 0\] must be layout.pp=2 positive"),
        ("layout.stages=[1,1]", "must be layout.pp=1 positive numbers that add up to"),
        ("layout.stages=[]", "must be layout.pp=1 positive"),
        ("model.sigmoid_router.num_groups=3", "num_groups=3 does not divide model.num_experts=8"),
        ("model.sigmoid_router.num_groups=8", "groups_per_token=1 does not suit .* use 2, 8$"),
        ("model.sigmoid_router.groups_per_token=2", "does not suit .* use 1$"),
        ("model.sigmoid_router.scale=0", "model.sigmoid_router.scale=0.0 must be"),
        ("layout.ep=4 train.global_batch_size=6", "does not divide train.global_batch_size=6"),
        ("model.top_k=9", "model.top_k=9 exceeds model.num_experts=8"),
        ("model.vocab_size=100", "model.vocab_size=100 is below the 256"),
        (f"model.pretrained={config_dir()}", "is not a Hugging Face model's name or folder"),
        ("model=deepseek-v3", "optimizer state need .* GiB"),
    ],
)
def test_a_mistake_names_itself(overrides, message):
    with pytest.raises((ValueError, HydraException), match=message):
        load_config(["train.device=cpu", *overrides.split()])


def test_every_shipped_option_composes():
    options = [f"{path.parent.name}={path.stem}" for path in config_dir().glob("*/*.yaml")]
    assert len(options) > 20
    for option in options:
        # DeepSeek-V4's attention fits no other model.
        model = ["model=deepseek-v4-flash"] * (option == "attention=deepseek-v4")
        raw = compose([*model, option, "dry_run=true"])
        if raw.data.tokenizer == "bytes":  # The others download one.
            assert estimate(prepare(raw, Machine())).state_bytes > 0, option


@pytest.mark.parametrize(
    ("model", "total", "active"), [("qwen3-30b-a3b", 30.5, 3.3), ("deepseek-v3", 671, 37)]
)
def test_presets_have_their_published_sizes(model, total, active):
    sizes = estimate(load_config([f"model={model}", "dry_run=true"]))
    assert sizes.num_parameters / 1e9 == pytest.approx(total, rel=0.002)
    assert sizes.num_active_parameters / 1e9 == pytest.approx(active, rel=0.02)


@pytest.mark.parametrize(
    ("words", "sizes"),
    [
        ("model=deepseek-v3 layout.pp=8", [7, 8, 8, 8, 8, 8, 7, 7]),
        ("model=deepseek-v3 layout.pp=2", [31, 30]),
        ("model.num_layers=94 layout.pp=4", [23, 24, 24, 23]),
        ("model.num_layers=7 layout.pp=2 layout.stages=[2,5]", [2, 5]),
    ],
)
def test_stages_may_be_uneven(words, sizes):
    stages = load_config([*words.split(), "dry_run=true"]).stages
    assert list(map(len, stages)) == sizes
    assert [layer for stage in stages for layer in stage] == list(range(sum(sizes)))


def test_the_layout_fits_the_machine(monkeypatch):
    def fit(*overrides, gpus=0, ranks=None):
        monkeypatch.setattr(devices, "count_devices", lambda kind: gpus * (kind == "cuda"))
        monkeypatch.setattr(devices, "total_memory", lambda kind: 2**36)
        config = prepare(compose(overrides), Machine(ranks))
        return config.train.device, config.layout.ep, config.layout.dp

    assert fit() == ("cpu", 2, 1)
    assert fit(gpus=1) == ("cuda", 1, 1)
    assert fit(gpus=6) == ("cuda", 4, 1)
    assert fit("layout.tp=2", gpus=8) == ("cuda", 4, 1)
    assert fit("train.micro_batch_size=8", gpus=8) == ("cuda", 2, 1)
    assert fit(gpus=8, ranks=16) == ("cuda", 8, 2)
    assert fit("layout.ep=1", ranks=2) == ("cpu", 1, 2)
    with pytest.raises(ValueError, match="needs 2 ranks, and this machine has 1 cuda"):
        fit("layout.ep=2", gpus=1)
    with pytest.raises(ValueError, match="needs 2 ranks, but 3 were started"):
        fit("layout.ep=2", ranks=3)
    with pytest.raises(ValueError, match="no such device"):
        fit("train.device=cuda")


@pytest.mark.parametrize("framework", ["megatron", "deepspeed"])
def test_a_missing_framework_says_what_to_install(monkeypatch, framework):
    monkeypatch.setattr(versions, "installed_version", lambda name: None)
    with pytest.raises(ValueError, match=rf"pip install \"\.\[{framework}\]\""):
        load_config([f"framework={framework}"])


def test_a_dry_run_of_a_users_own_config(tmp_path, capsys):
    (tmp_path / "mine/model").mkdir(parents=True)
    (tmp_path / "mine/model/deep.yaml").write_text(
        "defaults: [deepseek-v3, _self_]\nnum_layers: 99"
    )
    words = ["model=deep", "--config-dir", str(tmp_path / "mine"), "layout.ep=16", "dry_run=true"]
    assert cli.main(["train", *words, f"hydra.run.dir={tmp_path}"]) == 0
    output = capsys.readouterr().out
    assert " 1,108,303," in output  # 38 more layers of 11.507 billion.
    assert "estimated memory a rank" in output
    assert not (tmp_path / "metrics.jsonl").exists()


@pytest.mark.filterwarnings("ignore:.*is left out")
@pytest.mark.parametrize("text", ["num_layers: 99", "num_layers: [99"])
def test_a_users_config_never_gives_way_to_a_shipped_one(tmp_path, capsys, text):
    shutil.copytree(config_dir(), mine := tmp_path / "mine")
    words = ["train", "model=small", f"--config-dir={mine}", "dry_run=true"]
    words.append(f"hydra.run.dir={tmp_path / 'run'}")
    assert cli.main(words) == 0
    (mine / "model/small.yaml").write_text(text)
    assert cli.main(words) == 1
    assert "small.yaml differs from Tileweave's config" in capsys.readouterr().err


NAMES = [
    "Köln.txt",
    "book (1).txt",
    "语料.txt",
    "it's a=b.txt",
    "007",
    "2024.10",
    "[old] a",
    "'tis",
]


@pytest.mark.parametrize("name", NAMES)
def test_a_file_name_needs_no_second_layer_of_quotes(tmp_path, name):
    words = [f"data.path={name}", "dry_run=true", f"hydra.run.dir={tmp_path / name}"]
    assert cli.main(["train", *words]) == 0
    assert JobRecord.read(tmp_path / name).config["data"]["path"] == name


def test_names_can_be_swept():
    [word] = for_hydra([f"data.path={','.join(NAMES[:-1])},'a,b',null"], sweeps=True)
    values = OverridesParser.create().parse_override(word).sweep_iterator()
    assert [value and value.text for value in values] == [*NAMES[:-1], "a,b", None]


def test_a_list_of_names_needs_no_quotes_either(tmp_path, monkeypatch):
    names = [*NAMES[:3], "007", "a,b", "x[1]"]
    assert compose([f"data.path=[{', '.join(names[:4])},'a,b','x[1]']"]).data.path == names
    [word] = for_hydra(["data.path=[a,b],[old] a,[c]"], sweeps=True)
    assert word == "data.path=['a','b'],'[old] a',['c']"
    monkeypatch.chdir(tmp_path)
    (tmp_path / "[draft]").touch()
    assert compose(["data.path=[draft]"]).data.path == "[draft]"


def test_a_hint_survives_the_shell_and_hydra():
    names = [*NAMES, "a,b", 'say "$HOME" `id`', "back\\slash\\", " edge ", "a;b&c*"]
    hints = " ".join(format_override("checkpoint.resume", name) for name in names)
    words = subprocess.check_output(["sh", "-c", f"printf '%s\\n' {hints}"], text=True)
    parsed = OverridesParser.create().parse_overrides(for_hydra(words.splitlines()))
    assert [override.value() for override in parsed] == names


RECIPE = "# @package _global_\ndata:\n  path: Köln.txt\n"


@pytest.mark.parametrize(
    "content",
    [
        RECIPE.encode("utf-8-sig"),
        RECIPE.replace("\n", "\r\n").encode("utf-16"),
        f"---\n{RECIPE}...\n".encode(),
        f"%YAML 1.1\n# Nightly run.\n\n---\n{RECIPE}".encode(),
    ],
    ids=["byte-order mark", "UTF-16", "document marks", "comment first"],
)
@pytest.mark.parametrize("group", ["recipe", "data"])
def test_a_config_is_read_as_editors_save_it(tmp_path, content, group):
    assert with_file(tmp_path, content, group).data.path == "Köln.txt"


def test_a_name_in_a_config_file_stays_as_it_is_written(tmp_path):
    text = b"data: {path: [2024.10, 007, null], cache_dir: no}\ncheckpoint: {dir: 1.50, keep: 3}"
    config = with_file(tmp_path, text)
    assert (config.data.path, config.data.cache_dir) == (["2024.10", "007", None], "no")
    assert (config.checkpoint.dir, config.checkpoint.keep) == ("1.50", 3)
    assert with_file(tmp_path, b"path: 2024.10", "data").data.path == "2024.10"


@pytest.mark.parametrize("framework", ["megatron", "deepspeed"])
def test_a_models_own_code_is_never_run(tmp_path, monkeypatch, framework):
    (tmp_path / "own.py").write_text(f"import os; os.mkdir('{tmp_path}/ran')")
    (tmp_path / "config.json").write_text(
        '{"model_type": "own", "auto_map": {"AutoConfig": "own.C"}}'
    )
    monkeypatch.setattr("builtins.input", lambda _: "y")
    with pytest.raises(ValueError, match="needs code of its own"):
        load_config([f"framework={framework}", f"model.pretrained={tmp_path}", "dry_run=true"])
    assert not (tmp_path / "ran").exists()


def test_a_recipe_needs_no_package_line(tmp_path):
    assert with_file(tmp_path, b"train: {steps: 7}").train.steps == 7


@pytest.mark.parametrize(
    ("content", "cause"),
    [(RECIPE.encode("cp1252"), "save it as UTF-8"), (b"data:\n\tpath: a", "line 2")],
)
def test_a_broken_recipe_is_named_with_the_cause(tmp_path, content, cause):
    with pytest.warns(match=rf"(?s)recipe/mine\.yaml.*{cause}"), pytest.raises(HydraException):
        with_file(tmp_path, content)


def with_file(folder, content, group="recipe"):
    (folder / group).mkdir()
    (folder / group / "mine.yaml").write_bytes(content)
    ConfigStore.instance().repo.get(group, {}).pop("mine.yaml", None)
    return compose([f"{group}=mine"], folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_hardware_file_is_read_as_windows_saves_it(tmp_path, encoding):
    clean = config_dir() / "hardware/cpu.toml"
    (tmp_path / "cpu.toml").write_text(clean.read_text(), encoding, newline="\r\n")
    assert load_hardware(tmp_path / "cpu.toml") == load_hardware(clean)


def test_dynamo_is_off_for_each_job_that_has_no_gpu(tmp_path, monkeypatch):
    seen = []

    def launch(*_, **__):
        seen.append(os.environ.get("TORCHDYNAMO_DISABLE"))
        return [None]

    monkeypatch.delenv("TORCHDYNAMO_DISABLE", raising=False)
    monkeypatch.setattr("tileweave_recipes.machine.launch.launch", launch)
    monkeypatch.setattr(devices, "count_devices", lambda kind: 1)
    monkeypatch.setattr(devices, "total_memory", lambda kind: 2**36)
    words = [
        "train.device=cpu,cuda,npu",
        f"data.cache_dir={tmp_path}",
        f"hydra.sweep.dir={tmp_path}",
    ]
    assert cli.main(["train", "-m", *words]) == 0
    assert seen == ["1", None, "1"]


def test_latent_attention_can_be_added_resized_and_removed():
    def sizes(*overrides):
        return load_config([*overrides, "dry_run=true"]).model.latent_attention

    assert sizes() is None
    assert sizes("model.latent_attention={query_rank:32}").query_rank == 32
    assert sizes("model=deepseek-v3", "model.latent_attention.rope_dim=32").rope_dim == 32
    assert sizes("model=deepseek-v3", "model.latent_attention=null") is None


def test_a_sweep_of_dry_runs_tabulates_memory(tmp_path):
    words = ["-m", "recipe=qwen3-30b-a3b", "layout.ep=8,16", "dry_run=true"]
    assert cli.main(["train", *words, f"hydra.sweep.dir={tmp_path}"]) == 0
    on_8, on_16 = re.findall(r"about ([\d.]+) GiB", (tmp_path / "report.txt").read_text())
    assert float(on_8) / 2 < float(on_16) < float(on_8)


def test_schedules():
    train = TrainConfig(steps=110, lr=2.0, warmup_steps=10, min_lr_ratio=0.25)
    quarter = 0.5 + 1.5 * (1 + math.sqrt(0.5)) / 2
    expected = {"constant": [2, 2], "linear": [1.625, 0.5], "cosine": [quarter, 0.5]}
    for schedule, tail in expected.items():
        rates = [learning_rate(replace(train, schedule=schedule), s) for s in (1, 10, 35, 110)]
        assert rates == pytest.approx([0.2, 2, *tail])
    assert learning_rate(replace(train, schedule="linear", decay_steps=50), 80) == 0.5


def test_help_imports_nothing_heavy():
    script = "import sys, tileweave_recipes.cli as c; c.main(['--help']); print(*sys.modules)"
    words = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"train", "doctor", "bench"} <= set(words)
    assert not {"torch", "hydra", "numpy"} & set(words)
    assert cli.main(["trian"]) == 2
