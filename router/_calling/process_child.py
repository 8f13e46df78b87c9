"""The inside of a worker process.

It receives ("call", number, handler, message, last error, overrides, second argument) and
("cancel", number, that argument's state). It sends ("ready",) or ("refused", reason) once. For each
call it may send ("decided", number, acked, delay) and ("relayed", number, ...), and then sends
("returned", number, outputs), ("raised", number, error, traceback) or ("cancelled", number).
"""

import os
import pickle
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from typing import Any, NoReturn

import anyio
from structlog.contextvars import bind_contextvars

from headrace._call import running_message
from headrace._calling.function import Function, as_handler
from headrace._calling.process_frames import (
    HEADER,
    frame,
    pack_error,
    pack_message,
    unpack_error,
    unpack_message,
)
from headrace._context import Context, HandlerFunc, running_context
from headrace._errors import LifecycleError, describe
from headrace._log import Log
from headrace._loops import EventLoop
from headrace._message import Message
from headrace._observer import HandlerInfo
from headrace._resources import Resources, RouterScope
from headrace._tasks import CatchUnexpectedCancel, task_group

EXIT_GRACE = 1.0
"""How long a worker gets to end by itself once its parent has hung up."""

Caller = tuple[HandlerInfo, str, int, bytes]
"""A handler's info, identity and concurrency, and its pickled codec."""


def main(
    connection: socket.socket, pickled_function: bytes, setups: list[Callable[[], object]]
) -> None:
    """Call `setups`, and then serve calls until the parent hangs up."""
    # A terminal or a service manager signals the whole group. Draining is the parent's job.
    # SIG_IGN would be passed on to any program that the function starts.
    for number in signal.Signals:
        if number.name in ("SIGINT", "SIGTERM", "SIGHUP"):
            signal.signal(number, lambda *_: None)
    connection.setblocking(True)
    connection.set_inheritable(False)
    try:
        for setup in setups:
            setup()
        func, _codec_class = pickle.loads(pickled_function)
        function = Function(func)
    except Exception as error:
        connection.sendall(frame("refused", describe(error)))
    else:
        anyio.run(_Worker(connection, function).serve)


class _RemoteMessage(Message):
    """Reports its verdict to the parent, which holds the real one."""

    __slots__ = ("report",)

    report: Callable[[bool, float | None], None]

    def on_settled(self, callback: object) -> NoReturn:
        raise LifecycleError("on_settled does not work in a worker process: use it in middleware")

    def _decide(self, acked: bool, delay: float | None) -> bool:
        if stands := super()._decide(acked, delay):
            self.report(acked, delay)
        return stands


class _Worker:
    def __init__(self, connection: socket.socket, function: Function) -> None:
        self._connection = connection
        self._function = function
        self._router_scope = RouterScope()
        self._overrides: bytes | None = None  # pickled
        self._sending = threading.Lock()
        self._scopes: dict[int, anyio.CancelScope] = {}
        self._seconds: dict[int, Any] = {}
        self._json_callers: dict[Context, tuple[Function, Callable[..., Any]]] = {}
        self._handlers: dict[Caller, tuple[Context, HandlerFunc]] = {}

    async def serve(self) -> None:
        func: Any = self._function.func
        async with task_group() as keepers, AsyncExitStack() as stack, task_group() as self._tasks:
            resources = Resources(keepers, lambda error: Log().error("a dependency failed", error))
            await stack.enter_async_context(self._router_scope.running(resources))
            if isinstance(func, AbstractAsyncContextManager):
                await stack.enter_async_context(func)
            threading.Thread(target=self._listen, args=[EventLoop()], daemon=True).start()
            self._send("ready")
            await anyio.sleep_forever()

    def _listen(self, loop: EventLoop) -> None:
        """In a thread, so that the parent's death is noticed even while a call blocks the loop."""
        with suppress(OSError), self._connection.makefile("rb") as frames:
            while len(header := frames.read(HEADER.size)) == HEADER.size:
                with suppress(EOFError, pickle.UnpicklingError):
                    body = frames.read(*HEADER.unpack(header))
                    loop.call(self._execute, *pickle.loads(body))
        loop.call(self._tasks.cancel_scope.cancel)
        time.sleep(EXIT_GRACE)
        with suppress(Exception):
            sys.stdout.flush()
        os._exit(1)

    def _execute(self, kind: str, number: int, *details: Any) -> None:
        if kind == "call":
            self._scopes[number] = anyio.CancelScope()
            self._tasks.start_soon(self._call, number, *details)
        elif number in self._scopes:
            if (second := self._seconds.get(number)) is not None:
                second.__setstate__(*details)
            self._scopes[number].cancel()

    async def _call(
        self, number: int, caller: Caller, packed: Any, last_error: Any, overrides: Any, second: Any
    ) -> None:
        if overrides != self._overrides:  # A fresh copy of a factory would count as another.
            self._router_scope.overrides = pickle.loads(overrides) if overrides else {}
            self._overrides = overrides
        context, handle = self._handler_for(caller)
        message = _RemoteMessage()
        unpack_message(message, packed)
        message.last_error = last_error and unpack_error(last_error)
        message.report = lambda acked, delay: self._send("decided", number, acked, delay)
        running_context.set(context)
        info = context.info
        bind_contextvars(handler=info.name, topic=info.subscribe_topic, uuid=message.uuid)
        with self._scopes[number] as scope:
            try:
                with CatchUnexpectedCancel():
                    outputs = await (
                        self._call_with(number, second, message) if second else handle(message)
                    )
                self._send("returned", number, [pack_message(m) for m in outputs])
            except Exception as error:
                trace = "".join(traceback.format_exception(error))
                self._send("raised", number, pack_error(error), trace)
        del self._scopes[number]
        self._seconds.pop(number, None)
        if scope.cancelled_caught:
            self._send("cancelled", number)

    async def _call_with(self, number: int, pickled: bytes, message: Message) -> list[Message]:
        async def relay(*details: object) -> None:
            self._send("relayed", number, *details)

        self._seconds[number] = second = pickle.loads(pickled)
        second.relay, context = relay, running_context.get()
        if context not in self._json_callers:
            function = Function(self._function.func, reads="json")
            self._json_callers[context] = function, function.caller(context.concurrency)
        function, call = self._json_callers[context]
        running_message.set(message)
        return [Message(function.encode(await call(function.decode(message), second, message)))]

    def _handler_for(self, caller: Caller) -> tuple[Context, HandlerFunc]:
        if caller not in self._handlers:
            info, identity, concurrency, codec = caller
            context = Context(
                identity=identity, concurrency=concurrency, router_scope=self._router_scope
            )
            context.info, context.spawn = info, self._tasks.start_soon
            context.topic, context.publish_to = info.subscribe_topic, info.publish_topic
            context.codec = pickle.loads(codec)
            self._handlers[caller] = context, as_handler(self._function, context)
        return self._handlers[caller]

    def _send(self, *parts: object) -> None:
        # Blocking, so that a result leaves even if the next call never awaits.
        data = frame(*parts)
        with self._sending, suppress(OSError):
            self._connection.sendall(data)
