"""Making one call: its turn in the limits, its tries and its deadline."""

from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import TypeVar

import anyio
import msgspec

from headrace import Backoff, BrokerError, PublishError
from headrace.lowlevel import Log
from headrace.pubsub.telegram._api import BotApi, Refusal, TelegramError, upload_time
from headrace.pubsub.telegram._pacing import ChatLimited, Pacer, Turn
from headrace.pubsub.telegram._params import Params, Uploads, chat_of, for_supergroup

T = TypeVar("T")

_TRIES = 3
_BETWEEN_TRIES = Backoff(initial=0.25)
# What a call meets when it is repeated after a redelivery, or comes too late to matter.
_POINTLESS = ("message is not modified", "message to delete not found", "query is too old")


class Pointless(TelegramError):
    """There is nobody to receive the call, or nothing left for it to do."""


class Sender:
    """A bot's connections and limits, on one event loop."""

    def __init__(self, api: BotApi, pacer: Pacer, publish_timeout: float) -> None:
        self.api = api
        self._pacer = pacer
        self._publish_timeout = publish_timeout
        self._log = Log(bot=api.bot_id)

    async def check(self) -> None:
        """Raise `BrokerError` unless the Redis, if any, and Telegram both answer."""
        if self._pacer.shared is not None and not self.api.closed:
            await self._pacer.shared.check()
        await self.api.call("getMe")

    async def aclose(self) -> None:
        await self.api.aclose()
        if self._pacer.shared is not None:
            await self._pacer.shared.redis.aclose()

    async def send(
        self, method: str, params: Params, uploads: Uploads, priority: int, *, moved: bool = False
    ) -> msgspec.Raw:
        """The call's result. Raises `PublishError`."""
        if self.api.closed:
            raise PublishError("this Telegram backend is closed: make a new one")
        try:
            return await self._send_in_time(method, params, uploads, priority)
        except Refusal as refusal:
            new_id = None if moved else refusal.new_chat_id
            if new_id is None or (again := for_supergroup(params, new_id)) is None:
                raise _for_the_caller(refusal, too_late=new_id is not None) from None
        self._log.info("a group became a supergroup", chat=chat_of(params), new_chat=new_id)
        return await self.send(method, again, uploads, priority, moved=True)

    async def pace(
        self, method: str, params: Params, priority: int, request: Callable[[], Awaitable[T]]
    ) -> T:
        """Await `request()` within the limits, however long that takes."""
        async with self._pacer.turn(method, params, priority) as turn, self._pacer.in_order(turn):
            return await self._until_not_limited(turn, method, params, request)

    async def _send_in_time(
        self, method: str, params: Params, uploads: Uploads, priority: int
    ) -> msgspec.Raw:
        seconds = self._publish_timeout + upload_time(uploads)
        async with self._pacer.turn(method, params, priority) as turn:
            with anyio.move_on_after(seconds):
                async with self._pacer.in_order(turn):
                    return await self._keep_trying(turn, method, params, uploads)
        late = f"{method} was not made within {seconds:g} s"
        if turn.limited and (chat := chat_of(params)) is not None:
            raise ChatLimited(f"{late}, since chat {chat} is at its limit: send it less")
        raise PublishError(f"{late}: Telegram is slow, or the bot is at its overall limit")

    async def _keep_trying(
        self, turn: Turn, method: str, params: Params, uploads: Uploads
    ) -> msgspec.Raw:
        failures = 0
        while True:
            try:
                return await self._until_not_limited(
                    turn, method, params, lambda: self.api.send(method, params, uploads)
                )
            except Refusal:
                raise
            except BrokerError as error:
                # Trying here spares the handler a second call, and the chat its earlier replies.
                if (failures := failures + 1) == _TRIES or self.api.closed:
                    if isinstance(error, TelegramError):
                        raise
                    raise PublishError(str(error)) from None
                await anyio.sleep(_BETWEEN_TRIES.delay(failures))

    async def _until_not_limited(
        self, turn: Turn, method: str, params: Params, request: Callable[[], Awaitable[T]]
    ) -> T:
        while True:
            try:
                async with self._pacer.permit(turn):
                    return await request()
            except Exception as error:
                if (seconds := getattr(error, "retry_after", None)) is None:
                    raise
                turn.put_off(seconds)
                chat = chat_of(params)
                self._log.warning("Telegram asks to wait", method=method, chat=chat, wait=seconds)


def _for_the_caller(refusal: Refusal, *, too_late: bool) -> TelegramError:
    code, description = refusal.code, refusal.description
    too_late = too_late or any(text in description for text in _POINTLESS)
    kind = Pointless if too_late or code == HTTPStatus.FORBIDDEN else TelegramError
    # A revoked token is no fault of the message's, which must still be there when it is mended.
    permanent = code != HTTPStatus.UNAUTHORIZED
    return kind(str(refusal), code=code, description=description, permanent=permanent)
