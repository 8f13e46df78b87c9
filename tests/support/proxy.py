"""A network that fails on request."""

import asyncio
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Self

from anyio.from_thread import start_blocking_portal

from tests.support.ports import free_port


class Proxy:
    """Relays TCP from its own loopback `port` to the given one, inside a `with` block.

    It has a thread to itself, so it serves sync and async tests alike. Each fault is in force by
    the time its method returns.
    """

    def __init__(self, port: int) -> None:
        self.port = free_port()
        self._target = port
        self._thread = start_blocking_portal()
        self._flowing = asyncio.Event()
        self._flowing.set()
        self._sockets: set[asyncio.WriteTransport] = set()
        self._muted: set[asyncio.WriteTransport] = set()
        self._traps: list[tuple[bytes, threading.Event]] = []
        self._catches: list[tuple[bytes, Future[bytes]]] = []

    def __enter__(self) -> Self:
        listener = socket.create_server(("127.0.0.1", self.port), backlog=1024)
        self._portal = self._thread.__enter__()
        self._server = self._portal.call(lambda: asyncio.start_server(self._relay, sock=listener))
        return self

    def __exit__(self, *_: object) -> None:
        self._portal.call(self._server.close)
        self.cut()
        self.resume()
        self._thread.__exit__(None, None, None)

    def cut(self) -> None:
        """Drop every connection, with whatever it holds. New ones are still accepted."""
        self._portal.call(lambda: _drop(*self._sockets))

    def lead_to(self, port: int) -> None:
        """Relay new connections to another port. Those that are open stay as they are."""
        self._target = port

    def stall(self) -> None:
        """Hold all bytes, both ways and on new connections too, until `resume`."""
        self._portal.call(self._flowing.clear)

    def resume(self) -> None:
        self._portal.call(self._flowing.set)

    def mute(self) -> None:
        """Swallow all that is sent on the present connections, and keep them open."""
        self._portal.call(lambda: self._muted.update(self._sockets))

    def drop_reply_to(self, needle: bytes) -> threading.Event:
        """Let the next request with `needle` through, then cut its connection in place of a reply.

        The event is set once that has happened. Replies are not parsed: the one dropped is the
        next thing that the server says on that connection.
        """
        dropped = threading.Event()
        self._portal.call(self._traps.append, (needle, dropped))
        return dropped

    def catch_request(self, needle: bytes) -> Future[bytes]:
        """Keep the next request with `needle` from the server, and cut its connection."""
        caught: Future[bytes] = Future()
        self._portal.call(self._catches.append, (needle, caught))
        return caught

    def deliver(self, request: bytes) -> None:
        """Pass a caught request on, as TCP may long after its sender gave up. Waits for a reply."""
        with socket.create_connection(("127.0.0.1", self._target), timeout=10) as connection:
            connection.sendall(request)
            with suppress(TimeoutError):  # Only its beginning was caught.
                connection.recv(1)

    async def _relay(self, requests: asyncio.StreamReader, client: asyncio.StreamWriter) -> None:
        sprung: list[threading.Event] = []
        tail = b""

        def admit_request(chunk: bytes) -> bool:
            nonlocal tail
            for needle, caught in self._catches:
                if needle in chunk:
                    self._catches.remove((needle, caught))
                    caught.set_result(chunk)
                    return False
            for needle, dropped in self._traps:
                # A needle may straddle two reads.
                if needle in (tail + chunk)[max(0, len(tail) - len(needle) + 1) :]:
                    self._traps.remove((needle, dropped))
                    sprung.append(dropped)
                    break
            tail = (tail + chunk)[-1024:]
            return True

        ends = [client.transport]
        self._sockets.update(ends)
        try:
            # A server that is down, like a proxy that is closing, just ends the connection.
            with suppress(OSError, asyncio.CancelledError):
                replies, server = await asyncio.open_connection("127.0.0.1", self._target)
                ends.append(server.transport)
                self._sockets.update(ends)
                await asyncio.gather(
                    self._pump(requests, server, admit_request),
                    self._pump(replies, client, lambda _: not sprung),
                )
        finally:
            _drop(*ends)
            self._sockets.difference_update(ends)
            for dropped in sprung:
                dropped.set()

    async def _pump(
        self,
        source: asyncio.StreamReader,
        sink: asyncio.StreamWriter,
        admit: Callable[[bytes], bool],
    ) -> None:
        with suppress(OSError):
            while chunk := await source.read(65536):
                await self._flowing.wait()
                if sink.is_closing() or not admit(chunk):
                    break
                if sink.transport not in self._muted:
                    sink.write(chunk)
                await sink.drain()
        # Closing the sink also ends the pump that reads from it.
        sink.close()
        with suppress(OSError):
            await sink.wait_closed()


def _drop(*sockets: asyncio.WriteTransport) -> None:
    for transport in sockets:
        transport.abort()
