"""Experts in host memory stay there, while the rest of their model is on another device."""

import copy

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from tileweave_kernels.reference.accuracy import relative_error
from tileweave_testing.quantised_checkpoints import (
    adapted,
    logits,
)
from tileweave_testing.transformers_cases import token_batch
from tileweave_transformers.packed.stacks import stacks_of


class Crossings(TorchDispatchMode):
    """Lets the meta device stand for a GPU: what comes from it is zeros."""

    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, op, _, args=(), kwargs=None):
        if op is torch.ops.aten._to_copy.default:
            source, device = args[0], kwargs.get("device") or args[0].device
            self.shapes += [(*source.shape,)] * (device != source.device)
            if source.is_meta and device.type == "cpu":
                return torch.zeros(source.shape, dtype=kwargs.get("dtype", source.dtype))
        return op(*args, **kwargs or {})


def test_offloaded_experts_stay_on_the_host_and_only_rows_cross(pair):
    model = copy.deepcopy(adapted(pair(offload_experts=True)[0])).to("meta", torch.bfloat16)
    for name, weight in model.named_parameters():
        assert (weight.is_cpu, weight.dtype) == (".experts." in name, torch.bfloat16), name
    experts = model.base_model.model.model.layers[0].mlp.experts
    x, weights = (torch.ones(5, n, device="meta", requires_grad=True) for n in (64, 2))
    with Crossings() as crossings:
        y = experts(x, torch.zeros(5, 2, dtype=torch.long, device="meta"), weights)
        y.backward(torch.ones_like(y))
    assert sorted(crossings.shapes) == [(5, 2)] * 3 + [(5, 64)] * 4
    assert (y.is_meta, x.grad.is_meta, experts.lora_A.default.weight.grad.is_cpu) == (True,) * 3


@pytest.mark.gpu
@pytest.mark.parametrize("offload", [False, True])
def test_on_a_gpu(pair, tmp_path, offload):
    ours, stock = pair(device_map="cuda", offload_experts=offload)
    ours, stock = adapted(ours), adapted(stock)
    ours.load_state_dict({k: v for k, v in stock.state_dict().items() if "lora_" in k}, False)
    for model in (ours, stock):
        settings = {
            "max_steps": 2,
            "learning_rate": 0.01,
            "use_cpu": model is stock,
            "optim": "sgd",
        }
        arguments = transformers.TrainingArguments(
            tmp_path, gradient_checkpointing=True, **settings
        )
        rows = [{"input_ids": row, "labels": row} for row in token_batch(1, rows=4)]
        transformers.Trainer(model, arguments, train_dataset=rows).train()
    assert ours.device.type == "cuda"
    assert {stack.codes.is_cpu for stack in stacks_of(ours).values()} == {offload}
    assert relative_error(logits(ours), logits(stock)) < 1e-3
