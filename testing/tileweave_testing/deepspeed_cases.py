"""A small model around DeepSpeed's MoE layer, and engines that train it with plain SGD."""

import os

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from torch import nn
from torch.nn import functional

from tileweave_deepspeed import cpu
from tileweave_recipes.trainers.deepspeed.grid import forget_groups
from tileweave_recipes.trainers.deepspeed.layers import seeded_weight
from tileweave_testing.ranks import PRELOAD

os.environ["DS_ACCELERATOR"] = "cpu"  # For the ranks, which would otherwise take any GPU.
if not torch.cuda.device_count():  # Importing DeepSpeed would start CUDA, which no fork survives.
    PRELOAD.extend([__name__, "tileweave_recipes.trainers.deepspeed.pretrained"])

HIDDEN, WIDTH, EXPERTS, TOKENS = 64, 32, 4, 8
DROPLESS = {"k": 2, "drop_tokens": False, "min_capacity": 0, "top2_2nd_expert_sampling": False}


class Expert(nn.Module):
    def __init__(self, names=("gate_proj", "up_proj", "down_proj"), act=functional.silu, **linear):
        super().__init__()
        self.names, self.act = names, act
        shapes = dict(zip(names, [(HIDDEN, WIDTH), (HIDDEN, WIDTH), (WIDTH, HIDDEN)], strict=True))
        for name in sorted(names):
            self.add_module(name, nn.Linear(*shapes[name], **{"bias": False, **linear}))

    def forward(self, x):
        gate, up, down = (getattr(self, name) for name in self.names)
        return down(self.act(gate(x)) * up(x))


class Net(nn.Module):
    """Two MoE layers, whose weights depend on the global expert and not on the layout."""

    def __init__(self, ep=1, expert=None, tp_rank=0, wrap=None, moe=MoE, seed=0, **options):
        super().__init__()
        self.wrap = wrap or (lambda function, x: function(x))
        self.stem = nn.Linear(HIDDEN, HIDDEN, bias=False)
        self.layers = nn.ModuleList(
            moe(HIDDEN, expert or Expert(), EXPERTS, ep, **DROPLESS | options) for _ in range(2)
        )
        rank = dist.get_rank() if dist.is_initialized() else 0
        if options.get("enable_expert_tensor_parallelism"):
            rank //= 2
        self.first_expert = rank % ep * (EXPERTS // ep)
        for name, weight in self.named_parameters():
            owner = self.get_submodule(name.rpartition(".")[0])
            shape = getattr(owner, "whole_shape", weight.shape)
            whole = seeded_weight(self.global_name(name), seed, shape[-1] ** -0.5, *shape)
            if hasattr(owner, "load_shard"):
                owner.load_shard(whole, tp_rank)
            else:
                weight.data.copy_(whole)

    def global_name(self, name):
        layer, marker, rest = name.partition("deepspeed_experts.")
        if not marker:
            return name
        local, _, rest = rest.partition(".")
        return f"{layer}{marker}{self.first_expert + int(local)}.{rest}"

    def weights(self):
        state = self.state_dict()
        return {self.global_name(name): weight.float().clone() for name, weight in state.items()}

    def forward(self, x, aux_weight=0.0):
        x, aux = self.stem(x.to(self.stem.weight.dtype)), 0
        for layer in self.layers:
            output, layer_aux = self.wrap(lambda x, layer=layer: layer(x)[:2], x)
            x, aux = x + output, aux + layer_aux
        return x.float().square().mean() + aux_weight * aux


def start_deepspeed():
    cpu.enable()
    deepspeed.init_distributed(auto_mpi_discovery=False, verbose=False)
    forget_groups()


def sgd(weights):
    """Adam would hide a wrongly scaled gradient."""
    return torch.optim.SGD(weights, lr=0.5, momentum=0.5)


def make_engine(model, stage=0, dtype=torch.float32, optimizer=sgd, mpu=None, **config):
    def build_optimizer(_):
        group = {"name": "all", "params": list(model.parameters())}
        return optimizer(split_params_into_different_moe_groups_for_optimizer(group))

    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "bf16": {"enabled": dtype == torch.bfloat16},
        "fp16": {"enabled": dtype == torch.float16, "initial_scale_power": 8},
        **config,
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": 2**16,
            **config.get("zero_optimization", {}),
        },
    }
    return deepspeed.initialize(model=model, optimizer=build_optimizer, mpu=mpu, config=config)[0]


def batch(step, data_rank, num_tokens=TOKENS):
    return seeded_weight(f"batch {step} {data_rank}", 0, 1.0, num_tokens, HIDDEN)


def train(engine, batches, **keywords):
    losses = []
    for x in batches:
        loss = engine(x, **keywords)
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    return torch.tensor(losses)


def updates(model, before):
    """What training added to each weight. The weights themselves would hide a wrong gradient."""
    return {name: weight - before[name] for name, weight in model.weights().items()}
