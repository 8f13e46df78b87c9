"""Messages as Bot API calls."""

import copy
import inspect
import re
from collections.abc import Awaitable, Callable, Sequence
from http import HTTPStatus
from typing import TYPE_CHECKING, Any, Self, TypeVar

import msgspec

from headrace import ArgumentTypeError, Message, PublishError
from headrace.backend import check_outgoing, on_shared_loop
from headrace.lowlevel import Log, check_callable, check_name, check_seconds, task_group
from headrace.pubsub._connections import PerLoop
from headrace.pubsub.telegram._api import DEFAULT_API_URL, BotApi, Refusal, TelegramError
from headrace.pubsub.telegram._limits import Limit, SharedSlots
from headrace.pubsub.telegram._pacing import ChatLimited, Pacer
from headrace.pubsub.telegram._params import (
    File,
    Params,
    Uploads,
    chat_of,
    plain,
    read_files,
    without_nulls,
)
from headrace.pubsub.telegram._repeats import Repeats
from headrace.pubsub.telegram._sender import Pointless, Sender
from headrace.pubsub.telegram._splitting import split_message
from headrace.pubsub.telegram._updates import UNREADABLE

if TYPE_CHECKING:
    from redis.asyncio import Redis

T = TypeVar("T")

_Calls = list[tuple[Message, Params]]

_METHOD = re.compile(r"[A-Za-z][A-Za-z0-9]*")
_CHATS_AT_ONCE = 64

_decode_params = msgspec.json.Decoder(Params).decode


class TelegramPublisher:
    """Calls the Bot API: the topic is the method, and the payload its parameters as JSON.

    Calls that write to a chat keep their order and Telegram's limits. A limit is a pair of
    messages and seconds, or None for no limit. Calls are made on one background event loop, so
    any thread or loop may use it.

    Args:
        token: The bot's token.
        api_url: The Bot API server.
        chat_limit: For each chat.
        group_limit: For each group or channel, besides `chat_limit`.
        overall_limit: For all chats together.
        publish_timeout: Seconds that one call may take, its waits and retries included.
        timeout: Seconds to wait for one answer.
        proxy: The URL of a proxy to connect through.
        redis: A URL or a client, to count the limits over all the bot's processes. Without it,
            and while it is down, they count this publisher's calls alone.
        on_blocked: Called with the chat's id when a user has blocked the bot or is gone, or a
            group has removed it. It may be async, and what it raises is logged.
    """

    stores_messages = False

    def __init__(
        self,
        token: str,
        *,
        api_url: str = DEFAULT_API_URL,
        chat_limit: Limit | None = (1, 1.0),
        group_limit: Limit | None = (20, 60.0),
        overall_limit: Limit | None = (30, 1.0),
        publish_timeout: float = 90.0,
        timeout: float = 10.0,
        proxy: str | None = None,
        redis: "str | Redis | None" = None,
        on_blocked: Callable[[Any], object] | None = None,
    ) -> None:
        def connect() -> Sender:
            api = BotApi(token, api_url, timeout, proxy)
            shared = None if redis is None else SharedSlots(redis, api.bot_id, timeout)
            pacer = Pacer(chat_limit, group_limit, overall_limit, shared)
            return Sender(api, pacer, check_seconds("publish_timeout", publish_timeout))

        if on_blocked is not None:
            check_callable("on_blocked", on_blocked, "chat_id")
        self._unused = connect()  # It checks the arguments now, and refuses calls after a close.
        self._senders = PerLoop("TelegramPublisher", connect, Sender.aclose)
        self._on_blocked = on_blocked
        self._priority = 0
        self._repeats = Repeats()
        self._log = Log(bot=self._unused.api.bot_id)

    def priority(self, level: int) -> Self:
        """A publisher on the same limits and connections. Closing either closes both.

        A higher level goes first, and this publisher's own is 0. Calls below 0 are evenly spaced,
        so that they never use up a whole second's limit at once.
        """
        if not isinstance(level, int) or isinstance(level, bool):
            raise ArgumentTypeError(f"a priority must be a whole number, not {level!r}")
        other = copy.copy(self)
        other._priority = level  # noqa: SLF001
        return other

    async def publish(self, topic: str, *messages: Message) -> None:
        """Call the method `topic` for each message: in order for one chat, and chats side by side.

        A call to a user who has blocked the bot is logged, and counts as made.
        """
        check_outgoing(messages)
        sent: set[int] = set()
        try:
            _check_method(topic)
            await self._send_all(topic, _by_chat(topic, messages), sent)
        except PublishError as error:
            self._repeats.note_failure()
            error.unsent = [message for message in messages if id(message) not in sent]
            raise

    async def call(self, method: str, /, **params: object) -> Any:
        """Call a method within the same limits, and return its result, decoded from JSON.

        A parameter may be, or hold, a `File` to upload or one of aiogram's models.

        Raises:
            PublishError: The call failed. It is a `TelegramError` if Telegram said why, and
                `permanent` if Telegram will never accept it.
        """
        _check_method(method)
        files: dict[str, File] = {}
        given = plain(params, files)
        return msgspec.json.decode(await self._send(method, given, await read_files(files)))

    async def check_connection(self) -> None:
        """Raise `BrokerError` if Telegram or the Redis is out of reach, or refuses the login."""
        try:
            await on_shared_loop(lambda: self._sender().check())
        except Refusal as refusal:
            if refusal.retry_after is None:
                raise

    async def aclose(self) -> None:
        """Drop every connection."""
        self._unused.api.closed = True
        await on_shared_loop(self._senders.aclose)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        api = self._unused.api
        return f"<TelegramPublisher for bot {api.bot_id} at {api.address}>"

    def _sender(self) -> Sender:
        return self._unused if self._unused.api.closed else self._senders.get()

    async def _send_all(self, method: str, chats: list[_Calls], sent: set[int]) -> None:
        """Make the calls, and note in `sent` the `id` of each message whose call was made."""
        queues = iter(chats)
        errors: list[PublishError] = []

        async def serve_chats() -> None:
            for queue in queues:
                try:
                    for message, params in queue:
                        await self._deliver(method, message, params)
                        sent.add(id(message))
                except PublishError as error:
                    errors.append(error)
                    if not error.permanent and not isinstance(error, ChatLimited):
                        return  # In an outage, the other chats would only fail in their turn.

        async with task_group() as tasks:
            for _ in range(min(len(chats), _CHATS_AT_ONCE) - 1):
                tasks.start_soon(serve_chats)
            await serve_chats()
        if errors:
            raise min(errors, key=lambda error: (error.permanent, isinstance(error, ChatLimited)))

    async def _deliver(self, method: str, message: Message, params: Params) -> None:
        parts = split_message(params) if method.lower() == "sendmessage" else [params]
        try:
            for number, part in enumerate(parts):
                if not self._repeats.has(method, message, number):
                    await self._send(method, part, {})
                self._repeats.note(method, message, number)
        except Pointless as error:
            self._log.warning("dropped a call", chat=chat_of(params), reason=str(error))

    async def _send(self, method: str, params: Params, uploads: Uploads) -> msgspec.Raw:
        try:
            return await on_shared_loop(
                lambda: self._sender().send(method, params, uploads, self._priority)
            )
        except TelegramError as error:
            await report_refusal(self, params, error.code, error.description)
            raise


async def within_limits(
    publisher: TelegramPublisher, method: str, params: Params, request: Callable[[], Awaitable[T]]
) -> T:
    """Await another library's `request()` on the shared loop, within the publisher's limits.

    If it raises an error that has a `retry_after`, that is waited out and it is awaited again.
    """
    sender, priority = publisher._sender, publisher._priority  # noqa: SLF001
    return await on_shared_loop(lambda: sender().pace(method, params, priority, request))


async def report_refusal(
    publisher: TelegramPublisher, params: Params, code: int, description: str
) -> None:
    """Call the publisher's `on_blocked`, if this refusal means that the chat is lost to the bot."""
    on_blocked, log = publisher._on_blocked, publisher._log  # noqa: SLF001
    if on_blocked is None or code != HTTPStatus.FORBIDDEN or (chat := chat_of(params)) is None:
        return
    if "from_chat_id" in params and "user" not in description:
        return  # It may be the source of the copy that has removed the bot.
    try:
        result = on_blocked(int(chat) if re.fullmatch("-?[0-9]{1,19}", chat) else chat)
        if inspect.isawaitable(result):
            await result
    except Exception as error:
        log.error("on_blocked failed", error, chat=chat)


def _check_method(method: str) -> None:
    if not _METHOD.fullmatch(check_name("the method", method)):
        raise PublishError(
            f"{method!r} is not the name of a Bot API method, such as 'sendMessage': "
            "for any other topic, use a broker as the publisher",
            permanent=True,
        )


def _by_chat(method: str, messages: Sequence[Message]) -> list[_Calls]:
    chats: dict[str | None, _Calls] = {}
    for message in messages:
        try:
            params = without_nulls(_decode_params(message.payload or b"{}"))
        except UNREADABLE:
            raise PublishError(
                f"the payload for {method} must be a JSON object of its parameters: "
                "use reply(message, text), or Message.of({...})",
                permanent=True,
            ) from None
        chats.setdefault(chat_of(params), []).append((message, params))
    return list(chats.values())
