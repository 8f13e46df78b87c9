"""The care that Django gives a request's database connections, around each call of any router.

Connections belong to threads, so each is looked after in its own. A call that fails because its
database has gone away is repeated, and spends no attempt.
"""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

import anyio
import anyio.from_thread
from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django.db import InterfaceError, OperationalError, connections

from headrace import RetryLater
from headrace.lowlevel import describe, handler_context

_OUTAGE_WAIT = 1.0
# SQLSTATE: a failed connection, a server that is stopping or starting, and one that is full.
_OUTAGE_STATES = "08", "57P", "53300"

draining = ContextVar("headrace.django.draining", default=False)
"""Whether calls go to the thread of a test, whose connections must be left as they are."""

_used: ContextVar[list[str]] = ContextVar("headrace.django.used")
"""The alias of each connection that the call has had. One that is there twice was reopened."""


def in_thread(func: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a plain `def`."""

    def call(*args: object, **kwargs: object) -> Any:
        if draining.get():
            return anyio.from_thread.run(lambda: sync_to_async(lambda: func(*args, **kwargs))())
        _used.set([each.alias for each in _tidy() if each.connection is not None])
        try:
            return func(*args, **kwargs)
        except Exception as error:
            wait_out_outage(error)
            raise
        finally:
            _tidy()

    return call


def on_loop(func: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
    """Gives a call its own thread for `sync_to_async`, which is made only if it is used."""

    async def call(*args: object) -> Any:
        if draining.get():
            return await func(*args)
        used: list[str] = []
        token = _used.set(used)
        async with ThreadSensitiveContext():
            try:
                return await func(*args)
            except Exception as error:
                if _may_be_outage(error):
                    await sync_to_async(wait_out_outage)(error)
                raise
            finally:
                _used.reset(token)
                if used:  # The thread ends with this block.
                    with anyio.CancelScope(shield=True):
                        await sync_to_async(_close)()

    return call


def note_connection(connection: Any, **_signal: object) -> None:
    _used.get([]).append(connection.alias)


def wait_out_outage(error: BaseException) -> None:
    """Raise `RetryLater` if the error comes from losing one of this thread's connections."""
    if _may_be_outage(error) and not draining.get() and any(map(_was_lost, _ours())):
        handler_context().log.warning("waiting for Django's database", error=describe(error))
        raise RetryLater(_OUTAGE_WAIT) from error


def _may_be_outage(error: BaseException | None) -> bool:
    if isinstance(error, RetryLater):
        return False
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, OperationalError | InterfaceError):
            state = getattr(error.__cause__, "sqlstate", None)
            return state is None or state.startswith(_OUTAGE_STATES)
        seen.add(id(error))
        error = error.__cause__
    return False


def _was_lost(connection: Any) -> bool:
    if connection.vendor == "sqlite":
        return False
    if _used.get([]).count(connection.alias) > 1:  # as `atomic` does when it cannot roll back
        return True
    is_closed = connection.connection is None
    return bool(connection.errors_occurred) and (is_closed or not connection.is_usable())


def _ours() -> list[Any]:
    return list(connections.all(initialized_only=True))


def _tidy() -> list[Any]:
    for connection in (ours := _ours()):
        connection.queries_log.clear()
        connection.close_if_unusable_or_obsolete()
    return ours


def _close() -> None:
    for connection in _ours():
        if not connection.in_atomic_block:  # or it is that of a test, which runs the router
            connection.close()
