"""How a command ends: a status for scripts, and one line for people."""

import errno
import os
import sys
from collections.abc import Callable
from enum import IntEnum
from pathlib import Path
from typing import TextIO

import click

from headrace import ArgumentError, ArgumentTypeError, BrokerError, HeadraceError
from headrace.lowlevel import printable, traceback_of


class Status(IntEnum):
    """The exit statuses. Scripts rely on them."""

    OK = 0
    FAILED = 1
    MISTAKE = 2
    BROKER = 3
    INTERRUPTED = 130


def status_of(error: BaseException) -> Status:
    """The status for a command that `error` ended."""
    if isinstance(error, BaseExceptionGroup):
        return status_of(error.exceptions[0])
    if isinstance(error, KeyboardInterrupt | click.Abort):
        return Status.INTERRUPTED
    if isinstance(error, ArgumentError | ArgumentTypeError | click.UsageError):
        return Status.MISTAKE
    return Status.BROKER if isinstance(error, BrokerError) else Status.FAILED


def reported(command: Callable[[], int | None]) -> int:
    """Call `command` and return its status. If it fails, say why on standard error."""
    try:
        status = command() or Status.OK
        print(end="", flush=True)  # Now, while a failure can still be told.
    except (Exception, KeyboardInterrupt) as error:
        _explain(error)
        return status_of(error)
    return status


def abandon(stream: TextIO) -> None:
    """Discard what a broken stream holds and is given, lest Python fail on it again at exit."""
    with Path(os.devnull).open("wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def note(line: str) -> None:
    """Tell the user something, on standard error."""
    print(printable(line), file=sys.stderr, flush=True)


def _explain(error: BaseException) -> None:
    match error:
        case KeyboardInterrupt() | click.Abort():
            pass
        case click.exceptions.NoArgsIsHelpError():
            error.show()
        case click.UsageError(ctx=click.Context(command_path=command)):
            note(f"headrace: {error.format_message().rstrip('.')}. See '{command} --help'.")
        case click.ClickException():
            note(f"headrace: {error.format_message()}")
        case HeadraceError():
            note("; ".join([f"headrace: {error}", *getattr(error, "__notes__", ())]))
        case BrokenPipeError():  # A reader such as `head` may go when it likes.
            abandon(sys.stdout)
        case OSError(errno=errno.ENOSPC):
            abandon(sys.stdout)
            note(f"headrace: {error}")
        case _:
            print(traceback_of(error), file=sys.stderr)
