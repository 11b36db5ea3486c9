import copy
import importlib

import pytest
import torch
from deepspeed.moe.layer import MoE as StockMoE
from torch import nn
from torch.nn import functional

import tileweave_deepspeed
from tileweave_adapters import stacking
from tileweave_testing.accuracy import DEVICE, assert_matches
from tileweave_testing.adapters import watch_log
from tileweave_testing.deepspeed_cases import DROPLESS, EXPERTS, HIDDEN, WIDTH, Expert, Net, batch


class Fused(nn.Module):
    def __init__(
        self, up_first=False, clamp=None, declares=True, after=None, width=WIDTH, bias=False
    ):
        super().__init__()
        self.up_first, self.clamp, self.after = up_first, clamp, after or nn.Identity()
        self.limit = clamp if declares else None
        self.fc1 = nn.Linear(HIDDEN, 2 * width, bias=bias)
        self.fc2 = nn.Linear(width, HIDDEN, bias=False)

    def forward(self, x):
        gate, up = self.fc1(x).chunk(2, dim=-1)[:: -1 if self.up_first else 1]
        if self.clamp:
            gate, up = gate.clamp(max=self.clamp), up.clamp(-self.clamp, self.clamp)
        return self.after(self.fc2(functional.silu(gate) * up)), None


class Late(Fused):
    def forward(self, x):
        gate, up = self.fc1(x).chunk(2, dim=-1)
        return self.fc2(
            functional.silu(gate).clamp(max=self.limit) * up.clamp(-self.limit, self.limit)
        )


class Offset(Fused):
    def forward(self, x):
        gate, up = self.fc1(x).unflatten(-1, (-1, 2)).unbind(-1)
        return self.fc2(gate * (1.702 * gate).sigmoid() * (up + 1))


def ungated(activation, width=WIDTH):
    return nn.Sequential(nn.Linear(HIDDEN, width), activation, nn.Linear(width, HIDDEN))


def with_one_bias():
    expert = Expert()
    expert.up_proj.bias = nn.Parameter(torch.randn(WIDTH))
    return expert


@pytest.mark.parametrize(
    "expert",
    [
        Expert(),
        Expert(("w1", "w3", "w2")),
        Expert(("w2", "w1", "w3")),
        Fused(),
        Fused(up_first=True),
        Fused(clamp=0.5),
        Fused(width=HIDDEN),
        Fused(after=nn.Dropout(0.0)),
        Fused(up_first=True, bias=True),
        Late(clamp=0.2),
        Offset(bias=True),
        Expert(bias=True, act=functional.gelu),
        with_one_bias(),
        ungated(nn.GELU("tanh")),
        ungated(nn.ReLU(), HIDDEN),
    ],
)
def test_a_converted_model_keeps_its_parameters_and_results(expert):
    stock, ours = Net(expert=expert), Net(expert=expert)
    parameters, random_state = list(ours.parameters()), torch.get_rng_state()
    assert tileweave_deepspeed.replace_moe(ours) is ours
    assert all(isinstance(layer, tileweave_deepspeed.MoE) for layer in ours.layers)
    assert list(map(id, ours.parameters())) == list(map(id, parameters))
    assert list(ours.state_dict()) == list(stock.state_dict())
    assert torch.equal(torch.get_rng_state(), random_state)
    for model in (stock, ours):
        model(batch(0, 0, 32)).backward()
    for (name, weight), expected in zip(ours.named_parameters(), stock.parameters(), strict=True):
        assert_matches(weight.grad, expected.grad, name=name)


@pytest.mark.parametrize(
    ("expert", "reason"),
    [
        (ungated(nn.Mish()), "Mish compute none of"),
        (ungated(nn.PReLU(WIDTH)), "are not down"),
        (Fused(after=nn.RMSNorm(HIDDEN)), "compute none of"),
        (Expert(act=functional.mish), "compute none of"),
        (Expert(act=lambda x: 2 * functional.silu(x)), "compute none of"),
        (Fused(clamp=100.0, declares=False), "compute none of"),
        (Fused(after=nn.Dropout(1e-6)).eval(), "dropout"),
        (Fused(after=nn.Flatten(0, 1)), "input's shape"),
        (Fused(after=nn.Unflatten(-1, (5, 5))), "failed on an FP32 test input"),
        (nn.Linear(HIDDEN, HIDDEN, bias=False), "are not down"),
        (nn.Identity(), "are not down"),
        (Expert().to(torch.float8_e4m3fn), "quantised"),
    ],
)
def test_other_experts_are_refused_with_the_reason(expert, reason):
    with pytest.raises(ValueError, match=f"expert={type(expert).__name__}.*{reason}"):
        tileweave_deepspeed.MoE(HIDDEN, expert, EXPERTS)


def test_a_clamp_after_the_silu_is_told_from_one_before():
    for kind in (Fused, Late):
        layer = tileweave_deepspeed.MoE(HIDDEN, kind(clamp=10), EXPERTS)
        assert layer.deepspeed_moe.layout.activation.limit_after == (kind is Late)


def test_recognition_does_not_depend_on_the_weights():
    silent = Expert(act=functional.mish)
    nn.init.zeros_(silent.down_proj.weight)
    with pytest.raises(ValueError, match="compute none of"):
        tileweave_deepspeed.MoE(HIDDEN, silent, EXPERTS)
    for expert in (Expert(device="meta"), Expert().half().eval()):
        layer = tileweave_deepspeed.MoE(HIDDEN, expert, EXPERTS)
        assert layer.deepspeed_moe.experts.deepspeed_experts[0].training == expert.training


def test_one_odd_expert_leaves_the_whole_model_unchanged():
    model = Net()
    model.layers[1].deepspeed_moe.experts.deepspeed_experts[3].act = functional.relu
    with pytest.raises(ValueError, match=r"layer 'layers.1'.*another function"):
        tileweave_deepspeed.replace_moe(model)
    assert {type(layer) for layer in model.layers} == {StockMoE}


def test_a_model_without_moe_layers_is_refused():
    with pytest.raises(ValueError, match=r"has no deepspeed\.moe\.layer\.MoE"):
        tileweave_deepspeed.replace_moe(nn.Linear(2, 2))


def test_a_subclass_keeps_its_forward_and_a_copy_regains_its_tags():
    class Doubled(StockMoE):
        def forward(self, x):
            return 2 * super().forward(x)[0]

    stock = Doubled(HIDDEN, Expert(), EXPERTS, **DROPLESS)
    ours = tileweave_deepspeed.replace_moe(tileweave_deepspeed.replace_moe(copy.deepcopy(stock)))
    assert isinstance(ours, Doubled)
    assert_matches(ours(batch(0, 0)), stock(batch(0, 0)))
    for weight in ours.deepspeed_moe.experts.parameters():
        assert (weight.allreduce, weight.group_name) == (False, "ep_size_1")


def test_expert_parallelism_without_an_engine_is_an_error():
    layer = tileweave_deepspeed.MoE(HIDDEN, Expert(), EXPERTS, ep_size=2)
    with pytest.raises(RuntimeError, match=r"deepspeed\.initialize"):
        layer(batch(0, 0))


@pytest.mark.parametrize(
    ("expert", "offset"),
    [(Expert(), 3), pytest.param(Fused(up_first=True), 0, marks=pytest.mark.full)],
)
def test_triton_reads_experts_where_a_flat_buffer_has_put_them(expert, offset):
    stock = Net(expert=expert).to(DEVICE)
    ours = tileweave_deepspeed.replace_moe(copy.deepcopy(stock), backend="triton")
    flat = nn.utils.parameters_to_vector([torch.zeros(offset, device=DEVICE), *ours.parameters()])
    nn.utils.vector_to_parameters(flat.detach()[offset:], ours.parameters())
    for model in (stock, ours):
        model(batch(0, 0).to(DEVICE)).backward()
    for (name, weight), expected in zip(ours.named_parameters(), stock.parameters(), strict=True):
        assert_matches(weight.grad, expected.grad, name=name)


def test_evenly_spaced_weights_are_stacked_without_a_copy():
    flat = torch.randn(40)
    spaced = [nn.Parameter(flat[start : start + 6].view(2, 3)) for start in (2, 12, 22)]
    assert stacking.stack(spaced).data_ptr() == spaced[0].data_ptr()
    assert torch.equal(stacking.stack(spaced), torch.stack(spaced))
    for scattered in (spaced[::-1], [*spaced[:2], nn.Parameter(torch.randn(2, 3))]):
        expected = torch.stack(scattered)
        with watch_log() as log:
            assert torch.equal(stacking.stack(scattered), expected)
        assert "copies them" in log[0]
    stacking.pack(scattered)
    assert stacking.stack(scattered).data_ptr() == scattered[0].data_ptr()
    assert torch.equal(stacking.stack(scattered), expected)


def test_another_deepspeed_is_refused_at_import(monkeypatch):
    monkeypatch.setattr("deepspeed.__version__", "0.15.4")
    with pytest.raises(ImportError, match=r"supports DeepSpeed 0\.20, and 0\.15\.4"):
        importlib.reload(tileweave_deepspeed)
