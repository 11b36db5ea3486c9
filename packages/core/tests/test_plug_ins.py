"""A plug-in is offered every kind of expert, and says what it lacks."""

from dataclasses import replace

import pytest

from tileweave import backends
from tileweave_kernels.torch import TorchBackend
from tileweave_kernels.torch.moe import TorchMoe, TorchMoeProgram
from tileweave_plan.moe import MoeSpec, cpu_split
from tileweave_testing.moe_cases import EVERYTHING, KINDS, moe_case


class SmallTiles(TorchMoe):
    def program(self, spec, device, launch):
        return TorchMoeProgram(spec, replace(cpu_split(spec), block_rows=16))


class WithoutLora(TorchMoe):
    def lacks(self, spec, device):
        return "lora; merge it first" if spec.gate_up.rank or spec.down.rank else None


class OwnSpec(TorchMoe):
    def program(self, spec, device, launch):
        sizes = (spec.hidden_size, spec.intermediate_size, spec.num_experts, spec.top_k)
        return super().program(MoeSpec(spec.num_tokens, *sizes, spec.dtype), device, launch)


@pytest.fixture
def plug_in(monkeypatch):
    backend = TorchBackend()
    backend.name = "mine"
    monkeypatch.setattr(backends, "load_backend", lambda _: backend)
    return backend


@pytest.mark.parametrize("kind", [EVERYTHING, KINDS["ungated"]])
def test_it_gets_every_expert(plug_in, kind):
    plug_in.moe, case = SmallTiles(), moe_case(50, **kind)
    case.check(case.run(backend="mine"))


def test_what_it_lacks_is_refused_in_its_own_words(plug_in):
    plug_in.moe, case = WithoutLora(), moe_case(**KINDS["gpt-oss"])
    case.check(case.run(backend="mine"))
    with pytest.raises(ValueError, match="backend='mine' is not built for lora; merge it first"):
        moe_case(ranks=(2, 0)).run(backend="mine")


def test_a_program_for_other_experts_is_not_run(plug_in):
    plug_in.moe = OwnSpec()
    with pytest.raises(ValueError, match="backend='mine' made a program for"):
        moe_case(activation="geglu").run(backend="mine")
