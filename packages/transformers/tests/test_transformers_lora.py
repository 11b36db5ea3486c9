"""PEFT's adapters of the experts' weights run in the kernels, and PEFT behaves as without them."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.nn.utils import parametrize

from tileweave_kernels.reference.accuracy import relative_error
from tileweave_testing.adapters import watch_calls
from tileweave_testing.transformers_cases import (
    assert_same_results,
    results,
    tiny_model,
    token_batch,
)
from tileweave_transformers import apply

BOTH = ["experts.gate_up_proj", "experts.down_proj"]


def settings(targets=BOTH, **changes):
    given = {"r": 3, "lora_alpha": 5, "init_lora_weights": False, "target_modules": []} | changes
    return peft.LoraConfig(target_parameters=targets, task_type="CAUSAL_LM", **given)


def adapted(model, *targets, **changes):
    torch.manual_seed(1)
    return peft.get_peft_model(model, settings(*targets, **changes))


def pair(family="mixtral", *targets, **changes):
    models = tiny_model(family), apply(tiny_model(family))
    return [adapted(model, *targets, **changes) for model in models]


def ranks_used(model):
    """Of the LoRAs that the last layer hands to the kernels."""
    with watch_calls(keywords := {}), torch.no_grad():
        model(token_batch(0))
    return [each and each.a.shape[1] for each in keywords["lora"]]


@torch.no_grad()
def assert_same_logits(ours, stock):
    assert relative_error(ours(token_batch(0)).logits, stock(token_batch(0)).logits) < 1e-4


@pytest.mark.parametrize("apply_first", [False, True])
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "llama4_text"])
def test_gradients_are_pefts_and_nothing_is_merged(family, apply_first, monkeypatch, log):
    expected, model = results(adapted(tiny_model(family))), tiny_model(family)
    model = adapted(apply(model)) if apply_first else apply(adapted(model))
    monkeypatch.delattr(parametrize, "register_parametrization")
    assert_same_results(results(model), expected)
    assert ranks_used(model) == [3, 3]
    assert not [line for line in log if line.startswith("WARNING")]


def test_one_weight_beside_other_adapters_under_checkpointing():
    stock, ours = pair("mixtral", BOTH[1:], target_modules=["q_proj"], use_rslora=True)
    ours.activation_checkpointing_enable()
    assert_same_results(results(ours.train()), results(stock))
    assert ranks_used(ours) == [None, 3]


@pytest.mark.filterwarnings("ignore:All adapters are already merged")
def test_adapters_are_switched_summed_disabled_and_merged():
    stock, ours = models = pair()
    for model in models:
        torch.manual_seed(2)
        model.add_adapter("other", settings(r=4, lora_alpha=2))
    for active, rank in (("other", 4), (["default", "other"], 7), ("default", 3)):
        for model in models:
            model.base_model.set_adapter(active)
            model.zero_grad()
        assert_same_results(results(ours), results(stock))
        assert ranks_used(ours) == [rank, rank]
    with ours.disable_adapter():
        assert_same_logits(ours, tiny_model("mixtral"))
    for change, rank in ((ours.merge_adapter, None), (ours.unmerge_adapter, 3)):
        change()
        assert_same_logits(ours, stock)
        assert ranks_used(ours) == [rank, rank]
    assert ranks_used(copy.deepcopy(ours)) == [3, 3]
    assert_same_logits(ours.merge_and_unload(), stock)


@pytest.mark.parametrize("family", ["mixtral", "llama4_text"])
def test_two_threads_through_one_model_give_stocks_logits(family):
    stock, ours = pair(family)
    together = threading.Barrier(2, timeout=60)

    def meet(*_):
        together.wait()

    for name, _ in ours.named_modules():  # Both threads are then inside each pair of wrappers.
        if name.endswith("experts.base_layer.lora_A"):
            wrapper = ours.get_submodule(name.removesuffix(".lora_A"))
            wrapper.get_delta_factors = lambda n, own=wrapper.get_delta_factors: meet() or own(n)
    with ThreadPoolExecutor(2) as pool:
        found = [*pool.map(lambda seed: ours(token_batch(seed)).logits, range(2))]
    for seed, logits in enumerate(found):
        assert relative_error(logits, stock(token_batch(seed)).logits) < 1e-4


def hook_the_activation(model):
    experts = model.get_base_model().model.layers[1].mlp.experts.get_base_layer()
    experts.act_fn.register_forward_hook(lambda _, inputs, output: output / 2)


@pytest.mark.parametrize(
    ("family", "targets", "change", "reason"),
    [
        ("mixtral", BOTH, hook_the_activation, "act_fn has a hook"),
        ("mixtral", BOTH, lambda m: m.set_experts_implementation("eager"), "set to 'eager'"),
        ("gpt_oss", [*BOTH, "experts.down_proj_bias"], id, "down_proj_bias is not one of"),
    ],
)
def test_what_the_kernels_cannot_take_goes_pefts_way(family, targets, change, reason, log):
    stock, ours = pair(family, targets)
    change(stock), change(ours)
    assert_same_results(results(ours), results(stock))
    assert any(reason in line and "PEFT merges that LoRA" in line for line in log)


def test_trainer_gives_stocks_losses_and_files(tmp_path):
    def train(model, folder):
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=3,
            per_device_train_batch_size=2,
            learning_rate=1e-2,
            logging_steps=1,
            save_steps=3,
            use_cpu=True,
        )
        data = [{"input_ids": row, "labels": row} for row in token_batch(3, rows=6)]
        (trainer := transformers.Trainer(model, arguments, train_dataset=data)).train()
        losses = [entry["loss"] for entry in trainer.state.log_history[:3]]
        return losses, load_file(folder / "checkpoint-3/adapter_model.safetensors")

    stock, ours = pair(init_lora_weights=True)
    expected, actual = train(stock, tmp_path / "stock"), train(ours, tmp_path)
    assert actual[0] == pytest.approx(expected[0], rel=1e-4)
    assert_same_results(actual[1], expected[1])
    saved = tmp_path / "checkpoint-3"
    assert_same_logits(peft.PeftModel.from_pretrained(tiny_model("mixtral"), saved), ours)
    (loaded := apply(tiny_model("mixtral"))).load_adapter(saved)
    assert_same_logits(loaded, stock)
    assert ranks_used(loaded) == [3, 3]
