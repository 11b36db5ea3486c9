"""PEFT and `Trainer` treat a model with packed experts as they do the expanded one."""

import copy
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from bitsandbytes.nn.parametrize import replace_parameter_4bit
from transformers.integrations import finegrained_fp8, mxfp4

from tileweave import Packed
from tileweave_kernels.reference.accuracy import relative_error
from tileweave_testing.quantised_checkpoints import (
    BOTH,
    FAMILIES,
    LORA,
    SETTINGS,
    adapted,
    logits,
    read_shards,
    sixteen_bit,
)
from tileweave_testing.transformers_cases import assert_same_results, results, token_batch
from tileweave_transformers import apply, from_pretrained
from tileweave_transformers.packed.stacks import stacks_of


def assert_same_logits(ours, stock):
    assert relative_error(logits(ours), logits(stock)) < 1e-4


def is_packed(model):
    return {isinstance(stack, Packed) for stack in stacks_of(model).values()} == {True}


@pytest.mark.parametrize("kind", ["mxfp4", "fp4"])
def test_gradients_are_those_of_peft_on_the_expanded_model(pair, kind):
    ours, stock = map(adapted, pair(kind))
    assert_same_results(results(ours), results(stock))


@pytest.mark.parametrize("kind", FAMILIES)
def test_the_adapter_gives_the_same_logits_with_stock_peft(checkpoint, tmp_path, kind):
    folder, expanded = checkpoint(kind)
    base = logits(expanded)
    (ours := adapted(from_pretrained(folder))).save_pretrained(tmp_path / "adapter")
    expected = logits(peft.PeftModel.from_pretrained(expanded, tmp_path / "adapter"))
    assert relative_error(logits(ours), expected) < 0.03 < relative_error(base, expected) / 2
    again = peft.PeftModel.from_pretrained(from_pretrained(folder), tmp_path / "adapter")
    assert torch.equal(logits(again), logits(ours))


def trainer(model, folder):
    arguments = {"max_steps": 3, "save_steps": 2, "learning_rate": 0.01, "use_cpu": True}
    arguments |= {"gradient_checkpointing": True, "per_device_train_batch_size": 2}
    rows = [{"input_ids": row, "labels": row} for row in token_batch(1, rows=6)]
    settings = transformers.TrainingArguments(folder, disable_tqdm=True, **arguments)
    return transformers.Trainer(model, settings, train_dataset=rows)


def test_trainer_trains_saves_and_resumes_with_gradient_checkpointing(pair, tmp_path):
    base, expanded = pair()
    with pytest.raises(ValueError, match="attach trainable adapters"):
        trainer(base, tmp_path)
    ours, resumed, stock = map(adapted, (copy.deepcopy(base), base, expanded))
    before = logits(stock)
    trainer(ours, tmp_path / "ours").train()
    trainer(stock, tmp_path / "stock").train()
    trainer(resumed, tmp_path / "resumed").train(str(tmp_path / "ours/checkpoint-2"))
    assert (
        relative_error(logits(ours), logits(stock)) < 1e-3 < relative_error(before, logits(stock))
    )
    assert torch.equal(logits(resumed), logits(ours))
    assert is_packed(ours)


def test_transformers_own_adapter_methods(pair, tmp_path):
    ours, stock = pair()
    ours.add_adapter(peft.LoraConfig(target_parameters=BOTH, init_lora_weights=False, **LORA))
    ours.save_pretrained(tmp_path / "adapter")
    assert_same_logits(ours, peft.PeftModel.from_pretrained(stock, tmp_path / "adapter"))


@pytest.mark.parametrize("safe", [False, True])
def test_merging_expands_and_unmerging_gives_the_codes_back(pair, tmp_path, safe):
    ours, stock = map(adapted, pair())
    before = logits(ours)
    ours.merge_adapter(safe_merge=safe)
    assert_same_logits(ours, stock)
    ours.unmerge_adapter()
    assert is_packed(ours)
    assert torch.equal(logits(ours), before)
    ours.merge_and_unload(safe_merge=safe).save_pretrained(tmp_path / "merged")
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert not hasattr(saved.config, "quantization_config")
    assert_same_logits(saved, stock)


def test_saving_asks_for_expanded_experts_and_then_keeps_the_checkpoints_names(
    checkpoint, tmp_path
):
    folder, expanded = checkpoint("nf4")
    model = from_pretrained(folder)
    with pytest.raises(ValueError, match=r"gate_up_proj is packed.*dequantize\(\)"):
        model.save_pretrained(tmp_path / "ours")
    assert not [*(tmp_path / "ours").iterdir()]
    model.dequantize().save_pretrained(tmp_path / "ours")
    expanded.save_pretrained(tmp_path / "stock")
    ours, stock = (read_shards(tmp_path / name) for name in ("ours", "stock"))
    torch.testing.assert_close(ours, stock, rtol=0, atol=0)
    assert not model.is_quantized


def test_casts_and_copies_keep_the_codes(checkpoint, tmp_path):
    folder, expanded = checkpoint("mxfp4")
    model, expanded = from_pretrained(folder), expanded.float()
    torch.save(model.state_dict(), tmp_path / "state.pt")
    for stack in stacks_of(other := copy.deepcopy(model)).values():
        stack.codes.zero_()
    other.load_state_dict(torch.load(tmp_path / "state.pt"))
    prepared = peft.prepare_model_for_kbit_training(copy.deepcopy(model))
    for same in (other.to(torch.float32), prepared, model.to(torch.float16).to(torch.float32)):
        assert is_packed(same)
        assert relative_error(logits(same), logits(expanded)) < 1e-3
    with pytest.raises(RuntimeError, match="not built for a Packed"):
        model.load_state_dict(expanded.state_dict())


def test_what_cannot_run_on_the_kernels_is_right_or_raises(pair):
    ours, stock = pair("fp4")
    ours.model.layers[0].mlp.experts.act_fn.register_forward_hook(lambda *_: None)
    assert_same_logits(ours, stock)
    with pytest.raises(ValueError, match="act_fn has a hook, and only the kernels"):
        logits(adapted(copy.deepcopy(ours)))
    with pytest.raises(ValueError, match="is a Packed that requires grad"):
        logits(ours.requires_grad_())


@pytest.mark.full
def test_it_generates_and_compiles(pair):
    ours, stock = map(adapted, pair())
    prompt = {"input_ids": token_batch(0), "max_new_tokens": 3, "do_sample": False}
    assert torch.equal(ours.generate(**prompt), stock.generate(**prompt))
    block, x = ours.base_model.model.model.layers[0].mlp, torch.randn(1, 5, 64)
    assert torch.equal(torch.compile(block, fullgraph=True, backend="aot_eager")(x)[0], block(x)[0])


def with_bitsandbytes(family, **how):
    model = sixteen_bit(family).float()
    for name in stacks_of(model):
        owner, _, weight = name.rpartition(".")
        replace_parameter_4bit(model.get_submodule(owner), weight, **how)
    return model


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "llama4_text"])
def test_apply_takes_bitsandbytes_parameters(family, log):
    model = with_bitsandbytes(family, compress_statistics=True)
    expected = results(model)
    model.zero_grad()
    assert is_packed(apply(model))
    assert_same_results(results(model), expected)
    assert model.state_dict().keys() == sixteen_bit(family).state_dict().keys()
    assert log == ["INFO tileweave_transformers swapped experts: 2; left nothing"]


def test_apply_refuses_fp4_and_changes_nothing():
    model = with_bitsandbytes("mixtral", quant_type="fp4")
    keys = model.state_dict().keys()
    with pytest.raises(ValueError, match=r"layers.0.mlp.experts .* FP4, not NF4"):
        apply(model)
    assert model.state_dict().keys() == keys


@pytest.mark.parametrize("kind", ["fp8", "fp4"])
def test_apply_takes_transformers_fp8_experts(checkpoint, kind, monkeypatch, tmp_path):
    """transformers builds them only beside a GPU, so its check is turned off."""
    folder, expanded = checkpoint(kind)
    quantizer = transformers.quantizers.auto.FineGrainedFP8HfQuantizer
    monkeypatch.setattr(quantizer, "validate_environment", lambda *_, **__: None)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert isinstance(model.model.layers[1].mlp.experts, finegrained_fp8.FP8Experts)
    assert is_packed(apply(model))
    for name, stack in stacks_of(model).items():
        assert torch.equal(stack.dequantize(), expanded.get_parameter(name))
    x, routes = torch.randn(5, 64).bfloat16(), torch.rand(5, 4).topk(2)[::-1]
    ours, stock = (each.model.layers[1].mlp.experts(x, *routes) for each in (model, expanded))
    assert relative_error(ours, stock) < 0.02
    with pytest.raises(ValueError, match="other layers are in transformers' quantised form"):
        model.save_pretrained(tmp_path / "saved")


def test_apply_takes_transformers_mxfp4_experts(checkpoint):
    """The swizzled tensors come from a GPU kernel of the hub, so theirs here are stand-ins."""

    def swizzled(tensor):
        layout = SimpleNamespace(unswizzle_data=lambda data: data.flip(1))
        return SimpleNamespace(storage=SimpleNamespace(layout=layout, data=tensor.mT.flip(1)))

    folder, expanded = checkpoint("mxfp4")
    model, stored = copy.deepcopy(expanded.float()), read_shards(folder)
    model.config.quantization_config = SETTINGS["mxfp4"]
    for number, layer in enumerate(model.model.layers):
        experts = mxfp4.Mxfp4GptOssExperts(model.config)
        for name in ("gate_up_proj", "down_proj"):
            key = f"model.layers.{number}.mlp.experts.{name}"
            getattr(experts, f"{name}_bias").copy_(stored[f"{key}_bias"])
            del experts._parameters[name]
            setattr(experts, name, swizzled(stored[f"{key}_blocks"].flatten(2)))
            scales = SimpleNamespace(weight_scale=swizzled(stored[f"{key}_scales"]))
            setattr(experts, f"{name}_precision_config", scales)
        layer.mlp = mxfp4.Mxfp4GptOssMLP(layer.mlp.router, experts)
    assert is_packed(apply(model))
    assert not hasattr(model.config, "quantization_config")
    assert_same_results(results(adapted(model)), results(adapted(expanded)))
