"""Arguments that the benchmarks share."""

import argparse
from pathlib import Path

import tileweave


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def use_tile_table(parser: argparse.ArgumentParser, path: Path | None) -> None:
    try:
        tileweave.use_tile_table(path)
    except ValueError as error:
        parser.error(str(error))
