"""The logger, beside a caller's loguru and in a command."""

import inspect
import io
import re
import sys
import time

import loguru
import pytest

from mpi_train.console import logger, printing_the_log, sharing_the_log

USERS_TEXT = "{0} {name} } <red>a</b> \\<x> 100%s Å"


def test_a_command_prints_each_line_as_it_is_on_its_stream(capsys, loguru_records):
    with printing_the_log():
        for log in (logger.debug, logger.info, logger.warning, logger.error):
            log(USERS_TEXT)
    out, err = (re.sub(r"\d\d:\d\d:\d\d", "TIME", text) for text in capsys.readouterr())
    assert out == f"TIME {USERS_TEXT}\n"
    assert err == f"TIME Warning: {USERS_TEXT}\nTIME Error: {USERS_TEXT}\n"
    assert loguru_records == []


def test_a_terminal_gets_colours_and_only_what_it_can_encode(monkeypatch):
    terminal = io.TextIOWrapper(io.BytesIO(), "ascii")
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stdout", terminal)
    monkeypatch.setattr(sys, "stderr", terminal)
    with printing_the_log():
        logger.warning(USERS_TEXT)
    shown = terminal.buffer.getvalue().decode()
    assert shown.startswith("\x1b[32m")
    assert shown.endswith(f"\x1b[33m\x1b[1mWarning: {USERS_TEXT[:-1]}?\x1b[0m\n")


def test_a_command_takes_its_sink_back_from_mattersim(stock, capsys, monkeypatch):
    from mattersim.utils import logger_utils

    monkeypatch.setattr(logger_utils, "handlers", {})
    with printing_the_log():
        logger_utils.get_logger()  # as at its first import
        logger.info("ours")
    assert re.fullmatch(r"[\d:]{8} ours\n", capsys.readouterr().out)


def test_a_callers_sink_gets_the_text_and_its_true_place(loguru_records):
    with sharing_the_log(lambda: True):
        logger.debug("for train.log")
        logger.info(USERS_TEXT)
        line = inspect.currentframe().f_lineno - 1
    [record] = loguru_records
    assert (record["message"], record["name"], record["line"]) == (USERS_TEXT, __name__, line)


def test_outside_a_job_only_warnings_are_shown(loguru_records):
    logger.info("progress")
    logger.warning("doubt")
    assert [(own["message"], own["name"]) for own in loguru_records] == [("doubt", __name__)]


def test_another_rank_shows_only_errors_and_waits_until_they_are_out(loguru_records):
    written = []
    loguru.logger.add(lambda text: (time.sleep(0.05), written.append(text)), enqueue=True)
    with sharing_the_log(lambda: False):
        logger.warning("which rank 0 relays")
        logger.error("before an abort")
        assert len(written) == 1 and written[0].endswith("before an abort\n")


@pytest.mark.parametrize("sink", [lambda _: 1 / 0, lambda _: logger.info("again")])
def test_a_sink_that_raises_or_logs_costs_no_line(sink, loguru_records):
    heard = []
    loguru.logger.add(sink, catch=False)
    with sharing_the_log(lambda: True), logger.listening(heard.append):
        logger.warning("doubt")
    assert heard[-1].text == "doubt"
