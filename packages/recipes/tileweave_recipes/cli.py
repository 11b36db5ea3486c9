"""The `tileweave` command. It imports only what the chosen command needs."""

import sys
from importlib import import_module

from tileweave_recipes.machine.signals import drop_closed_output

# Command -> ("module:function", summary). Each function is `main(argv: list[str]) -> int`.
_COMMANDS = {
    "layouts": (".commands.layouts:main", "rank the ways to train a model on a number of devices"),
    "train": (".commands.train:main", "train a recipe, or sweep over several with -m"),
    "evaluate": (".commands.trained:evaluate", "print a trained model's loss and perplexity"),
    "sample": (".commands.trained:sample", "continue a text with a trained model"),
    "export": (".commands.trained:export", "write a trained model as a Hugging Face folder"),
    "report": (".commands.report:main", "redraw the table and picture of a run or sweep"),
    "plan": (".commands.plan:main", "build, verify, simulate and export a plan"),
    "compile": (".commands.compile:main", "compile a config's kernels ahead of time"),
    "doctor": (
        "tileweave_bench.doctor:main",
        "list devices and versions; check backends and transports",
    ),
    "qualify": (
        "tileweave_bench.qualify.command:main",
        "run and record the checks and benchmarks for this device",
    ),
    "bench moe": ("tileweave_bench.moe.command:main", "time the expert FFN beside its peers"),
    "bench fp8": (
        "tileweave_bench.moe.fp8:main",
        "time FP8 experts beside BF16 and Transformer Engine",
    ),
    "bench mhc": ("tileweave_bench.mhc.command:main", "time the mHC boundary beside its peers"),
    "bench counts": (
        "tileweave_bench.counts:main",
        "count the GPU kernels' memory, padding and spills",
    ),
    "bench step": (
        "tileweave_bench.step:main",
        "time whole training steps beside the stock layers",
    ),
    "bench peers": ("tileweave_bench.moe.external:main", "install kt-kernel and zentorch"),
    "bench model": (
        "tileweave_bench.model:main",
        "time a Hugging Face MoE's fine-tuning and generation",
    ),
}


def main(argv: list[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    for command, (target, _) in _COMMANDS.items():
        name = command.split()
        if words[: len(name)] == name:
            module, function = target.split(":")
            run = getattr(import_module(module, __package__), function)
            try:
                return run(words[len(name) :])
            except KeyboardInterrupt:
                return 130
            except BrokenPipeError:
                drop_closed_output()
                return 141
    if words == ["--version"]:
        from tileweave_recipes.machine.versions import installed_version

        print("tileweave", installed_version("tileweave") or "(a checkout that is not installed)")
        return 0
    if not words or words[-1] in ("-h", "--help"):
        print(_usage())
        return 0
    print(f"tileweave: {' '.join(words[:2])!r} is not a command\n\n{_usage()}", file=sys.stderr)
    return 2


def _usage() -> str:
    rows = [f"  {command:<14}{summary}" for command, (_, summary) in _COMMANDS.items()]
    return "\n".join(
        [
            "usage: tileweave COMMAND [ARGUMENTS]",
            "",
            *rows,
            "",
            "`tileweave COMMAND --help` describes one; `tileweave --version` prints the version.",
        ]
    )
