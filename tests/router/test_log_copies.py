"""The router's lines reach the handlers of the standard `logging` module."""

import logging

import pytest
import structlog

from headrace import Router
from headrace.lowlevel import Log, router_context


@pytest.fixture(autouse=True)
def default_structlog():
    structlog.reset_defaults()
    yield
    structlog.reset_defaults()


def test_a_line_is_copied_with_its_fields_and_traceback(caplog, capsys):
    try:
        raise KeyError("100%s")
    except KeyError as error:
        with structlog.contextvars.bound_contextvars(correlation_id="c"):
            Log(handler="work").error("message failed", error)
    [record] = caplog.records
    assert (record.name, record.levelname) == ("headrace", "ERROR")
    assert record.getMessage().startswith("message failed correlation_id='c' handler='work' ")
    assert "\nTraceback" in record.getMessage()
    assert "message failed" in capsys.readouterr().out


def test_the_loggers_level_holds(caplog):
    with caplog.at_level(logging.WARNING, "headrace"):
        caplog.handler.setLevel(logging.DEBUG)
        Log().info("quiet")
        Log().warning("loud")
    assert caplog.messages == ["loud"]


def test_a_structlog_that_writes_to_logging_gets_no_second_copy(caplog):
    structlog.configure(logger_factory=structlog.stdlib.LoggerFactory())
    Log().warning("once")
    assert len(caplog.records) == 1


def test_a_routers_own_logger_alone_gets_its_lines(caplog):
    logger = structlog.wrap_logger(target := structlog.testing.CapturingLogger())
    router_context(Router("app", logger=logger)).log.warning("mine")
    assert (len(target.calls), caplog.records) == (1, [])
