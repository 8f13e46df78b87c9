"""Logging for things that can happen thousands of times a second."""

import atexit
import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

import structlog
from structlog.contextvars import get_contextvars
from structlog.typing import FilteringBoundLogger as Logger

from headrace._errors import describe, traceback_of
from headrace._text import printable

__all__ = ["Log", "Logger", "Sink", "router_sink"]

_BURST = 5
_SECONDS_PER_LINE = 10.0


class Log:
    """Logs an event's first five lines, then one every ten seconds with a count of the rest.

    `fields` go on every line. It writes to the logger of the router in which it was made, else of
    the router in which it is used, else to structlog's `headrace` logger. It never raises.
    """

    def __init__(self, **fields: object) -> None:
        self._fields = fields
        self._sink = router_sink.get(None)
        self._quiet_until: dict[str, float] = {}

    def info(self, event: str, **fields: Any) -> None:
        """Log what is worth knowing."""
        self._write("info", event, None, fields)

    def warning(self, event: str, cause: BaseException | None = None, /, **fields: Any) -> None:
        """Log a fault that is being ridden out, with the traceback of `cause`."""
        self._write("warning", event, cause, fields)

    def error(self, event: str, cause: BaseException | None = None, /, **fields: Any) -> None:
        """Log a fault that somebody must look at, with the traceback of `cause`."""
        self._write("error", event, cause, fields)

    def _anew(self) -> "Log":
        """A log like this one that has suppressed nothing yet."""
        log = Log(**self._fields)
        log._sink = self._sink
        return log

    def _write(
        self, level: str, event: str, cause: BaseException | None, fields: dict[str, Any]
    ) -> None:
        sink, now = self._sink or router_sink.get(_default_sink), time.monotonic()
        # A call's uuid and correlation id are bound for structlog, which would write them raw.
        bound = get_contextvars().items()
        unsafe = {
            name: text for name, text in bound if type(text) is str and not text.isprintable()
        }
        fields = unsafe | self._fields | fields
        quiet_until = self._quiet_until.get(event, now)
        if quiet_until - now > (_BURST - 1) * _SECONDS_PER_LINE:
            sink.suppress((self, event), level, fields)
            return
        self._quiet_until[event] = max(quiet_until, now) + _SECONDS_PER_LINE
        if cause is not None:
            # Rendered here, since structlog's default renderer would print every frame's local
            # variables, and with them passwords and payloads.
            fields |= {"error": describe(cause), "exception": traceback_of(cause)}
        sink.write((self, event), level, fields)


class Sink:
    """A logger, and the lines that its logs have suppressed.

    Of each event it keeps the latest such line and a count. A timer writes those, so that the end
    of a flood is counted too. It is a thread, since a log may be used where no event loop runs.

    Without a logger it writes to structlog's, and copies each line to `logging`'s handlers.
    """

    def __init__(self, logger: Logger | None = None) -> None:
        self._logger = structlog.get_logger("headrace") if logger is None else logger
        self._copies = logger is None
        self._suppressed: dict[tuple[Log, str], tuple[int, Logger, str, dict[str, Any]]] = {}
        self._timer: threading.Timer | None = None

    def log(self, **fields: object) -> Log:
        """A log that writes here, wherever it is used."""
        log = Log(**fields)
        log._sink = self
        return log

    def write(self, kind: tuple[Log, str], level: str, fields: dict[str, Any]) -> None:
        """Write a line, with the count of those of its kind that were suppressed."""
        self._emit(kind[1], self._suppressed.pop(kind, (0,))[0], self._logger, level, fields)

    def suppress(self, kind: tuple[Log, str], level: str, fields: dict[str, Any]) -> None:
        """Keep a line back, in place of any earlier one of its kind."""
        count, logger, *_ = self._suppressed.pop(kind, None) or (0, self._logger.bind())
        self._suppressed[kind] = (count + 1, logger, level, fields)
        if self._timer is None or not self._timer.is_alive():  # It does not survive a fork.
            self._timer = timer = threading.Timer(_SECONDS_PER_LINE, self.flush)
            timer.daemon = True
            with suppress(RuntimeError):  # No thread can start once the program is exiting.
                timer.start()

    def flush(self) -> None:
        """Write the lines that were kept back."""
        timer, self._timer = self._timer, None
        if timer is not None:
            timer.cancel()
        for kind in list(self._suppressed):
            if line := self._suppressed.pop(kind, None):
                self._emit(kind[1], line[0] - 1, *line[1:])

    def _emit(
        self, event: str, suppressed: int, logger: Logger, level: str, fields: dict[str, Any]
    ) -> None:
        fields = {name: _shown(name, value) for name, value in fields.items()}
        if suppressed:
            fields["similar_lines_suppressed"] = suppressed
        with suppress(Exception):  # A log that cannot be written must not stop the messages.
            getattr(logger, level)(event, **fields)
        if self._copies:
            with suppress(Exception):
                _copy_to_logging(event, getattr(logging, level.upper()), fields)


def _shown(name: str, value: object) -> object:
    if isinstance(value, str):
        return printable(value, keep="\n" if name == "exception" else "")
    return [_shown(name, each) for each in value] if isinstance(value, list) else value


def _copy_to_logging(event: str, level: int, fields: dict[str, Any]) -> None:
    """Give a line to the files and services that the program has set up through `logging`."""
    logger = logging.getLogger("headrace")
    handlers = [
        handler
        for handler in _handlers_of(logger)
        # The console has had the line from structlog.
        if level >= handler.level
        and getattr(handler, "stream", None) not in (sys.stdout, sys.stderr)
    ]
    if not handlers or not logger.isEnabledFor(level):
        return
    if isinstance(structlog.get_config()["logger_factory"]("headrace"), logging.Logger):
        return  # structlog has passed it on itself.
    fields = get_contextvars() | fields
    trace = f"\n{fields.pop('exception')}" if "exception" in fields else ""
    text = " ".join([event, *(f"{name}={value!r}" for name, value in fields.items())]) + trace
    if logger.filter(record := logger.makeRecord(logger.name, level, __file__, 0, text, (), None)):
        for handler in handlers:
            handler.handle(record)


def _handlers_of(logger: logging.Logger) -> Iterator[logging.Handler]:
    yield from logger.handlers
    if logger.propagate and logger.parent is not None:
        yield from _handlers_of(logger.parent)


router_sink: ContextVar[Sink] = ContextVar("headrace.sink")
_default_sink = Sink()
atexit.register(_default_sink.flush)
