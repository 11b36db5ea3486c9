"""The command-line options that the benchmarks share."""

import argparse
from pathlib import Path
from typing import Any

import torch

import tileweave
from tileweave_bench.harness.precision import training_dtype
from tileweave_recipes.commands.arguments import count

_OPTIONS: dict[str, dict[str, Any]] = {
    "--device": {"choices": ("cuda", "cpu"), "help": "default: cuda, if there is a GPU"},
    "--dtype": {
        "choices": ("bfloat16", "float16", "float32"),
        "help": "default: bfloat16, or float32 on a processor that lacks it",
    },
    "--rounds": {"type": count, "default": 9, "help": "turns of each (default: %(default)s)"},
    "--tile-table": {"type": Path, "metavar": "FILE", "help": "tile sizes from the tile sweep"},
}


def make_parser(name: str, description: str | None, *shared: str) -> argparse.ArgumentParser:
    """With the shared options that are named, or else with all of them."""
    parser = argparse.ArgumentParser(f"tileweave bench {name}", description=description)
    for option in shared or _OPTIONS:
        parser.add_argument(option, **_OPTIONS[option])
    spellings = ("--output-dir", "--output", "--out")
    parser.add_argument(*spellings, type=Path, default=Path("outputs/bench"), metavar="FOLDER")
    parser.set_defaults(device=None, dtype=None, tile_table=None)
    return parser


def parse(parser: argparse.ArgumentParser, argv: list[str]) -> argparse.Namespace:
    """Makes `device` and `dtype` torch's objects, and puts the tile table to use."""
    args = parser.parse_intermixed_args(argv)
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: torch finds no CUDA device; pass --device cpu")
    args.device = torch.device(args.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    args.dtype = getattr(torch, args.dtype) if args.dtype else training_dtype(args.device)
    try:
        tileweave.use_tile_table(args.tile_table)
    except ValueError as error:
        parser.error(str(error))
    return args
