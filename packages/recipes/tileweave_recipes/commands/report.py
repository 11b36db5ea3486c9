"""`tileweave report`: redraws the table and picture of a run or sweep."""

import argparse
import sys
from pathlib import Path

from tileweave_recipes.reports.report import write_report


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="tileweave report",
        description="Print the table of a run or sweep, and write report.txt and report.png.",
    )
    parser.add_argument("folder", type=Path, help="a job's folder, or any folder above some")
    try:
        write_report(parser.parse_args(argv).folder)
    except (ValueError, OSError) as error:
        print(f"tileweave report: {error}", file=sys.stderr)
        return 1
    return 0
