"""Liveness and readiness probes."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, MutableMapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from http import HTTPStatus
from typing import Any, cast

import anyio
import msgspec
from anyio.abc import SocketListener, SocketStream
from anyio.streams.buffered import BufferedByteReceiveStream

from headrace import ArgumentError, Router
from headrace.lowlevel import background, describe, router_context, task_group
from headrace.plugins._address import LOOPBACK, binding, check_address

_Event = MutableMapping[str, Any]

_UNREADY = {"stalled", "reconnecting", "failed"}
_LONGEST_REQUEST = 16 * 1024
_REQUEST_TIMEOUT = 5.0
_PAUSE_AFTER_ERROR = 0.1
_CLIENT_FAULTS = (
    anyio.BrokenResourceError,
    anyio.DelimiterNotFound,
    anyio.IncompleteRead,
    OSError,
)


class Health:
    """Answers `GET /live` and `GET /ready` with 200 or 503, and the handlers' states as JSON.

    A router is live until a handler fails or it has closed: only then can a restart help. It is
    ready while it runs and no handler is stalled or reconnecting.

    The body is like `{"live": true, "ready": false, "handlers": {"invoice": "stalled"}}`.

    Args:
        port: Serve on this port, for as long as the router runs.
        host: The address to listen on. A probe from outside the machine needs "0.0.0.0".

    Attributes:
        app: The same as an ASGI app, to mount in a server of your own.
    """

    def __init__(self, port: int | None = None, *, host: str = LOOPBACK) -> None:
        check_address(host, port)
        self._host, self._port = host, port
        self._router: Router | None = None
        self.app = _as_asgi(self._answer)

    @asynccontextmanager
    async def __call__(self, router: Router) -> AsyncIterator[None]:
        if self._router not in (None, router) and not self._router.is_closed:
            raise ArgumentError("this Health reports on another router: give each its own")
        self._router = router
        if self._port is None:
            yield
            return
        with binding("Health", self._host, self._port):
            sockets = await anyio.create_tcp_listener(local_host=self._host, local_port=self._port)
        listeners = cast(list[SocketListener], sockets.listeners)
        accepting = (partial(self._accept, listener, router) for listener in listeners)
        async with sockets, background(*accepting):
            yield

    def _answer(self, method: str, path: str) -> tuple[HTTPStatus, bytes]:
        router = self._router
        states = {} if router is None else {n: h.state for n, h in router.handlers.items()}
        probes = {
            "live": not (router and router.is_closed) and "failed" not in states.values(),
            "ready": bool(router and router.is_running) and _UNREADY.isdisjoint(states.values()),
        }
        # The last segment, since a mounted app may be given the path with its prefix.
        passed = probes.get(path.rstrip("/").rpartition("/")[2])
        if passed is None:
            return HTTPStatus.NOT_FOUND, b'{"error":"ask for /live or /ready"}'
        if method not in ("GET", "HEAD"):
            return HTTPStatus.METHOD_NOT_ALLOWED, b'{"error":"use GET"}'
        status = HTTPStatus.OK if passed else HTTPStatus.SERVICE_UNAVAILABLE
        return status, msgspec.json.encode({**probes, "handlers": states})

    async def _accept(self, listener: SocketListener, router: Router) -> None:
        log = router_context(router).log
        async with task_group() as clients:
            while True:
                try:
                    clients.start_soon(self._serve, await listener.accept())
                except _CLIENT_FAULTS as error:  # such as having no file descriptor left
                    log.warning("Health dropped a connection", error=describe(error))
                    await anyio.sleep(_PAUSE_AFTER_ERROR)

    async def _serve(self, client: SocketStream) -> None:
        with suppress(*_CLIENT_FAULTS), anyio.move_on_after(_REQUEST_TIMEOUT):
            async with client:
                reader = BufferedByteReceiveStream(client)
                head = await reader.receive_until(b"\r\n\r\n", _LONGEST_REQUEST)
                method, _, rest = head.decode("latin-1").partition(" ")
                status, body = self._answer(method, rest.partition(" ")[0].partition("?")[0])
                head = (
                    f"HTTP/1.1 {status.value} {status.phrase}\r\nConnection: close\r\n"
                    f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
                ).encode()
                await client.send(head if method == "HEAD" else head + body)


def _as_asgi(
    answer: Callable[[str, str], tuple[HTTPStatus, bytes]],
) -> Callable[..., Awaitable[None]]:
    async def app(
        scope: Mapping[str, Any],
        receive: Callable[[], Awaitable[_Event]],
        send: Callable[[_Event], Awaitable[None]],
    ) -> None:
        if scope["type"] == "http":
            status, body = answer(scope["method"], scope["path"])
            headers = [(b"content-type", b"application/json")]
            await send({"type": "http.response.start", "status": status.value, "headers": headers})
            await send({"type": "http.response.body", "body": body})
        elif scope["type"] == "lifespan":
            for _ in ("startup", "shutdown"):
                await send({"type": f"{(await receive())['type']}.complete"})

    return app
