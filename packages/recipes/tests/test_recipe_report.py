import json
import shutil
from dataclasses import asdict, replace
from pathlib import Path

import pytest
from matplotlib.figure import Figure

from tileweave_recipes import cli
from tileweave_recipes.config import SigmoidRouterConfig
from tileweave_recipes.reports.jobs import load_jobs
from tileweave_recipes.reports.metrics import read_metrics
from tileweave_recipes.reports.records import JobRecord
from tileweave_recipes.training import checkpoints, checksums
from tileweave_testing.jobs import toy_config

VERSION_1 = Path(__file__).parent / "formats/job-v1"


def write_job(folder, ep, backend, speed, status="finished"):
    config = toy_config("", ep)
    config.kernels.backend = backend
    overrides = ["train.steps=5", f"layout.ep={ep}", f"kernels={backend}"]
    folder.mkdir()
    JobRecord(overrides, status, config=asdict(config)).write(folder)
    rows = [
        {"step": step, "loss": 1 / step, "tokens_per_second": rate, "peak_memory_bytes": 2**30}
        for step, rate in enumerate([1, 1, speed - 1, speed, speed + 9], 1)
    ]
    lines = "".join(json.dumps(row) + "\n" for row in rows)
    (folder / "metrics.jsonl").write_text(lines + '{"step": 6, "lo')


def test_each_job_is_compared_with_its_own_stock_twin(tmp_path, capsys):
    write_job(tmp_path / "0", 1, "auto", 300)
    write_job(tmp_path / "1", 1, "stock", 200)
    write_job(tmp_path / "2", 2, "auto", 500)
    write_job(tmp_path / "3", 2, "stock", 250)
    write_job(tmp_path / "4", 4, "auto", 400)
    write_job(tmp_path / "10", 4, "stock", 900, status="unfinished")
    assert [job.against_stock for job in load_jobs(tmp_path)] == [1.5, None, 2, None, None, None]
    assert cli.main(["report", str(tmp_path)]) == 0
    output = capsys.readouterr().out
    assert "1.50x" in output
    assert "fastest: job 2, layout.ep=2 kernels=auto" in output
    assert (tmp_path / "report.png").read_bytes().startswith(b"\x89PNG")


def test_the_picture_shows_each_layer_and_an_old_jobs_mean(tmp_path, monkeypatch):
    """The new job has a dense layer, and two that have collapsed onto different experts."""
    for name in ("new", "old"):
        shutil.copytree(VERSION_1, tmp_path / name)
    shutil.copy(VERSION_1.with_name("metrics-v2.jsonl"), tmp_path / "new/metrics.jsonl")
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    assert cli.main(["report", str(tmp_path)]) == 0
    new, old = (image.get_array().tolist() for axes in figures[0].axes for image in axes.images)
    assert new == [[None, None], [2, 0], [0, 2]]
    assert old == [[8 * share for share in read_metrics(VERSION_1)[-1]["expert_load"]]]


def test_a_job_whose_resume_was_refused_is_still_drawn(tmp_path):
    write_job(tmp_path / "0", 1, "auto", 300)
    JobRecord([], "refused", "a reason").write(tmp_path / "0")
    assert cli.main(["report", str(tmp_path)]) == 0
    assert (tmp_path / "report.png").exists()


def test_names_stay_text_in_the_table_and_picture(tmp_path, capsys):
    for number, name in enumerate(["price_$5_to_$10.txt", "a\tb\udce9.txt"]):
        write_job(folder := tmp_path / f"_${number}_$", 1, "auto", 300)
        replace(JobRecord.read(folder), overrides=[f"data.path={name}"]).write(folder)
    assert cli.main(["report", str(tmp_path)]) == 0
    output = capsys.readouterr().out
    assert "data.path=price_$5_to_$10.txt " in output
    assert r"data.path=a\tb\udce9.txt " in output


@pytest.mark.parametrize(
    "save",
    [
        lambda text: f"\n{text}".replace("\n", "\n \n").encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.rstrip().encode(),
    ],
    ids=["blank lines", "byte-order mark", "UTF-16", "no last newline"],
)
def test_records_are_read_as_editors_save_them(tmp_path, save):
    job = Path(shutil.copytree(VERSION_1, tmp_path / "job"))
    for path in job.rglob("*.json*"):
        path.write_bytes(save(path.read_text()))
    assert load_jobs(job) == load_jobs(VERSION_1)
    assert checkpoints.read_state(checkpoints.find_start(toy_config(""), job)).step == 2


@pytest.mark.parametrize("line", ['{"step": 1, "lo', "[]", '{"step": 1}'])
def test_a_broken_row_is_named(tmp_path, line):
    (tmp_path / "metrics.jsonl").write_text(f"\n{line}\n")
    with pytest.raises(ValueError, match=r"metrics\.jsonl, line 2: "):
        read_metrics(tmp_path)


def test_a_folder_without_jobs_is_an_error(tmp_path, capsys):
    assert cli.main(["report", str(tmp_path / "absent")]) == 1
    (tmp_path / "job.json").write_text("[]")
    assert cli.main(["report", str(tmp_path)]) == 1
    assert "is not a Tileweave job record" in capsys.readouterr().err


def test_files_of_version_1_are_still_read(tmp_path):
    job = shutil.copytree(VERSION_1, tmp_path / "job")
    assert cli.main(["report", str(job)]) == 0
    assert JobRecord.read(job).status == "finished"
    assert [row["step"] for row in read_metrics(job)] == [1, 2]
    start = checkpoints.find_start(toy_config(""), job)
    assert checkpoints.read_state(start).position == 32
    config = toy_config("")
    config.model.sigmoid_router = SigmoidRouterConfig()
    with pytest.raises(ValueError, match=r"another model: model\.sigmoid_router was None"):
        checkpoints.find_start(config, job)


def test_files_of_version_2_and_checksums_are_read():
    job = VERSION_1.with_name("job-v2")
    assert JobRecord.read(job).settings_since == 1
    assert checksums.find_damage(job / "checkpoints/step-00000002") is None
    state = checkpoints.read_state(job.with_name("state-v2"))
    assert state.config["model"]["sigmoid_router"]["scale"] == 2.5
