"""`tileweave evaluate`, `sample` and `export`."""

import argparse
import math
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tileweave_recipes.machine import signals


def evaluate(argv: list[str]) -> None:
    parser = _parser(
        "evaluate",
        "Print a trained model's loss and perplexity on the data that its run held out, or on all "
        "of data.path=PATH.",
    )
    arguments = _parse(parser, argv)
    from tileweave_recipes.trained.evaluate import evaluate

    _use_run(arguments, evaluate)


def sample(argv: list[str]) -> None:
    parser = _parser("sample", "Continue a text with a trained model.")
    add = parser.add_argument
    add("--prompt", default="", metavar="TEXT", help="default: none, which begins a document")
    add("--chat", action="store_true", help="answer the prompt, through the chat template")
    add("--max-tokens", type=int, default=200, metavar="N", help="default: %(default)s")
    add("--temperature", type=float, default=0.0, help="default: 0, which takes the likeliest")
    add("--seed", type=int, default=0, help="default: %(default)s")
    arguments = _parse(parser, argv)
    for name, limit in (("max_tokens", 2**31), ("temperature", math.inf), ("seed", 2**63)):
        if not 0 <= (value := getattr(arguments, name)) < limit:
            parser.error(f"--{name.replace('_', '-')} {value} must be from 0 to below {limit}")
    from tileweave_recipes.trained.sample import Request, sample

    request = Request(*(getattr(arguments, name) for name in Request._fields))
    _use_run(arguments, lambda run: sample(run, request))


def export(argv: list[str]) -> None:
    parser = _parser("export", "Write a trained model and its tokenizer for transformers.")
    parser.add_argument("target", type=Path, metavar="FOLDER", help="a new or empty folder")
    arguments = _parse(parser, argv)
    from tileweave_recipes.trained.export import export

    _use_run(arguments, lambda run: export(run, arguments.target), loads=False)


def _parser(command: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"tileweave {command}", description=description)
    parser.add_argument("run", type=Path, metavar="RUN", help="a job's folder, or one checkpoint")
    return parser


def _parse(parser: argparse.ArgumentParser, argv: list[str]) -> argparse.Namespace:
    examples = "such as data.path=test.txt, layout.ep=8 or train.device=cpu"
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", default=[], help=examples)
    arguments = parser.parse_intermixed_args(argv)
    if stray := [word for word in arguments.overrides if "=" not in word]:
        parser.error(f"{stray[0]!r} is not KEY=VALUE")
    return arguments


def _use_run(arguments: Any, work: Callable[[Any], str], loads: bool = True) -> None:
    from tileweave_recipes.trained.run import Run
    from tileweave_recipes.training import ranks

    with signals.on_stop_signal(signals.interrupt), ExitStack() as stack:
        # The frameworks print as they start. Only the result goes to standard output.
        stack.callback(os.close, output := os.dup(1))
        stack.callback(os.dup2, output, 1)
        stack.callback(sys.stdout.flush)
        os.dup2(2, 1)
        result = work(Run.open(arguments.run, arguments.overrides, loads))
    if ranks.is_first():
        print(result)
