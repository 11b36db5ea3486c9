"""A Hugging Face MoE model, by hub name or folder."""

from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import tileweave_transformers
from tileweave import Packed
from tileweave_recipes.config import Config
from tileweave_recipes.trainers import NO_LABEL, Batch
from tileweave_recipes.trainers.deepspeed import (
    EXPORT,
    keeps_packed,
    loads_text_only,
    settings_of,
    uses_autoep,
)
from tileweave_recipes.trainers.huggingface import source
from tileweave_transformers.experts import is_experts
from tileweave_transformers.packed.quantizer import expand_experts
from tileweave_transformers.packed.stacks import stacks_of


def check_autoep(name: str, ep: int) -> None:
    from deepspeed.module_inject.auto_ep_presets.registry import preset_name_for_hf_model_type

    family = source.read_config(name).get_text_config().model_type
    if preset_name_for_hf_model_type(family) is None:
        raise ValueError(
            f"layout.ep={ep} with model.pretrained runs on AutoEP, which has no preset for "
            f"{family} models; set layout.ep=1 framework.autoep=false, and scale with layout.dp"
        )


@cache
def trained_share(
    name: str, trainable: str | None, lora_rank: int, lora_layers: str | None, text_only: bool
) -> float:
    model = source.build_on_meta(name, text_only)
    num_pretrained = model.num_parameters()
    _freeze(model, trainable, text_only)
    if lora_rank:  # Only LoRA needs PEFT.
        from tileweave_recipes.trainers.huggingface import lora

        with torch.device("meta"):
            model = lora.add_lora(model, lora_rank, layers=lora_layers)
    return model.num_parameters(only_trainable=True) / num_pretrained


def _freeze(model: nn.Module, trainable: str | None, text_only: bool) -> None:
    """Also the towers for images and sound, which text never reaches."""
    modules = model.modules() if text_only else source.text_modules(model).values()
    reached = {weight for module in modules for weight in module.parameters(recurse=False)}
    names = [name for name, weight in model.named_parameters() if weight in reached]
    chosen = {*source.matching_names("framework.trainable", trainable or "", names, "weight", 1)}
    for name, weight in model.named_parameters():
        if name not in chosen:
            weight.requires_grad_(False)


def load(config: Config, saved: Path | None, device: torch.device) -> nn.Module:
    """`saved` is a checkpoint, whose adapter takes the place of a new one."""
    settings = settings_of(config)
    model = source.load_model(
        str(config.model.pretrained),
        config.train.dtype,
        loads_text_only(config),
        config.model.quantize,
    )
    if not keeps_packed(config):
        expand_experts(model)
    _freeze(model, settings.trainable, loads_text_only(config))
    if (language := source.language_model(model)) is not model:
        model.forward, model.generate = language.__call__, language.generate
    if config.train.recompute:
        model.activation_checkpointing_enable({"use_reentrant": False})
    if not (config.kernels.stock or uses_autoep(config)):
        tileweave_transformers.apply(model, backend=config.kernels.backend, fp8=config.kernels.fp8)
    if not settings.lora_rank:
        return model
    from tileweave_recipes.trainers.huggingface import lora

    stacks = [name.rpartition(".") for name in stacks_of(model)]
    owners = [(model.get_submodule(owner), name) for owner, _, name in stacks]
    if saved:
        model = lora.with_saved_lora(model, saved / EXPORT)
    else:
        model = lora.add_lora(model, settings.lora_rank, settings.lora_alpha, settings.lora_layers)
    for module, name in owners:
        if settings.offload_experts or isinstance(getattr(module, name), Packed):
            _hold(module, name, torch.device("cpu") if settings.offload_experts else device)
    return model


def _hold(module: nn.Module, name: str, device: torch.device) -> None:
    """Makes a frozen weight a plain attribute, which DeepSpeed does not move, send or shard."""
    stack = module.get_parameter(name).data.to(device)
    delattr(module, name)
    setattr(module, name, stack)


def forward(config: Config, engine: Any, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """Returns what `Decoder` does. The balancing loss is the model's own, where it has one."""
    num_experts, tokens = config.model.num_experts, batch.tokens
    load = torch.zeros(config.model.num_layers, num_experts + 1, device=tokens.device)
    layers = iter(load)

    def count(is_router: bool, row: Tensor, module: nn.Module, inputs: Any, outputs: Any) -> None:
        for ids in (outputs if is_router else inputs)[1:2]:
            ids = ids.flatten().clamp(max=num_experts)  # Those from there on are no route.
            row.index_add_(0, ids, torch.ones_like(ids, dtype=row.dtype))

    model = getattr(engine.module, "get_base_model", lambda: engine.module)()
    with ExitStack() as hooks:
        for module in source.text_modules(model).values():
            if (is_autoep := getattr(module, "_is_autoep_layer", False)) or is_experts(module):
                watched = module.router if is_autoep else module
                hook = partial(count, is_autoep, next(layers))
                hooks.enter_context(watched.register_forward_hook(hook))
        keywords: dict[str, Any] = {"output_router_logits": config.model.aux_loss_weight > 0}
        if batch.positions is not None:  # From these alone, transformers builds the mask.
            keywords["position_ids"] = batch.positions.to(tokens.device)
        output = engine(input_ids=tokens, use_cache=False, **keywords)
    balancing_loss = getattr(output, "aux_loss", None)
    if not isinstance(balancing_loss, Tensor):
        balancing_loss = load.new_zeros(())
    return output.logits, balancing_loss, load[:, :num_experts]


def without_padding(batch: Batch) -> Batch:
    """Cut after the last label of any row."""
    length = int((batch.labels != NO_LABEL).any(0).cumsum(0).argmax()) + 1
    cut = Batch(*(part[:, :length].contiguous() for part in batch))
    cut.positions = None if batch.positions is None else batch.positions[:, :length]
    return cut
