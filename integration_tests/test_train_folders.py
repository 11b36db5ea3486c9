"""What a job's folder holds can be trusted: after other jobs, damage and a full disk."""

import re
import shlex
import shutil
import subprocess

import pytest

from tileweave_recipes.reports.jobs import load_jobs
from tileweave_recipes.reports.metrics import read_metrics
from tileweave_recipes.reports.records import JobRecord
from tileweave_testing.jobs import TILEWEAVE, TOY, Session, run_command, trace

TRAIN = ("train", *TOY, "layout.ep=1", "train.steps=4", "train.validate_every=0")


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    with Session(tmp_path_factory.mktemp("session")) as session:
        yield session


@pytest.fixture(scope="module")
def original(session, tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    session.run(*TRAIN, "checkpoint.every=2", f"hydra.run.dir={folder}")
    return folder


@pytest.fixture
def finished(original, tmp_path):
    """A job of four steps, with checkpoints of steps 2 and 4."""
    return shutil.copytree(original, tmp_path / "my run (1)")


def contents(folder, but=()):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name not in but)
    return {path.relative_to(folder): path.read_bytes() for path in files}


@pytest.mark.full
def test_a_sweep_that_grows_keeps_each_jobs_folder(session, tmp_path):
    sweep = [*TRAIN, "train.lr=0.0,0.01", f"hydra.sweep.dir={tmp_path}", "-m"]
    session.run(*sweep, "kernels=auto")
    before = [contents(tmp_path / job, but=["train.log"]) for job in "01"]
    session.run(*sweep, "kernels=auto,stock")
    assert [contents(tmp_path / job, but=["train.log"]) for job in "01"] == before
    jobs = {job.label: trace(job.rows) for job in load_jobs(tmp_path)}
    assert len(jobs) == 4
    for rate in ("0.0", "0.01"):
        assert jobs[f"train.lr={rate} kernels=auto"] == jobs[f"train.lr={rate} kernels=stock"]
    assert jobs["train.lr=0.0 kernels=stock"] != jobs["train.lr=0.01 kernels=stock"]

    session.run(*sweep, "kernels=stock", "train.steps=5")
    assert [len(job.rows) for job in load_jobs(tmp_path)] == [4, 4, 5, 5]
    output = session.run(*sweep, "kernels=stock", "hydra.sweep.subdir=0", code=1)
    assert "holds another job" in output
    assert contents(tmp_path / "0", but=["train.log"]) == before[0]


@pytest.mark.parametrize(
    ("words", "code"), [("dry_run=true", 0), ("layout.ep=3", 1), ("model.top_k=1", 1)]
)
def test_a_job_that_does_not_start_touches_nothing(session, finished, words, code):
    before = contents(finished)
    session.run(*TRAIN, words, f"hydra.run.dir={finished}", code=code)
    assert contents(finished) == before


def test_a_job_with_no_step_left_does_not_relabel_the_results(session, finished):
    before = contents(finished, but=["train.log"])
    output = session.run(*TRAIN, "train.lr=0.5", f"hydra.run.dir={finished}")
    assert "already reached" in output
    assert "is now" not in output
    assert contents(finished, but=["train.log"]) == before


def test_results_are_kept_when_other_settings_take_over(session, finished, original):
    session.run(*TRAIN, "train.lr=0.5", "train.steps=6", f"hydra.run.dir={finished}")
    assert trace(read_metrics(finished))[:4] == trace(read_metrics(original))
    assert JobRecord.read(finished / "earlier/1") == JobRecord.read(original)
    [job] = load_jobs(finished)
    assert [row["step"] for row in job.own_rows] == [5, 6]

    # This one starts from another job's checkpoint, so the folder's steps 1 and 2 are not its own.
    shutil.rmtree(finished / "checkpoints")
    resume = f"checkpoint.resume={original}/checkpoints/step-00000002"
    session.run(*TRAIN, resume, f"hydra.run.dir={finished}")
    assert trace(read_metrics(finished)) == trace(read_metrics(original))[2:]
    assert load_jobs(finished / "earlier/2") == [job]


def zero_a_block(path):
    with path.open("r+b") as stream:
        stream.seek(path.stat().st_size // 2)
        stream.write(bytes(4096))


def truncate(path):
    path.write_bytes(path.read_bytes()[:100])


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("toy/model.pt", zero_a_block),
        ("toy/optimizer.pt", truncate),
        ("rng-0.pt", lambda path: path.unlink()),
        ("state.json", truncate),
        ("checksums.json", truncate),
    ],
)
def test_damage_is_named_with_the_way_out(session, finished, name, damage):
    damage(path := finished / "checkpoints/step-00000004" / name)
    before = contents(finished, but=["train.log", "traceback.txt"])
    output = session.run(*TRAIN, "train.steps=6", f"hydra.run.dir={finished}", code=1)
    assert str(path) in output
    assert "step-00000002 is whole; to go on from it, move step-00000004 out of" in output
    assert contents(finished, but=["train.log", "traceback.txt"]) == before


def test_the_way_out_of_a_damaged_checkpoint_works(session, finished, tmp_path):
    zero_a_block(finished / "checkpoints/step-00000004/toy/model.pt")
    words = [*TRAIN, "layout.ep=2", f"hydra.run.dir={tmp_path}/new"]
    output = session.run(*words, f"checkpoint.resume={finished}", code=1)
    hint = shlex.split(re.search("repeat the command with (.*)", output)[1])
    assert "resuming after step 2" in session.run(*words, *hint)


def test_a_checkpoint_without_checksums_resumes_or_is_named(session, finished, original):
    shutil.rmtree(finished / "checkpoints/step-00000004")
    (finished / "checkpoints/step-00000002/checksums.json").unlink()
    session.run(*TRAIN, f"hydra.run.dir={finished}")
    assert trace(read_metrics(finished)) == trace(read_metrics(original))
    assert not (finished / "earlier").exists()

    (finished / "checkpoints/step-00000004/checksums.json").unlink()
    truncate(finished / "checkpoints/step-00000004/toy/model.pt")
    output = session.run(*TRAIN, "train.steps=6", f"hydra.run.dir={finished}", code=1)
    assert f"cannot load {finished}/checkpoints/step-00000004: " in output


def test_a_corpus_may_hold_the_jobs_own_outputs(session, tmp_path):
    (tmp_path / "a.txt").write_text(text := "word " * 999 + "\n")
    (tmp_path / "outputs/plan").mkdir(parents=True)
    (tmp_path / "outputs/plan/tasks.bin").write_bytes(bytes(8))
    words = [*TRAIN, f"data.path={tmp_path}", f"data.cache_dir={tmp_path}/cache"]
    for more in (
        ["-m", f"hydra.sweep.dir={tmp_path}/sweep", f"checkpoint.dir={tmp_path}/saved"],
        [f"hydra.run.dir={tmp_path}"],
    ):
        assert f" {len(text):,} tokens of" in session.run(*words, *more)

    (tmp_path / "report.txt").write_text("more\n")
    words += ["train.steps=5", f"hydra.run.dir={tmp_path}"]
    assert "has changed since this checkpoint" in session.run(*words, code=1)
    output = session.run(*words, "data.accept_changes=true")
    assert f" {len(text) + 5:,} tokens of" in output


@pytest.mark.full
@pytest.mark.parametrize(
    ("framework", "size"),
    [
        ("toy", "96k"),
        ("megatron", "6m"),
        ("deepspeed", "6m"),
    ],
)
def test_a_full_disk_is_named(tmp_path, framework, size):
    mounted = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = f"mkdir -p disk && mount -t tmpfs -o size={size} none disk"
    if not shutil.which("unshare") or subprocess.run([*mounted, mount], cwd=tmp_path).returncode:
        pytest.skip("a user cannot mount a small file system here")
    words = [*TRAIN, f"framework={framework}", "layout.ep=2", "train.steps=1", "hydra.run.dir=disk"]
    words.remove("framework=toy")
    script = f"{mount} && {shlex.join([*TILEWEAVE, *words])}; s=$?; cp -r disk kept; exit $s"
    output = run_command(tmp_path, script, program=mounted, code=1)
    cause = "step-00000001: No space left on device"
    assert cause in output
    assert cause in JobRecord.read(tmp_path / "kept").reason
    assert cause in (tmp_path / "kept/traceback.txt").read_text()
    assert not list((tmp_path / "kept/checkpoints").iterdir())
