import re
from functools import partial

import pytest

from tileweave import backends
from tileweave_kernels.torch import TorchBackend
from tileweave_kernels.torch.moe import TorchMoe
from tileweave_recipes import cli
from tileweave_testing.jobs import run_command


class SkewedMoe(TorchMoe):
    """Right in the forward, and a thousandth off in one gradient."""

    def program(self, *arguments):
        program = super().program(*arguments)
        bind = program.bind

        def skewed(signature, tensors, link):
            kept = bind(signature)(tensors, link)
            if signature.direction == "backward":
                tensors["dweights"] *= 1.001
            return kept

        program.bind = lambda signature: partial(skewed, signature)
        return program


class SkewedBackend(TorchBackend):
    moe = SkewedMoe()

    @property
    def mhc(self):
        raise RuntimeError("out of order")


class AbsentBackend:
    def unavailable(self, device):
        return "plug the card in"


def findings(output):
    return dict(re.findall(r"^  (\S.*?) +((?:ok|FAILED|unavailable): .*)", output, re.MULTILINE))


def test_it_tells_wrong_broken_and_absent_backends_from_sound_ones(monkeypatch, capsys):
    known = {"torch": TorchBackend(), "skewed": SkewedBackend(), "absent": AbsentBackend()}
    monkeypatch.setattr(backends, "backend_names", lambda: [*known, "unloadable"])
    monkeypatch.setattr(backends, "load_backend", known.__getitem__)
    assert cli.main(["doctor", "--device=cpu", "--no-transports"]) == 1
    output = capsys.readouterr().out
    found = findings(output)
    assert [found[f"torch {block}"][:2] for block in ("moe", "mhc classic")] == ["ok", "ok"]
    assert found["skewed moe"].startswith("FAILED: relative error 1.0e-03")
    assert found["skewed mhc shifted"] == "FAILED: RuntimeError: out of order"
    assert found["absent"] == "unavailable: plug the card in"
    assert found["unloadable"].startswith("FAILED: it does not load")
    assert "4 check(s) failed" in output


@pytest.mark.full
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_it_checks_every_transport_between_real_ranks(tmp_path, monkeypatch, dtype):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    output = run_command(tmp_path, "doctor", "--device=cpu", f"--dtype={dtype}")
    found = findings(output)
    assert [found[name][:2] for name in ("collective", "push", "pull")] == ["ok"] * 3
    assert "TRITON_INTERPRET=1" in found["triton"]
    assert re.search(r"^  torch +\d", output, re.MULTILINE)
