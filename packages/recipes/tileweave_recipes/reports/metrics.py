"""`metrics.jsonl`, the progress bar and TensorBoard: what the first rank shows of each step."""

import json
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from tqdm import tqdm

from tileweave_recipes.config import TrainConfig
from tileweave_recipes.machine.files import read_text, replace_text
from tileweave_recipes.machine.versions import installed_version
from tileweave_recipes.reports.outputs import BOARD, METRICS

Row = dict[str, Any]

_REQUIRED = ("step", "loss", "tokens_per_second", "peak_memory_bytes")

_logger = logging.getLogger(__name__)


def read_metrics(folder: Path | str) -> list[Row]:
    """One row a step. A last line that a kill cut short is left out."""
    path, rows = Path(folder) / METRICS, []
    lines = read_text(path).split("\n") if path.exists() else []
    for number, line in enumerate(lines, 1):
        if not (line := line.lstrip("\ufeff").strip()):
            continue
        try:
            row = json.loads(line)
        except json.JSONDecodeError as error:
            if number == len(lines):
                break
            raise ValueError(
                f"{path}, line {number}: broken JSON at column {error.colno} ({error.msg}); "
                "mend or delete the line"
            ) from error
        if not isinstance(row, dict) or any(
            type(row.get(k)) not in (int, float) for k in _REQUIRED
        ):
            raise ValueError(f"{path}, line {number}: a step needs numbers for {_REQUIRED}")
        rows.append(row)
    return rows


@contextmanager
def recorder(folder: Path, train: TrainConfig, steps_done: int) -> Iterator[Callable[[Row], None]]:
    """Yields a function that records a row. Rows after `steps_done` are about to be redone."""
    kept = [row for row in read_metrics(folder) if row["step"] <= steps_done]
    replace_text(folder / METRICS, "".join(json.dumps(row) + "\n" for row in kept))

    with ExitStack() as stack:
        stream = stack.enter_context((folder / METRICS).open("a", buffering=1))
        board = None
        if train.tensorboard and installed_version("tensorboard"):
            from torch.utils.tensorboard import SummaryWriter

            writer = SummaryWriter(str(folder / BOARD), purge_step=steps_done + 1)
            board = stack.enter_context(writer)
        elif train.tensorboard:
            _logger.warning("tensorboard is not installed, so no TensorBoard log is written")
        # A log file gets a line now and then, not ten a second.
        interval = 0.1 if sys.stderr.isatty() else 10
        bar = stack.enter_context(
            tqdm(total=train.steps, initial=steps_done, unit="step", mininterval=interval)
        )

        def record(row: Row) -> None:
            stream.write(json.dumps(row) + "\n")
            for name, value in row.items():
                if board and isinstance(value, float):
                    board.add_scalar(name, value, row["step"])
            speed = f"{row['tokens_per_second']:,.0f} tokens/s"
            bar.set_postfix_str(f"loss {row['loss']:.3f}, {speed}", refresh=False)
            bar.update()

        yield record
