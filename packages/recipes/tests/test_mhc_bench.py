"""`tileweave bench mhc` reports every contender, and its peers compute the same boundary."""

import json

import pytest
import torch

from tileweave_kernels.reference.mhc import mhc_reference
from tileweave_recipes.bench import mhc, mhc_peers
from tileweave_recipes.cli import main
from tileweave_testing.accuracy import assert_matches


def test_a_small_run(tmp_path, monkeypatch):
    monkeypatch.setitem(mhc._COPY_BYTES, "cpu", 1 << 16)
    arguments = "--device cpu --shape 8x32 --forms shifted --peers liger --rounds 1 --out"
    assert main(["bench", "mhc", *arguments.split(), str(tmp_path)]) == 0
    floor, ours, liger = json.loads((tmp_path / "mhc.json").read_text())["results"]
    figures = ours["figures"]
    assert figures["times_floor"] == figures["step_ms"] / floor["figures"]["step_ms"]
    assert figures["kept_bytes_a_token"] == 104
    assert figures["error"] < 1e-2
    assert liger["note"].startswith("did not run")


@pytest.mark.parametrize("shifted", [False, True])
@pytest.mark.parametrize("peer", ["compiled", pytest.param("megatron", marks=pytest.mark.full)])
def test_a_peer_computes_the_boundary(peer, shifted):
    inputs = mhc.random_inputs((5, 4, 32), shifted, torch.float32, torch.device("cpu"))
    with torch.compiler.set_stance("force_eager"):
        outputs = mhc_peers.PEERS[peer](inputs).forward()
    for actual, expected in zip(outputs, mhc_reference(*inputs), strict=True):
        assert_matches(actual.reshape(expected.shape), expected)


@pytest.mark.parametrize("arguments", ["--shape 8", "--shape 0x8", "--rounds x", "--peers none"])
def test_wrong_arguments(arguments, capsys):
    with pytest.raises(SystemExit):
        main(["bench", "mhc", *arguments.split()])
    assert arguments.split()[0] in capsys.readouterr().err
