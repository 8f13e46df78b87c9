"""A bot's updates, pushed by Telegram to an ASGI app."""

import hmac
import re
from collections.abc import Awaitable, Callable, MutableMapping
from contextlib import AbstractAsyncContextManager
from datetime import timedelta
from http import HTTPStatus
from typing import Any, Self

import anyio

from headrace import ArgumentError, ArgumentTypeError, BrokerError, Subscription
from headrace.backend import Backlog, Merger, Start, check_subscription
from headrace.lowlevel import Log, check_count, check_duration, check_name, describe
from headrace.pubsub._schemes import PubSub
from headrace.pubsub.telegram._spool import Spool
from headrace.pubsub.telegram._updates import Update, read_update

Scope = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[MutableMapping[str, Any]]]
Send = Callable[[MutableMapping[str, Any]], Awaitable[None]]

_SECRET = re.compile(r"[A-Za-z0-9_-]{1,256}")
_SECRET_HEADER = b"x-telegram-bot-api-secret-token"
_RETRY_AFTER = b"2"  # Without it, Telegram doubles its wait each time, up to two minutes.
_STORED_AT_ONCE = 100


class TelegramWebhook:
    """A subscriber, and an ASGI app that answers 200 once an update is in the spool.

    Topics and messages are those of `TelegramSubscriber`. When an update cannot be taken, the
    answer is 503 and Telegram tries again.

    A missing or wrong secret gets 403. What is not an update, not a POST or over `max_size` gets
    400, 405 or 413.

    Args:
        secret_token: What was given to `setWebhook`. A request without it is refused.
        bot_id: Required. The digits that begin the bot's token.
        spool: Required, and as for `TelegramSubscriber`.
        max_pending: The most updates that may wait to be stored.
        max_size: The most bytes that a request's body may have.
        timeout: Seconds after which a request is answered 503.

    Attributes:
        store: The spool. A router that reads from this webhook keeps its records there.
        needs_one_process: Why the program cannot run as several replicas, or None if it can.
    """

    def __init__(
        self,
        secret_token: str,
        *,
        bot_id: int | None = None,
        spool: PubSub | str | None = None,
        max_pending: int = 200,
        max_size: int = 1024 * 1024,
        timeout: float | timedelta = 50.0,
    ) -> None:
        if not _SECRET.fullmatch(check_name("secret_token", secret_token)):
            raise ArgumentError("secret_token must be 1 to 256 of A-Z, a-z, 0-9, _ and -")
        if not isinstance(bot_id, int):  # It may be the whole token, so it is not quoted.
            raise ArgumentTypeError(
                "bot_id must be a number, beside a spool: add "
                'bot_id=int(token.partition(":")[0]), spool="sqlite:///bot.db"'
            )
        self._secret = secret_token.encode()
        self._max_pending = check_count("max_pending", max_pending)
        self._max_size = check_count("max_size", max_size)
        self._timeout = check_duration("timeout", timeout)
        self._log = Log(bot=bot_id)
        self._merger = Merger(self._add_batch, share=lambda _: 1 / _STORED_AT_ONCE)
        self._storing = 0
        self._spool = Spool(spool, check_count("bot_id", bot_id))
        self.store = self._spool.bus
        self.needs_one_process: str | None = getattr(self.store, "needs_one_process", None)

    def subscribe(
        self, topic: str, *, group: str | None = None, start: Start | None = None
    ) -> AbstractAsyncContextManager[Subscription]:
        """Read one kind of update, or with `"*"` all."""
        check_subscription(topic, group, start)
        # Made here, so that requests, which the web server runs, reach the router's logger too.
        self._log = Log(bot=self._spool.bot_id)
        return self._spool.reading(topic, group, start)

    async def backlog(self, topic: str, group: str) -> Backlog | None:
        """What the group has left in the spool."""
        return await self._spool.backlog(topic, group)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Serve one request, at whatever path the app is mounted."""
        if scope["type"] == "lifespan":
            for phase in ("startup", "shutdown"):
                await receive()
                await send({"type": f"lifespan.{phase}.complete"})
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            status = HTTPStatus.SERVICE_UNAVAILABLE
            with anyio.move_on_after(self._timeout):
                status = await self._serve(scope, receive)
            headers = [(b"content-length", b"0")]
            if status is HTTPStatus.METHOD_NOT_ALLOWED:
                headers.append((b"allow", b"POST"))
            elif status is HTTPStatus.SERVICE_UNAVAILABLE:
                headers.append((b"retry-after", _RETRY_AFTER))
            await send({"type": "http.response.start", "status": status.value, "headers": headers})
            await send({"type": "http.response.body"})

    async def aclose(self) -> None:
        """Answer 503 from now on, and end every subscription."""
        await self._spool.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def _serve(self, scope: Scope, receive: Receive) -> HTTPStatus:
        if scope["method"] != "POST":
            return HTTPStatus.METHOD_NOT_ALLOWED
        if not hmac.compare_digest(dict(scope["headers"]).get(_SECRET_HEADER, b""), self._secret):
            self._log.warning("refused a request that lacks the webhook's secret_token")
            return HTTPStatus.FORBIDDEN
        if (body := await self._read_body(receive)) is None:
            self._log.warning("refused a request larger than max_size", max_size=self._max_size)
            return HTTPStatus.REQUEST_ENTITY_TOO_LARGE
        if (update := read_update(body, refuse_deep=True)) is None:
            self._log.warning("refused a request that is not an update")
            return HTTPStatus.BAD_REQUEST
        return HTTPStatus.OK if await self._stored(update) else HTTPStatus.SERVICE_UNAVAILABLE

    async def _read_body(self, receive: Receive) -> bytes | None:
        body, more = bytearray(), True
        while more:
            event = await receive()
            body += event.get("body", b"")
            if len(body) > self._max_size:
                return None
            more = event.get("more_body", False)
        return bytes(body)

    async def _stored(self, update: Update) -> bool:
        if self._spool.closed:
            return False
        if self._storing >= self._max_pending:
            self._log.warning("the webhook is full; Telegram will try again", held=self._storing)
            return False
        self._storing += 1
        try:
            await self._merger.call(self._spool.topic, update)
        except BrokerError as error:
            self._log.warning(
                "could not store an update; Telegram will try again", error=describe(error)
            )
            return False
        finally:
            self._storing -= 1
        return True

    async def _add_batch(self, _topic: str, updates: list[Update]) -> list[None]:
        await self._spool.add(updates)
        return [None] * len(updates)
