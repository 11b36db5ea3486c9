"""Loads a framework's pickles as data."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

_SWITCH = "TORCH_FORCE_WEIGHTS_ONLY_LOAD"


@contextmanager
def only_known_classes(*classes: Any) -> Iterator[None]:
    """Each `torch.load` builds only tensors, containers and `classes`, whatever it is asked."""
    before = os.environ.get(_SWITCH)
    os.environ[_SWITCH] = "1"
    try:
        with torch.serialization.safe_globals([*classes]):
            yield
    finally:
        del os.environ[_SWITCH]
        if before is not None:
            os.environ[_SWITCH] = before


def describe_error(error: BaseException) -> str:
    """One line. torch's own refusal ends with advice on how to run the pickle after all."""
    if found := re.search(r"GLOBAL ([\w.]+)|disallowed class '([\w.]+)", str(error)):
        return (
            f"a pickle in it calls {found[1] or found[2]}, which no checkpoint of Tileweave's does"
        )
    return f"{type(error).__name__}: {error}".strip().splitlines()[-1]
