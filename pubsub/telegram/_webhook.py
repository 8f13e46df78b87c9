"""A bot's updates, pushed by Telegram to an ASGI app."""

import hmac
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, MutableMapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from http import HTTPStatus
from typing import Any, Self

import anyio
import anyio.lowlevel

from headrace import ArgumentError, ArgumentTypeError, BrokerError, Subscription
from headrace.backend import Backlog, Start, check_subscription
from headrace.lowlevel import Log, check_count, check_name, check_seconds, describe
from headrace.pubsub._schemes import PubSub
from headrace.pubsub.telegram._giving_up import GiveUpAfter
from headrace.pubsub.telegram._inboxes import Inbox, Inboxes, OnGiveUp
from headrace.pubsub.telegram._spool import Spool, check_no_giving_up
from headrace.pubsub.telegram._updates import Update, read_update

Scope = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[MutableMapping[str, Any]]]
Send = Callable[[MutableMapping[str, Any]], Awaitable[None]]

_SECRET = re.compile(r"[A-Za-z0-9_-]{1,256}")
_SECRET_HEADER = b"x-telegram-bot-api-secret-token"
_RETRY_AFTER = b"2"  # Without it, Telegram doubles its wait each time, up to two minutes.
_CONNECTIONS = 40  # Telegram's default for `max_connections`
_FIRST_FETCH = 1.0  # A router counts as running a moment before its handlers fetch.


class TelegramWebhook:
    """A subscriber, and an ASGI app that answers 200 once an update is in the spool, or handled.

    Topics and messages are those of `TelegramSubscriber`. When an update cannot be taken, the
    answer is 503 and Telegram tries again. Without a spool, the router must run on the web server's
    event loop, and none is taken while it is starting or closing.

    Args:
        secret_token: What was given to `setWebhook`. A request without it is refused.
        bot_id: The digits that begin the bot's token. With it, uuids are the same as when polling,
            and differ from other bots'.
        spool: As for `TelegramSubscriber`. It needs `bot_id`.
        give_up_after: As for `TelegramSubscriber`.
        on_give_up: As for `TelegramSubscriber`.
        max_pending: The most updates to hold unfinished.
        max_size: The most bytes that a request's body may have.
        timeout: Seconds after which a request is answered 503. Its update's handling goes on, and
            Telegram's next try waits for that rather than starting it again.
    """

    def __init__(
        self,
        secret_token: str,
        *,
        bot_id: int | None = None,
        spool: PubSub | None = None,
        give_up_after: GiveUpAfter = ...,
        on_give_up: OnGiveUp | None = None,
        max_pending: int = 200,
        max_size: int = 1024 * 1024,
        timeout: float = 50.0,
    ) -> None:
        if not _SECRET.fullmatch(check_name("secret_token", secret_token)):
            raise ArgumentError("secret_token must be 1 to 256 of A-Z, a-z, 0-9, _ and -")
        if isinstance(bot_id, str | bytes):  # It may be the whole token, so it is not quoted.
            raise ArgumentTypeError("bot_id must be a number: int(token.partition(':')[0])")
        bot = "webhook" if bot_id is None else str(check_count("bot_id", bot_id))
        self._secret = secret_token.encode()
        self._max_pending = check_count("max_pending", max_pending)
        self._max_size = check_count("max_size", max_size)
        self._timeout = check_seconds("timeout", timeout)
        self._inboxes = Inboxes(bot, Log(bot=bot), give_up_after, on_give_up)
        self._unanswered: dict[int, Update] = {}
        self._started = self._closed = False
        self._storing = 0
        self._spool: Spool | None = None
        if spool is not None:
            if bot_id is None:
                raise ArgumentError("a spool needs bot_id: the digits that begin the bot's token")
            check_no_giving_up(give_up_after, on_give_up)
            self._spool = Spool(spool, bot_id)

    @property
    def ignored(self) -> Mapping[str, int]:
        """How many updates of each kind were confirmed because no handler wanted them."""
        return dict(self._inboxes.ignored)

    def subscribe(
        self, topic: str, *, group: str | None = None, start: Start | None = None
    ) -> AbstractAsyncContextManager[Subscription]:
        """Read one kind of update, or with `"*"` all."""
        check_subscription(topic, group, start)
        if self._spool is not None:
            return self._spool.reading(topic, group, start)
        return self._subscribed(topic)

    async def backlog(self, topic: str, group: str) -> Backlog | None:
        """What the group has left in the spool, or None if there is none."""
        return None if self._spool is None else await self._spool.backlog(topic, group)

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
        self._closed = True
        self._inboxes.changed.notify()
        if self._spool is not None:
            await self._spool.bus.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    @asynccontextmanager
    async def _subscribed(self, topic: str) -> AsyncIterator[Subscription]:
        if self._closed:
            raise BrokerError("this TelegramWebhook is closed: make a new one", permanent=True)
        # Made here, so that requests, which the web server runs, reach the router's logger too.
        self._inboxes.log = Log(bot=self._inboxes.bot)
        try:
            async with self._inboxes.reading(topic, self._fill, self._is_blocked_by) as reader:
                yield reader
        finally:
            if not self._inboxes.all:
                self._started = False
                self._unanswered.clear()

    async def _fill(self, inbox: Inbox) -> None:
        # Only a fetch shows that all handlers have subscribed, and that no kind is ignored unduly.
        if not self._started:
            self._started = True
            self._inboxes.changed.notify()
        await anyio.lowlevel.checkpoint_if_cancelled()
        await self._inboxes.changed.until(lambda: inbox.waiting or self._closed)
        if self._closed:
            raise anyio.EndOfStream

    async def _serve(self, scope: Scope, receive: Receive) -> HTTPStatus:
        if scope["method"] != "POST":
            return HTTPStatus.METHOD_NOT_ALLOWED
        if not hmac.compare_digest(dict(scope["headers"]).get(_SECRET_HEADER, b""), self._secret):
            self._inboxes.log.warning("refused a request that lacks the webhook's secret_token")
            return HTTPStatus.FORBIDDEN
        if (body := await self._read_body(receive)) is None:
            self._inboxes.log.warning(
                "refused a request larger than max_size", max_size=self._max_size
            )
            return HTTPStatus.REQUEST_ENTITY_TOO_LARGE
        if (update := read_update(body, refuse_deep=True)) is None:
            self._inboxes.log.warning("refused a request that is not an update")
            return HTTPStatus.BAD_REQUEST
        is_taken = await (
            self._stored(update, self._spool) if self._spool else self._handled(update)
        )
        return HTTPStatus.OK if is_taken else HTTPStatus.SERVICE_UNAVAILABLE

    async def _read_body(self, receive: Receive) -> bytes | None:
        body, more = bytearray(), True
        while more:
            event = await receive()
            body += event.get("body", b"")
            if len(body) > self._max_size:
                return None
            more = event.get("more_body", False)
        return bytes(body)

    async def _stored(self, update: Update, spool: Spool) -> bool:
        if self._closed:
            return False
        if self._storing >= self._max_pending:
            self._warn_of_being_full()
            return False
        self._storing += 1
        try:
            await spool.store_with_others(update)
        except BrokerError as error:
            self._inboxes.log.warning(
                "could not store an update; Telegram will try again", error=describe(error)
            )
            return False
        finally:
            self._storing -= 1
        return True

    async def _handled(self, update: Update) -> bool:
        inboxes = self._inboxes
        if not self._started:
            with anyio.move_on_after(_FIRST_FETCH):
                await inboxes.changed.until(lambda: self._started or not inboxes.all)
        await inboxes.release_abandoned()
        if update.id in self._unanswered:
            update = self._unanswered[update.id]
        elif self._is_open_to(update.kind) and self._make_room():
            self._unanswered[update.id] = update
            inboxes.deliver(update)
        else:
            return False
        owing = [inbox for inbox in inboxes.all if inbox in update.given_to]
        await inboxes.changed.until(
            lambda: (
                not update.owed
                or self._closed
                or any(inbox.reader is None and update in inbox.waiting for inbox in owing)
            )
        )
        if not update.owed:
            self._unanswered.pop(update.id, None)
        return not update.owed

    def _is_open_to(self, kind: str) -> bool:
        inboxes = self._inboxes.all
        return (
            self._started
            and not self._closed
            and any(inbox.active for inbox in inboxes)
            and all(inbox.active for inbox in inboxes if inbox.takes(kind))
        )

    def _make_room(self) -> bool:
        if len(self._unanswered) < self._max_pending:
            return True
        # One that finished after its request timed out is only kept to spare it a second call.
        if finished := next((u for u in self._unanswered.values() if not u.owed), None):
            del self._unanswered[finished.id]
            return True
        self._warn_of_being_full()
        return False

    def _is_blocked_by(self, _update: Update) -> bool:
        """Whether so many are unfinished that Telegram, or this, takes no more."""
        unfinished = sum(update.owed > 0 for update in self._unanswered.values())
        return unfinished >= min(self._max_pending, _CONNECTIONS)

    def _warn_of_being_full(self) -> None:
        log = self._inboxes.log
        log.warning("the webhook is full; Telegram will try again", held=self._max_pending)
