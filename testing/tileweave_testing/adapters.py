"""Watches what an adapter runs and what it logs."""

import logging
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import pytest

import tileweave


@contextmanager
def watch_calls(keywords=None):
    """Yields the names of the ops that ran. `keywords` receives those of the last call."""
    names = []

    def call(op, *args, **given):
        names.append(op.__name__)
        if keywords is not None:
            keywords.update(given)
        return op(*args, **given)

    ops = (
        tileweave.mega_moe,
        tileweave.grouped_experts,
        tileweave.mega_mhc,
        tileweave.mhc_post_mix,
    )
    with patch.multiple(tileweave, **{op.__name__: partial(call, op) for op in ops}):
        yield names


@contextmanager
def watch_log():
    """Yields the adapters' lines, each after its level, as a new process would log them."""
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(f"{record.levelname} {record.getMessage()}")
    logger = logging.Logger("watched")
    logger.addHandler(handler)
    logger.propagate = False
    with patch.multiple("tileweave_adapters.report", _logger=logger, _logged=set()):
        yield lines


def assert_a_skipped_layer_is_noticed(rank, layers, x):
    """Rank 1 leaves out the first of two layers of one shape. In step, both then run."""
    with pytest.raises(tileweave.PeerError, match="different layers") as caught:
        layers[rank](x)
    assert caught.value.ranks == (1 - rank,)
    for layer in layers:
        layer(x)
