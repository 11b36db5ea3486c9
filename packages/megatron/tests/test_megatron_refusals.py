"""What the adapter cannot honour is refused by name, before any layer is built."""

import copy
import importlib
from dataclasses import dataclass, fields
from functools import partial

import megatron.core
import pytest
import torch
import torch.nn.functional as F
from megatron.core.transformer import ModuleSpec, TransformerConfig, TransformerLayer
from megatron.core.transformer.hyper_connection_transformer_layer import (
    HyperConnectionTransformerLayer,
)
from megatron.core.transformer.moe.experts import SequentialMLP
from megatron.core.transformer.moe.moe_layer import MoELayer

import tileweave_megatron
from tileweave_megatron import settings, with_tileweave
from tileweave_testing.adapters import watch_log
from tileweave_testing.megatron_job import transformer_config
from tileweave_testing.megatron_specs import SPECS, stack_spec

RULES = settings.REFUSED | settings.REFUSED_WITH_MOE
KEPT = settings.MEGATRONS_DISPATCH | settings.MEGATRONS_MHC
TABLES = (settings.HONOURED, settings.REPLACED, settings.DEPENDENT, RULES, KEPT)


def swap(options=None, **changes):
    """Sets the changes afterwards, since Megatron refuses many of them on a CPU."""
    config = transformer_config()
    spec = SPECS["layer"](config)
    vars(config).update(changes)
    return with_tileweave(spec, config, **options or {})


def test_every_moe_mhc_and_activation_field_is_classified():
    assert settings.unclassified_fields() == []


def test_each_classified_name_is_a_field_and_has_one_class():
    names = [name for table in TABLES for name in table]
    assert len(names) == len(set(names))
    assert set(names) <= {field.name for field in fields(TransformerConfig)}


def test_a_field_newer_than_the_adapter_is_refused_once_it_is_set(monkeypatch):
    @dataclass
    class Newer(TransformerConfig):
        moe_novelty: bool = False

    monkeypatch.setattr(settings, "TransformerConfig", Newer)
    assert settings.unclassified_fields() == ["moe_novelty"]
    swap(moe_novelty=False)
    with pytest.raises(ValueError, match=r"moe_novelty=True: .*; set moe_novelty=False"):
        swap(moe_novelty=True)


@pytest.mark.parametrize("name", RULES)
def test_a_refused_setting_is_named_with_the_way_out(name):
    with pytest.raises(ValueError, match=f"- {name}='other': .+; set {name}="):
        swap(**{name: "other"})


def test_all_refusals_come_at_once():
    with pytest.raises(ValueError, match=r"(?s)batch_invariant_mode.*activation_func=mish"):
        swap(activation_func=F.mish, batch_invariant_mode=True)


@pytest.mark.parametrize("name", settings.MEGATRONS_DISPATCH)
@pytest.mark.parametrize(
    "options", [{"dispatch": "tileweave"}, {"transport": "push"}, {"capacity": 9}]
)
def test_our_dispatch_does_not_give_way_when_it_is_named(name, options):
    with pytest.raises(ValueError, match=f"- {name}='other' .+; leave {next(iter(options))}="):
        swap(options, **{name: "other"})
    with watch_log() as log:
        swap(**{name: "other"})
    assert log[0].startswith(f"INFO the job has {name}='other' (")
    assert log[0].endswith("so dispatch 'auto' chose 'megatron'")


@pytest.mark.parametrize("name", settings.MEGATRONS_MHC)
def test_mhc_gives_way_to_megatrons_unless_it_is_shifted(name):
    with watch_log() as log:
        assert swap(**{name: "other"}).module is HyperConnectionTransformerLayer
    assert any(line.startswith(f"WARNING mHC is set beside {name}='other'") for line in log)
    with pytest.raises(ValueError, match=f"- {name}='other' .+ not shifted"):
        swap({"shifted": True}, **{name: "other"})


@pytest.mark.parametrize("name", ["mtp_num_layers", "fused_residual_rmsnorm"])
def test_what_no_mhc_can_run_under_the_overlap_schedule_is_named(name):
    with pytest.raises(ValueError, match=f"- {name}=1: .*overlap"):
        swap(overlap_moe_expert_parallel_comm=True, **{name: 1})
    swap(overlap_moe_expert_parallel_comm=True, enable_mhc_connections=False, **{name: 1})


@pytest.mark.parametrize("name", ["fp8", "fp4", "quant_recipe", "use_kitchen"])
def test_experts_that_are_not_quantised_are_named(name):
    with watch_log() as log:
        swap(params_dtype=torch.bfloat16, **{name: "other"})
    assert log[0] == (
        f"WARNING Tileweave's kernels do not follow {name}, so the routed experts, mlp.experts of "
        "every MoE layer, stay in torch.bfloat16"
    )


def test_megatrons_dispatch_has_no_transport():
    with pytest.raises(ValueError, match="transport='pull' is for Tileweave's dispatch"):
        swap({"dispatch": "megatron", "transport": "pull"})


def test_settings_of_the_experts_are_free_without_experts():
    config = transformer_config(num_moe_experts=None, activation_func=F.mish, add_bias_linear=True)
    assert with_tileweave(SPECS["layer"](config), config).module is not TransformerLayer


def test_the_shifted_form_refuses_what_it_cannot_carry():
    with pytest.raises(ValueError, match="set enable_mhc_connections=True"):
        swap({"shifted": True}, enable_mhc_connections=False)
    with pytest.raises(ValueError, match="set overlap_moe_expert_parallel_comm=False"):
        swap({"shifted": True}, overlap_moe_expert_parallel_comm=True)
    config = transformer_config()
    with pytest.raises(ValueError, match="set mhc_learned_output_contract=False"):
        with_tileweave(stack_spec(config), config, shifted=True)


@pytest.mark.parametrize("keyword", ["dispatch", "backend", "transport", "capacity", "timeout"])
def test_a_wrong_keyword(keyword):
    with pytest.raises((ValueError, TypeError), match=f"{keyword}.*'warp'"):
        swap({keyword: "warp"})


def test_arguments_of_the_wrong_kind():
    config = transformer_config()
    spec = SPECS["layer"](config)
    with pytest.raises(TypeError, match="spec is a TransformerConfig"):
        with_tileweave(config, spec)
    with pytest.raises(TypeError, match="config is a NoneType"):
        with_tileweave(spec)
    with pytest.raises(TypeError, match="spec builds SequentialMLP"):
        with_tileweave(ModuleSpec(SequentialMLP), config)
    with pytest.raises(ValueError, match="nothing to swap"):
        swap(num_moe_experts=None, enable_mhc_connections=False)


@pytest.mark.parametrize("parent", [TransformerLayer, MoELayer, SequentialMLP])
def test_a_users_subclass_is_not_dropped(parent):
    config = transformer_config()
    spec = copy.deepcopy(SPECS["layer"](config))
    custom, mlp = type("Custom", (parent,), {}), spec.submodules.mlp
    if parent is TransformerLayer:
        spec.module = custom
    elif parent is MoELayer:
        spec.submodules.mlp = partial(custom, **mlp.keywords)
    else:
        mlp.keywords["submodules"].experts = custom
    with pytest.raises(ValueError, match="is Custom, whose own behaviour would be lost"):
        with_tileweave(spec, config)


def test_another_version_of_megatron(monkeypatch):
    monkeypatch.setattr(megatron.core, "__version__", "0.16.1")
    with pytest.raises(ImportError, match=r"0\.21, and 0\.16\.1 is installed: pip install"):
        importlib.reload(tileweave_megatron)
