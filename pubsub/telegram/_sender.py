"""Making one call: its turn in the limits, its tries and its deadline."""

from collections.abc import Awaitable, Callable
from datetime import timedelta
from functools import partial
from typing import TypeVar

import anyio
import msgspec

from headrace import Backoff, BrokerError, PublishError
from headrace.lowlevel import Log
from headrace.pubsub.telegram._api import BotApi, Refusal, TelegramError, upload_time
from headrace.pubsub.telegram._pacing import ChatLimited, Pacer, Turn
from headrace.pubsub.telegram._params import Params, Uploads, chat_of, for_supergroup
from headrace.pubsub.telegram._refusals import verdict_on

T = TypeVar("T")

_TRIES = 3
_BETWEEN_TRIES = Backoff(initial=0.25)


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
        """Raise `BrokerError` unless the store, if any, and Telegram both answer."""
        if not self.api.closed:
            await self._pacer.check()
        await self.api.call("getMe")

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

    async def download(self, file_id: str) -> bytes:
        """A file's content. Raises `PublishError`."""
        file = msgspec.json.decode(await self.send("getFile", {"file_id": file_id}, {}, 0))
        if not isinstance(file, dict) or not isinstance(path := file.get("file_path"), str):
            raise PublishError("Telegram has the file, but gave no path to download it from")
        return await self._keep_trying(lambda: self.api.download(path, file.get("file_size") or 0))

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
        request = partial(self.api.send, method, params, uploads)
        async with self._pacer.turn(method, params, priority) as turn:
            with anyio.move_on_after(seconds):
                async with self._pacer.in_order(turn):
                    return await self._keep_trying(
                        lambda: self._until_not_limited(turn, method, params, request)
                    )
        late = f"{method} was not made within {seconds:g} s"
        if turn.lane.limited and (chat := chat_of(params)) is not None:
            raise ChatLimited(f"{late}, since chat {chat} is at its limit: send it less")
        raise PublishError(f"{late}: Telegram is slow, or the bot is at its overall limit")

    async def _keep_trying(self, attempt: Callable[[], Awaitable[T]]) -> T:
        failures = 0
        while True:
            try:
                return await attempt()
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
                if isinstance(seconds, timedelta):
                    seconds = seconds.total_seconds()
                turn.put_off(seconds)
                chat = chat_of(params)
                self._log.warning("Telegram asks to wait", method=method, chat=chat, wait=seconds)


def _for_the_caller(refusal: Refusal, *, too_late: bool) -> TelegramError:
    code, description = refusal.code, refusal.description
    verdict = "pointless" if too_late else verdict_on(code, description)
    kind = Pointless if verdict == "pointless" else TelegramError
    return kind(str(refusal), code=code, description=description, permanent=verdict != "outage")
