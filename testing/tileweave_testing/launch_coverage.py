"""Finds the kernels that a real trainer launches and `tileweave compile` leaves out.

It notes what each launch would compile, and neither compiles nor runs it. It needs a process in
which Triton's interpreter was never on.
"""

from unittest.mock import patch

import torch
from triton.runtime import JITFunction

from tileweave_kernels.triton import TritonBackend
from tileweave_kernels.triton.offline import compile_only
from tileweave_recipes.compose import load_config
from tileweave_recipes.data.batches import Batches
from tileweave_recipes.machine.launch import launch
from tileweave_recipes.planning.precompile import rehearsals
from tileweave_recipes.trainers import BUILT_IN, load_framework


def check(jobs):
    """Each job is a string of overrides that makes two ranks."""
    preload = [name for framework in BUILT_IN for name in load_framework(framework).preload]
    launch(2, "cpu", _check_rank, jobs, preload=[__name__, *preload], timeout_seconds=200)


def _check_rank(device, jobs):
    # Results that no kernel wrote are then zeros, which a framework can go on with.
    with (
        patch.object(TritonBackend, "unavailable", return_value=None),
        patch.object(torch, "empty_like", torch.zeros_like),
        patch.object(torch.Tensor, "new_empty", torch.Tensor.new_zeros),
    ):
        for words in jobs:
            _check_job(device, words)


def _check_job(device, words):
    small = ["kernels=triton", "train.device=cpu", "train.global_batch_size=2"]
    config = load_config([*small, *words.split()])
    trainer = load_framework(config.framework.name).build(config, device)
    batches = Batches(config).training(trainer.data_rank, device)
    launched = _variants(
        [lambda: trainer.evaluate(batches), lambda: trainer.train_step(batches, 0)]
    )
    trainer.close()
    assert len(launched) > 5
    missed = launched - _variants(rehearse for _, rehearse in rehearsals(config, 90))
    assert not missed, f"{words} also launches {sorted(name for name, _ in missed)}"


def _variants(actions):
    seen = set()

    def note(function, key, *_):
        seen.add((function.__name__, key))

    with patch.object(JITFunction, "_do_compile", note), compile_only(90):
        for action in actions:
            action()
    return seen
