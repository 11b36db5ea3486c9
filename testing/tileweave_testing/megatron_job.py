"""One rank of a small Megatron-Core job, built from Megatron's own parts as a user's would be."""

import gc
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.moe.moe_logging import destroy_moe_metrics_tracker
from megatron.core.transformer.multi_token_prediction import MTPLossLoggingHelper

import tileweave
from tileweave_megatron import cpu, with_tileweave
from tileweave_recipes.trainers.megatron.checkpoint import separate_adam_steps, start_adam_state
from tileweave_testing.megatron_specs import SPECS, stack_spec

VOCABULARY, SEQUENCE, MICRO_BATCH, GLOBAL_BATCH = 64, 8, 2, 8
CHECKPOINT_METADATA = {
    "distrib_optim_sharding_type": "fully_reshardable",
    "chained_optim_avoid_prefix": True,
    "checkpoint_version": 3.1,
}

_layout = {}


def transformer_config(**changes):
    dtype = torch.bfloat16 if changes.get("bf16") else torch.float32
    settings = {
        "transformer_impl": "local",
        "moe_grouped_gemm": False,
        "num_layers": 2,
        "hidden_size": 32,
        "num_attention_heads": 4,
        "ffn_hidden_size": 48,
        "normalization": "RMSNorm",
        "add_bias_linear": False,
        "gated_linear_unit": True,
        "activation_func": F.silu,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "init_method_std": 0.2,
        "num_moe_experts": 4,
        "moe_ffn_hidden_size": 16,
        "moe_shared_expert_intermediate_size": 16,
        "moe_router_topk": 2,
        "moe_router_dtype": "fp32",
        "moe_router_load_balancing_type": "seq_aux_loss",
        "moe_aux_loss_coeff": 0.1,
        "moe_token_dispatcher_type": "alltoall",
        "enable_mhc_connections": True,
        "mhc_init_gating_factor": 0.5,
        "mhc_sinkhorn_iterations": 3,
        "sequence_parallel": changes.get("tensor_model_parallel_size", 1) > 1,
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
    } | changes
    if not settings["num_moe_experts"]:
        settings = {name: value for name, value in settings.items() if "moe" not in name}
    is_latent = settings.get("multi_latent_attention")
    return (MLATransformerConfig if is_latent else TransformerConfig)(**settings)


def arrange_ranks(config, device="cpu"):
    """Making process groups is slow, so consecutive jobs of one layout share them."""
    if device == "cpu":
        cpu.enable(force=True)
    elif dist.get_backend() == "gloo":
        dist.destroy_process_group()
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    kinds = ("tensor_model", "pipeline_model", "virtual_pipeline_model", "expert_model")
    names = [f"{kind}_parallel_size" for kind in (*kinds, "expert_tensor", "context")]
    layout = {name: getattr(config, name) for name in names}
    if layout != _layout:
        dist.barrier()
        tileweave.close()
        parallel_state.destroy_model_parallel()
        gc.collect()  # A group's threads live until the last model that names it is collected.
        parallel_state.initialize_model_parallel(**layout, distributed_timeout_minutes=2)
        _layout.update(layout)


class Job:
    def __init__(self, case, swapped, seed=0):
        self.case = case
        self.config = config = transformer_config(**case.config)
        vars(config).update(case.unchecked)
        arrange_ranks(config, case.device)
        destroy_moe_metrics_tracker()
        MTPLossLoggingHelper.tracker.clear()
        torch.manual_seed(seed)
        model_parallel_cuda_manual_seed(seed, force_reset_rng=True)
        num_chunks = config.virtual_pipeline_model_parallel_size
        self.models = [
            self._build(swapped, stage) for stage in (range(num_chunks) if num_chunks else [None])
        ]
        for model in self.models if case.change else ():
            case.change(model)
        ddp = {"grad_reduce_in_fp32": True, "use_distributed_optimizer": True} | case.ddp
        ddp["delay_wgrad_compute"] = (
            config.delay_wgrad_compute or config.overlap_dispatch_backward_with_experts_wgrad
        )
        self.chunks = [
            DistributedDataParallel(
                config,
                DistributedDataParallelConfig(**ddp),
                Float16Module(config, model) if config.bf16 else model,
            )
            for model in self.models
        ]
        # With a large epsilon Adam's step follows the gradient's size, so it hides no wrong scale.
        settings = OptimizerConfig(
            lr=0.3,
            adam_eps=1.0,
            clip_grad=10.0,
            bf16=config.bf16,
            params_dtype=config.params_dtype,
            use_distributed_optimizer=ddp["use_distributed_optimizer"],
            overlap_param_gather=ddp.get("overlap_param_gather", False),
        )
        self.optimizer = get_megatron_optimizer(settings, self.chunks)
        config.finalize_model_grads_func = finalize_model_grads
        if ddp.get("overlap_grad_reduce"):
            waits = [chunk.no_sync for chunk in self.chunks]
            config.no_sync_func = waits if num_chunks else waits[0]

    def _build(self, swapped, vp_stage):
        case, config = self.case, self.config
        spec = stack_spec(config) if case.pattern else SPECS[case.spec](config, vp_stage)
        if swapped:
            spec = with_tileweave(spec, config, **case.options)
        if case.pattern:
            build = partial(HybridModel, hybrid_layer_pattern=case.pattern)
        elif config.mtp_num_layers:
            mtp = gpt_layer_specs.get_gpt_mtp_block_spec(config, spec, False)
            build = partial(GPTModel, mtp_block_spec=mtp)
        else:
            build = GPTModel
        return build(
            config,
            spec,
            vocab_size=VOCABULARY,
            max_sequence_length=SEQUENCE,
            pre_process=parallel_state.is_pipeline_first_stage(False, vp_stage),
            post_process=parallel_state.is_pipeline_last_stage(False, vp_stage),
            position_embedding_type="rope",
            pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
            vp_stage=vp_stage,
        ).to(case.device)

    def weights(self):
        if self.case.ddp.get("overlap_param_gather"):
            for chunk in self.chunks:
                chunk.start_param_sync(force_sync=True)
        return {
            f"{index}.{name}": value.detach().to("cpu", copy=True)
            for index, model in enumerate(self.models)
            for name, value in model.state_dict().items()
            if isinstance(value, torch.Tensor)
        }

    def _sharded_state(self, metadata, with_optimizer, is_loading=False):
        metadata = CHECKPOINT_METADATA | metadata
        state = {
            f"model{index}": model.sharded_state_dict(metadata=dict(metadata))
            for index, model in enumerate(self.models)
        }
        if with_optimizer:
            optimizer = self.optimizer.sharded_state_dict(state, is_loading, metadata=metadata)
            return state | {"optimizer": optimizer}
        return state

    def save(self, folder, with_optimizer=True, **metadata):
        folder.mkdir(exist_ok=True)
        dist_checkpointing.save(self._sharded_state(metadata, with_optimizer), str(folder))

    def load(self, folder, with_optimizer=True, strict="assume_ok_unexpected", **metadata):
        """The calls that Megatron-LM makes, and two repairs that it needs for torch's Adam."""
        if with_optimizer:
            start_adam_state(self.optimizer)
        wanted = self._sharded_state(metadata, with_optimizer, is_loading=True)
        state = dist_checkpointing.load(wanted, str(folder), strict=strict)
        for index, model in enumerate(self.models):
            model.load_state_dict(state[f"model{index}"], strict=strict != "log_all")
        if with_optimizer:
            self.optimizer.load_state_dict(state["optimizer"])
            separate_adam_steps(self.optimizer)
        else:
            self.optimizer.reload_model_params()
        return self

    def train(self, steps=range(2)):
        start = self.weights()
        losses, norms = zip(*map(self.step, steps), strict=True)
        return {"start": start, "losses": losses, "norms": norms, "end": self.weights()}

    def step(self, number):
        """The loss and gradient norm of a global batch that is the same under every layout."""
        generator = torch.Generator().manual_seed(number)
        tokens = torch.randint(VOCABULARY, (GLOBAL_BATCH, SEQUENCE + 1), generator=generator)
        data_group = parallel_state.get_data_parallel_group()
        share = tokens.to(self.case.device).chunk(data_group.size())[data_group.rank()]
        batches = share.split(min(MICRO_BATCH, len(share) // 2))
        for chunk in self.chunks:
            chunk.zero_grad_buffer()
        self.optimizer.zero_grad()
        losses = get_forward_backward_func()(
            forward_step_func=self._forward,
            data_iterator=[iter(batches) for _ in self.chunks],
            model=self.chunks,
            num_microbatches=len(batches),
            seq_length=SEQUENCE,
            micro_batch_size=len(batches[0]),
        )
        _, norm, _ = self.optimizer.step()
        loss = torch.tensor(sum(losses) / len(batches), device=self.case.device)
        dist.all_reduce(loss)
        copies = dist.get_world_size() // self.config.pipeline_model_parallel_size
        return loss.item() / copies, float(norm)

    def _forward(self, batches, model, return_schedule_plan=False):
        batch, group = next(batches), parallel_state.get_context_parallel_group()
        everywhere = torch.arange(SEQUENCE, device=batch.device).expand(len(batch), -1)
        tokens, labels, positions = (
            part.chunk(group.size(), 1)[group.rank()].contiguous()
            for part in (batch[:, :-1], batch[:, 1:], everywhere)
        )
        keywords = {}
        if self.case.padded:
            keywords["padding_mask"] = positions > 2 + tokens[:, :1] % 5
        if self.config.mtp_num_layers:
            keywords["loss_mask"] = torch.ones_like(labels, dtype=torch.float32)
        run = model.build_schedule_plan if return_schedule_plan else model
        return run(tokens, positions, None, labels=labels, **keywords), _loss


def _loss(token_losses):
    loss = token_losses.float().mean()
    return loss, loss.item()
