"""`tileweave bench mhc` reports every contender, and its peers compute the same boundary."""

import gc
import json
import weakref

import pytest
import torch

from tileweave_bench.harness.comparison import Comparison
from tileweave_bench.mhc import command
from tileweave_bench.mhc import peers as mhc_peers
from tileweave_bench.mhc import problems as mhc
from tileweave_bench.mhc.problems import MhcCheck
from tileweave_recipes.cli import main

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def small_copy(monkeypatch):
    monkeypatch.setitem(command._COPY_BYTES, "cpu", 1 << 16)


def run(folder, arguments):
    options = (
        f"--device cpu --dtype bfloat16 --shape 8x32 --forms shifted --rounds 1 {arguments} --out"
    )
    status = main(["bench", "mhc", *options.split(), str(folder)])
    return status, json.loads((folder / "mhc.json").read_text())


def test_a_small_run(tmp_path, capsys):
    status, report = run(tmp_path, "--peers liger --profile")
    ours, floor, liger, *_ = report["results"]
    figures = ours["figures"]
    assert status == 0
    assert figures["of_floor"] == floor["figures"]["step_ms"] / figures["step_ms"]
    assert figures["kept_bytes_a_token"] == 104
    assert figures["error"] < 1e-2
    assert liger["note"].startswith("not run")
    assert "Self CPU" in capsys.readouterr().out
    assert not torch.backends.cuda.matmul.allow_tf32


def test_peers_on_a_cpu_keep_their_plain_fp32_matmuls(tmp_path, monkeypatch):
    def peer(inputs):
        assert torch.get_float32_matmul_precision() == "highest"
        return mhc_peers.tileweave(inputs)

    monkeypatch.setitem(mhc_peers.PEERS, "liger", peer)
    assert run(tmp_path, "--peers liger")[1]["results"][1]["figures"]["error"] < 1e-2


def with_wrong_gradient(position):
    def build(inputs, honest=mhc_peers.tileweave):
        boundary = honest(inputs)
        boundary.leaves[position].register_hook(lambda grad: 1.2 * grad)
        return boundary

    return build


@pytest.mark.parametrize("position", range(9))
def test_a_wrong_gradient_is_not_timed(position):
    inputs = mhc.make_problem((8, 4, 32), True, torch.float32, CPU)
    command.measure(
        lambda: inputs, {"peer": with_wrong_gradient(position)}, 1, case := Comparison("", CPU)
    )
    _, row, *_ = case.results()
    assert row.note.startswith("wrong")
    assert not row.figures


def test_a_wrong_result_of_ours_fails_the_command(tmp_path, monkeypatch):
    monkeypatch.setattr(mhc_peers, "tileweave", with_wrong_gradient(0))
    status, report = run(tmp_path, "--peers")
    assert (status, report["results"][-1]["figures"]) == (1, {})


def test_a_peer_may_keep_its_streams_last():
    inputs = mhc.make_problem((8, 4, 32), False, torch.float32, CPU)
    ours = mhc_peers.tileweave(inputs)

    def forward():
        streams, *others = ours.forward()
        return streams.mT.contiguous(), *others

    error = MhcCheck(inputs).error(ours._replace(forward=forward, streams_last=True))
    assert error < 1e-5


def test_a_case_frees_its_inputs():
    inputs = mhc.make_problem((8, 4, 32), True, torch.float32, CPU)
    memory = weakref.ref(inputs.residual.untyped_storage())
    command.measure([inputs].pop, {"tileweave": mhc_peers.tileweave}, 1, Comparison("", CPU))
    del inputs
    gc.collect()
    assert memory() is None


@pytest.mark.parametrize("shifted", [False, True])
@pytest.mark.parametrize("peer", ["compiled", pytest.param("megatron", marks=pytest.mark.full)])
def test_a_peer_computes_the_boundary(peer, shifted, monkeypatch):
    monkeypatch.delenv("TORCHDYNAMO_DISABLE", raising=False)
    inputs = mhc.make_problem((5, 4, 32), shifted, torch.float32, CPU)
    with torch.compiler.set_stance("force_eager"):
        error = MhcCheck(inputs).error(mhc_peers.PEERS[peer](inputs))
    assert error < 1e-5


@pytest.mark.parametrize("arguments", ["--shape 8", "--shape 0x8", "--rounds x", "--peers none"])
def test_wrong_arguments(arguments, capsys):
    with pytest.raises(SystemExit):
        main(["bench", "mhc", *arguments.split()])
    assert arguments.split()[0] in capsys.readouterr().err
