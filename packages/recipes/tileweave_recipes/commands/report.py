"""`tileweave report`: redraws the table and picture of a run or sweep."""

import argparse
from pathlib import Path

from tileweave_recipes.reports.report import write_report


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="tileweave report",
        description="Print the table of a run or sweep, and write report.txt and report.png.",
    )
    parser.add_argument("folder", type=Path, help="a job's folder, or any folder above some")
    write_report(parser.parse_args(argv).folder)
