"""What an adapter has to say is shown however a framework has set logging up."""

import logging

import pytest

from tileweave_adapters import report


@pytest.fixture(autouse=True)
def logging_of_a_new_process(monkeypatch):
    root, logger = logging.RootLogger(logging.WARNING), logging.Logger("tileweave")
    logger.parent = root
    monkeypatch.setattr(logging, "root", root)
    monkeypatch.setattr(report, "_logger", logger)
    monkeypatch.setattr(report, "_logged", set())
    yield
    monkeypatch.undo()


def say_everything():
    summary = report.Report("adapter")
    summary.swapped["layers"] += 2
    summary.log()
    for _ in range(2):
        report.warn_once("a norm has a hook", "it is called")


SETUPS = {
    "none": lambda: None,
    "root_level": lambda: logging.root.setLevel(logging.ERROR),
    "root_handler": lambda: logging.basicConfig(level=logging.CRITICAL, force=True),
    "handler_level": lambda: (
        logging.basicConfig(force=True),
        logging.root.handlers[0].setLevel(40),
    ),
    "disabled": lambda: setattr(report._logger, "disabled", True),
}


@pytest.mark.parametrize("name", SETUPS)
def test_each_line_is_shown_once(name, capsys):
    logging.root.handlers.clear()  # pytest's.
    SETUPS[name]()
    say_everything()
    summary, warning = capsys.readouterr().err.splitlines()
    assert summary.endswith("adapter swapped layers: 2; left nothing")
    assert warning.endswith("a norm has a hook, so it is called")


def test_the_kernels_warnings_outlast_a_raised_root_level(capsys):
    logging.basicConfig(level=logging.ERROR, force=True)
    say_everything()
    report._logger._cache.clear()  # As logging does for the loggers that it has made.
    report._logger.warning("backend 'auto' chose 'torch'")
    assert "chose 'torch'" in capsys.readouterr().err


def test_only_our_own_loggers_level_hides_them(capsys):
    logging.basicConfig(force=True)
    report._logger.setLevel(logging.ERROR)
    say_everything()
    assert capsys.readouterr().err == ""
