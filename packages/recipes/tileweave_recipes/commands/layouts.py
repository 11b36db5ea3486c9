"""`tileweave layouts`: ranks the ways to train a model on a number of devices."""

import argparse
import shlex
from collections.abc import Iterator, Sequence
from operator import attrgetter
from pathlib import Path

from tabulate import tabulate

from tileweave_plan.hardware import Hardware
from tileweave_recipes.commands.arguments import count
from tileweave_recipes.compose import compose, config_dir, find_hardware
from tileweave_recipes.config import Config
from tileweave_recipes.planning.estimate import describe_export, estimate, format_bytes
from tileweave_recipes.training import layouts
from tileweave_recipes.training.layouts import BATCH, MICRO_BATCH, RECOMPUTE, SIZES, Candidate

_MOST_DEVICES = 2**20


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="tileweave layouts",
        description="Rank the layouts of a training job by estimated memory and speed, and print "
        "the command that trains the best. It needs no accelerator and allocates no model.",
    )
    add = parser.add_argument
    add("overrides", nargs="*", metavar="KEY=VALUE", help="as for tileweave train; these are kept")
    add("--devices", type=count, required=True, metavar="N", help="on all hosts together")
    add(
        "--hardware",
        default="h100-sxm",
        metavar="NAME",
        help="a name in configs/hardware, or a TOML file (default: %(default)s)",
    )
    add("--top", type=count, default=10, metavar="N", help="rows to show (default: %(default)s)")
    add("--config-dir", type=Path, help="your own config folder")
    arguments = parser.parse_intermixed_args(argv)
    if arguments.devices > _MOST_DEVICES:
        parser.error(f"--devices {arguments.devices} is past the limit of {_MOST_DEVICES}")
    hardware, folder = find_hardware(arguments.hardware), arguments.config_dir
    if not hardware.memory_bytes:
        raise ValueError(
            f"the hardware file {arguments.hardware} does not say how much memory a device has; "
            "add memory_bytes"
        )
    words = _with_recipe(arguments.overrides)
    job, fixed = _load(words, folder, hardware)
    ranked = layouts.rank_layouts(job, arguments.devices, hardware, fixed)
    best = ranked[0]
    print(*_describe(job, ranked, hardware), "", sep="\n")
    rows = [_row(each, hardware) for each in ranked[: arguments.top]]
    print(
        tabulate(rows, "keys", "plain", disable_numparse=True, stralign="right"),
        end="\n\n",
        flush=True,
    )
    if not best.fits:
        raise ValueError(
            f"no layout fits: the smallest needs {format_bytes(best.num_bytes)} a rank; use more "
            "devices, a shorter train.seq_length, or fix fewer settings"
        )
    keys = [key for key in (*SIZES, MICRO_BATCH, RECOMPUTE) if key not in _keys(words)]
    if (batch := best.config.train.global_batch_size) != job.train.global_batch_size:
        print(f"No layout that fits divides the batch, so it grows to {batch} sequences.")
        keys.append(BATCH)
    keys += ["train.device"] * ("train.device" not in _keys(words))
    words += [f"{key}={str(attrgetter(key)(best.config)).lower()}" for key in keys]
    print("To train the best (on several hosts, under torchrun or Slurm):")
    print("tileweave train", shlex.join(["--config-dir", str(folder)] * bool(folder) + words))


def _keys(words: Sequence[str]) -> dict[str, str]:
    return {word.lstrip("+").partition("=")[0]: word.partition("=")[2] for word in words}


def _with_recipe(words: Sequence[str]) -> list[str]:
    """A preset alone would get the tiny model's FP32 and its batches of 16 short sequences."""
    given = _keys(words)
    recipes = {path.stem for path in config_dir().glob("recipe/*.yaml")}
    lacks = "recipe" not in given and given.get("model") in recipes
    return [f"recipe={given['model']}", *words] if lacks else [*words]


def _load(words: list[str], folder: Path | None, hardware: Hardware) -> tuple[Config, set[str]]:
    """The job, and the keys that the user has fixed. A recipe's own layout is not one of those."""
    from tileweave_recipes.training.preflight import Machine, complete

    raw, fixed = compose(words, folder), set(_keys(words))
    if raw.train.device not in ("auto", hardware.device):
        raise ValueError(
            f"train.device={raw.train.device}, but {hardware.name} has device={hardware.device!r}; "
            "name another --hardware"
        )
    raw.train.device = hardware.device
    if (option := _keys(words).get("layout", "auto")) != "auto":
        named = compose([f"layout={option}"], folder).layout
        for name in ("ep", "tp", "pp", "dp"):
            if name in named and f"layout.{name}" not in fixed:
                raw.layout[name] = named[name]
                fixed.add(f"layout.{name}")
    if raw.layout.stages and "layout.pp" not in fixed:
        raw.layout.pp = len(raw.layout.stages)
        fixed.add("layout.pp")
    return complete(raw, Machine(here=False)), fixed


def _describe(job: Config, ranked: Sequence[Candidate], hardware: Hardware) -> Iterator[str]:
    train, num_devices = job.train, ranked[0].config.layout.num_ranks
    yield (
        f"{estimate(ranked[0].config).num_parameters:,} parameters in {train.dtype}, "
        f"{job.framework.name} with kernels={job.kernels.backend}, "
        f"{train.global_batch_size} sequences of {train.seq_length} tokens a step"
    )
    yield "The model {}: {}".format(*describe_export(job))
    hosts = f"{hardware.ranks_per_host} a host" if hardware.ranks_per_host else "on one host"
    yield f"{num_devices} x {hardware.name}, {format_bytes(hardware.memory_bytes)} each, {hosts}"
    yield (
        f"{sum(each.fits for each in ranked)} of {len(ranked)} layouts fit in "
        f"{layouts.USABLE_SHARE:.0%} of that. Memory is estimated. Times are simulated at peak "
        "rates with even routing, not measured."
    )


def _row(each: Candidate, hardware: Hardware) -> dict[str, object]:
    train, share = each.config.train, each.num_bytes / hardware.memory_bytes
    return {
        **each.config.layout.sizes,
        "micro-batch": train.micro_batch_size,
        "recompute": "yes" if train.recompute else "no",
        "memory": format_bytes(each.num_bytes),
        "of device": f"{share:.0%}" if each.fits else f"too much, {share:.0%}",
        "experts cross hosts": "yes" if each.placement.crosses_hosts else "no",
        "transport": each.placement.transport,
        "MoE s": f"{each.time.moe_seconds:#.4g}",
        "step s": f"{each.time.seconds:#.4g}",
        "tokens/s": f"{each.tokens_per_second:,.0f}",
    }
