"""The log: for people on a terminal, and JSON anywhere else."""

import errno
import logging
import sys
from functools import partial
from typing import TextIO, cast

import structlog
from structlog.typing import EventDict, Processor

from headrace.cli._exit import abandon
from headrace.lowlevel import escaped, on_worker_start, printable

# Below warnings these log each request, some with a token or a payload, or each change to a file.
_TALKATIVE = ("aiokafka", "httpcore", "httpx", "psycopg", "redis", "watchfiles")


def configure(level: str, *, as_json: bool) -> None:
    """Send the log to standard error. What the user's own code configures later takes over.

    The workers of `in_processes` get the same settings.
    """
    on_worker_start(partial(configure, level, as_json=as_json))
    as_json = as_json or not sys.stderr.isatty()
    clock = "iso" if as_json else "%H:%M:%S"
    steps: list[Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(clock, utc=as_json),
        structlog.processors.format_exc_info,  # As plain text: the default shows local variables.
        _hide_secrets,
    ]
    rendering: list[Processor] = [structlog.processors.JSONRenderer()]
    if not as_json:
        plain = structlog.dev.plain_traceback
        rendering = [_escape_controls, structlog.dev.ConsoleRenderer(exception_formatter=plain)]
    structlog.configure(
        processors=[*steps, *rendering],
        wrapper_class=structlog.make_filtering_bound_logger(getattr(logging, level.upper())),
        logger_factory=structlog.WriteLoggerFactory(cast(TextIO, _Stderr())),
    )
    logging.root.setLevel(level.upper())
    for name in _TALKATIVE:
        logging.getLogger(name).setLevel(max(logging.root.level, logging.WARNING))
    # A handler on the root logger would turn the user's own `basicConfig` into a no-op.
    formatter = structlog.stdlib.ProcessorFormatter
    logging.lastResort = handler = logging.StreamHandler()
    handler.setFormatter(
        formatter(
            processors=[formatter.remove_processors_meta, *rendering], foreign_pre_chain=steps
        )
    )


class _Stderr:
    """Never raises: a full disk, or a `| jq` that Ctrl-C has ended, must fail no call or drain."""

    def write(self, line: str) -> None:
        try:
            sys.stderr.write(line)
            sys.stderr.flush()
        except OSError as error:
            if error.errno in (errno.EPIPE, errno.EIO):  # The reader or the terminal is gone.
                abandon(sys.stderr)

    def flush(self) -> None:
        """Each line is flushed as it is written."""


def _hide_secrets(_logger: object, _method: str, line: EventDict) -> EventDict:
    for name in ("event", "error", "exception"):
        if isinstance(text := line.get(name), str):
            line[name] = printable(text, keep="\n")
    return line


def _escape_controls(_logger: object, _method: str, line: EventDict) -> EventDict:
    for name, value in line.items():
        if isinstance(value, str):
            line[name] = escaped(value, keep="\n" if name == "exception" else "")
    return line
