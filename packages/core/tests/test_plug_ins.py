"""What a plug-in that was written for SwiGLU gets, and what it is refused."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from tileweave import backends
from tileweave_kernels.common.moe import Experts, MoeInputs, WeightGrads
from tileweave_kernels.torch import TorchBackend
from tileweave_kernels.torch.moe import TorchMoe, TorchMoeProgram
from tileweave_plan.moe import MoeSpec, cpu_split
from tileweave_testing.moe_cases import EVERYTHING, KINDS, moe_case


class SmallTiles(TorchMoe):
    def program(self, spec, device, launch):
        return TorchMoeProgram(spec, replace(cpu_split(spec), block_rows=16))


class Unpacking(TorchMoeProgram):
    """Reads the weights itself, as kernels of its own would."""

    def forward(self, inputs, z):
        x, weights, routing, (gate_up, down), limit = inputs
        return super().forward(MoeInputs(x, weights, routing, Experts(gate_up, down), limit), z)

    def backward(self, inputs, z, dy, weight_grads):
        (gate_up, down), accumulate = weight_grads
        return super().backward(inputs, z, dy, WeightGrads(Experts(gate_up, down), accumulate))


class OwnKernels(TorchMoe):
    def program(self, spec, device, launch):
        return Unpacking(spec, cpu_split(spec))


class OwnSpec(TorchMoe):
    def program(self, spec, device, launch):
        sizes = (spec.hidden_size, spec.intermediate_size, spec.num_experts, spec.top_k)
        return super().program(MoeSpec(spec.num_tokens, *sizes), device, launch)


UNRELATED = SimpleNamespace(program=TorchMoe().program, routing_size=TorchMoe.routing_size)


@pytest.fixture
def plug_in(monkeypatch):
    backend = TorchBackend()
    monkeypatch.setattr(backends, "load_backend", lambda _: backend)
    yield backend
    backends.select_backend.cache_clear()


@pytest.mark.parametrize("kind", [EVERYTHING, KINDS["ungated"]])
def test_one_that_derives_from_the_torch_backend_gets_every_expert(plug_in, kind):
    plug_in.moe, case = SmallTiles(), moe_case(50, **kind)
    case.check(case.run(backend="mine"))


@pytest.mark.parametrize("kernels", [OwnKernels(), OwnSpec(), UNRELATED])
def test_any_other_keeps_swiglu_and_is_refused_the_rest_by_name(plug_in, kernels):
    plug_in.moe, case = kernels, moe_case(pair=True, limit=0.5)
    case.check(case.run(backend="mine"))
    for keywords, needs in (
        ({"activation": "geglu"}, r"activation=Activation\(name='geglu'"),
        ({"biases": (False, True), "ranks": (2, 0)}, "down_bias and lora;"),
    ):
        with pytest.raises(
            ValueError, match=f"backend='mine' is a plug-in .* this call has {needs}"
        ):
            moe_case(**keywords).run(backend="mine")
