"""Messages as Bot API calls."""

import copy
import inspect
import re
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Self, TypeVar

import msgspec

from headrace import ArgumentTypeError, Message, PublishError
from headrace.backend import check_outgoing, link_store, on_shared_loop
from headrace.lowlevel import Log, check_callable, check_duration, check_name, task_group
from headrace.pubsub._connections import PerLoop
from headrace.pubsub._schemes import PubSub
from headrace.pubsub.telegram._api import DEFAULT_API_URL, BotApi, Refusal, TelegramError
from headrace.pubsub.telegram._live import LiveAnswer, live_answer
from headrace.pubsub.telegram._pacing import ChatLimited, Pacer, Rate, Rates
from headrace.pubsub.telegram._params import (
    File,
    Params,
    Uploads,
    chat_of,
    plain,
    read_files,
    without_nulls,
)
from headrace.pubsub.telegram._refusals import lost_chat
from headrace.pubsub.telegram._sender import Pointless, Sender
from headrace.pubsub.telegram._splitting import split_message
from headrace.pubsub.telegram._updates import UNREADABLE

if TYPE_CHECKING:
    from redis.asyncio import Redis

T = TypeVar("T")

_Calls = list[tuple[Message, Params]]

_METHOD = re.compile(r"[A-Za-z][A-Za-z0-9]*")
_CHATS_AT_ONCE = 64
_MOST_HALF_SENT = 1000

_decode_params = msgspec.json.Decoder(Params).decode


class TelegramPublisher:
    """Calls the Bot API: the topic is the method, and the payload its parameters as JSON.

    Calls that write to a chat keep their order and Telegram's limits. A limit is a pair of
    messages and seconds, or None for no limit. Calls are made on one background event loop, so
    any thread or loop may use it.

    Args:
        token: The bot's token.
        store: A backend or its URL, in which the limits are counted over all the bot's processes.
            Without one, and while it is down, they count this publisher's calls alone.
        api_url: The Bot API server.
        chat_limit: For each chat.
        group_limit: For each group or channel, besides `chat_limit`.
        overall_limit: For all chats together.
        publish_timeout: Seconds that one call may take, its waits and retries included.
        timeout: Seconds to wait for one answer.
        proxy: The URL of a proxy to connect through.
        redis: A Redis URL or client, in place of `store`.
        on_blocked: Called with the chat's id when a user has blocked the bot or is gone, or a
            group has removed it. It may be async, and what it raises is logged.
    """

    stores_messages = False

    def __init__(
        self,
        token: str,
        store: PubSub | str | None = None,
        *,
        api_url: str = DEFAULT_API_URL,
        chat_limit: Rate | None = (1, 1.0),
        group_limit: Rate | None = (20, 60.0),
        overall_limit: Rate | None = (30, 1.0),
        publish_timeout: float | timedelta = 90.0,
        timeout: float | timedelta = 10.0,
        proxy: str | None = None,
        redis: "str | Redis | None" = None,
        on_blocked: Callable[[Any], object] | None = None,
    ) -> None:
        def connect() -> Sender:
            api = BotApi(token, api_url, timeout, proxy)
            pacer = Pacer(api.bot_id, self._rates, self._link, lease=api.timeout)
            return Sender(api, pacer, check_duration("publish_timeout", publish_timeout))

        self._rates = Rates(chat_limit, group_limit, overall_limit)
        self._link = link_store("TelegramPublisher", store, redis=redis)
        if on_blocked is not None:
            check_callable("on_blocked", on_blocked, "chat_id")
        self._unused = connect()  # It checks the arguments now, and refuses calls after a close.
        self._senders = PerLoop("TelegramPublisher", connect, lambda sender: sender.api.aclose())
        self._on_blocked = on_blocked
        self._priority = 0
        self._half_sent: dict[tuple[str, int], int] = {}  # the parts sent of a text that failed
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

    def live(
        self,
        chat_id: int | str,
        parse_mode: str | None = None,
        *,
        can_stop: bool = False,
        **params: object,
    ) -> AbstractAsyncContextManager[LiveAnswer]:
        """A block whose answer the chat sees as it is written, and sees "typing" before that.

        The answer keeps within the limits, and goes on in a new message past 4,096 characters.
        However the block ends, leaving it waits until the last text is sent. Markup that Telegram
        refuses is sent as plain text.

        In the call for an update, the block is cut short when that update's author sends `/stop`
        or presses the stop button. The code after it then runs, with `answer.stopped` set.

        Args:
            chat_id: The chat.
            parse_mode: The text's markup, if it has any.
            can_stop: In a private chat, show the unfinished text as a draft with a stop button.
            params: Further parameters of `sendMessage`, such as `message_thread_id`.

        Raises:
            PublishError: The last text could not be sent.
        """

        async def call(method: str, given: Params) -> Any:
            return msgspec.json.decode(await self._send(method, given, {}))

        if not isinstance(chat_id, int | str):
            raise ArgumentTypeError(f"chat_id must be a chat's id, not {type(chat_id).__name__}")
        pause = max((each.per / each.count for each in self._rates.limits(str(chat_id))), default=0)
        given = plain(params | {"chat_id": chat_id, "parse_mode": parse_mode})
        return live_answer(call, given, pause=pause, can_stop=can_stop, log=self._log)

    async def download(self, file_id: str) -> bytes:
        """The content of a file, such as one that a user has sent. Telegram allows 20 MB.

        A `--local` server allows any size, if its folder is mounted here at the same path.

        Raises:
            PublishError: As for `call`. Its text never has the token.
        """
        check_name("file_id", file_id)
        return await on_shared_loop(lambda: self._sender().download(file_id))

    async def check_connection(self) -> None:
        """Raise `BrokerError` if Telegram or the store is out of reach, or refuses the login."""
        try:
            await on_shared_loop(lambda: self._sender().check())
        except Refusal as refusal:
            if refusal.retry_after is None:
                raise

    async def aclose(self) -> None:
        """Drop every connection."""
        self._unused.api.closed = True
        await on_shared_loop(self._senders.aclose)
        await on_shared_loop(self._link.aclose)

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
        key = message.uuid, hash(message.payload)
        first = sent = self._half_sent.pop(key, 0)
        try:
            for part in parts[first:]:
                await self._send(method, part, {})
                sent += 1
        except Pointless as error:
            self._log.warning("dropped a call", chat=chat_of(params), reason=str(error))
        except PublishError:
            if sent:
                self._half_sent[key] = sent
                for oldest in list(self._half_sent)[:-_MOST_HALF_SENT]:
                    self._half_sent.pop(oldest, None)
            raise

    async def _send(self, method: str, params: Params, uploads: Uploads) -> msgspec.Raw:
        try:
            return await on_shared_loop(
                lambda: self._sender().send(method, params, uploads, self._priority)
            )
        except TelegramError as error:
            await report_refusal(self, params, error.description)
            raise


async def within_limits(
    publisher: TelegramPublisher, method: str, params: Params, request: Callable[[], Awaitable[T]]
) -> T:
    """Await another library's `request()` on the shared loop, within the publisher's limits.

    If it raises an error that has a `retry_after`, that is waited out and it is awaited again.
    """
    sender, priority = publisher._sender, publisher._priority  # noqa: SLF001
    return await on_shared_loop(lambda: sender().pace(method, params, priority, request))


async def report_refusal(publisher: TelegramPublisher, params: Params, description: str) -> None:
    """Call the publisher's `on_blocked`, if this refusal means that the chat is lost to the bot."""
    on_blocked, log = publisher._on_blocked, publisher._log  # noqa: SLF001
    if on_blocked is None or (chat := lost_chat(params, description)) is None:
        return
    try:
        if inspect.isawaitable(result := on_blocked(chat)):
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
