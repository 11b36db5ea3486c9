"""Arguments that the benchmarks share."""

import argparse
from pathlib import Path

import tileweave


def use_tile_table(parser: argparse.ArgumentParser, path: Path | None) -> None:
    try:
        tileweave.use_tile_table(path)
    except ValueError as error:
        parser.error(str(error))
