"""Logging for things that can happen thousands of times a second."""

import time
import traceback
from contextlib import suppress
from typing import Any

import structlog
from structlog.typing import FilteringBoundLogger as Logger

from headrace._errors import describe, printable

__all__ = ["Logger", "SparingLog", "default_logger", "error_fields"]

_BURST = 5
_SECONDS_PER_LINE = 10.0


def default_logger() -> Logger:
    """A logger that follows the program's structlog configuration."""
    logger: Logger = structlog.get_logger("headrace")
    return logger


def error_fields(error: BaseException) -> dict[str, str]:
    """An error and its traceback, as log fields.

    The traceback is rendered here, since structlog's default renderer would print every frame's
    local variables, and with them passwords and payloads.
    """
    return {
        "error": describe(error),
        "exception": "".join(traceback.format_exception(error)).rstrip(),
    }


class SparingLog:
    """Logs an event's first few lines, then one every ten seconds with a count of the rest."""

    def __init__(self, logger: Logger, **fields: object) -> None:
        self._logger = logger
        self._fields = fields
        self._events: dict[str, tuple[float, int]] = {}

    def info(self, event: str, **fields: Any) -> None:
        self._write("info", event, None, fields)

    def warning(self, event: str, cause: BaseException | None = None, /, **fields: Any) -> None:
        self._write("warning", event, cause, fields)

    def error(self, event: str, cause: BaseException | None = None, /, **fields: Any) -> None:
        self._write("error", event, cause, fields)

    def _write(
        self, level: str, event: str, cause: BaseException | None, fields: dict[str, Any]
    ) -> None:
        now = time.monotonic()
        paid_until, suppressed = self._events.get(event, (now, 0))
        if paid_until - now > (_BURST - 1) * _SECONDS_PER_LINE:
            self._events[event] = (paid_until, suppressed + 1)
            return
        self._events[event] = (max(paid_until, now) + _SECONDS_PER_LINE, 0)
        if suppressed:
            fields["similar_lines_suppressed"] = suppressed
        if cause is not None:
            fields |= error_fields(cause)
        fields = {k: printable(v) if type(v) is str else v for k, v in fields.items()}
        with suppress(Exception):  # A log that cannot be written must not stop the messages.
            getattr(self._logger, level)(event, **(self._fields | fields))
