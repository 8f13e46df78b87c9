"""Messages as Bot API calls."""

import re
from collections.abc import Sequence
from http import HTTPStatus
from time import monotonic
from typing import Any, Self

import anyio
import msgspec

from headrace import Backoff, BrokerError, Message, PublishError
from headrace.backend import check_outgoing, on_shared_loop
from headrace.lowlevel import Log, check_name, check_seconds, task_group
from headrace.pubsub._connections import PerLoop
from headrace.pubsub.telegram._api import DEFAULT_API_URL, BotApi, Refusal
from headrace.pubsub.telegram._pacing import ChatLimited, Lane, Limit, Pacer
from headrace.pubsub.telegram._splitting import Params, split_message
from headrace.pubsub.telegram._updates import UNREADABLE

_Calls = list[tuple[Message, Params]]

_METHOD = re.compile(r"[A-Za-z][A-Za-z0-9]*")
_TRIES = 3
_BETWEEN_TRIES = Backoff(initial=0.25)
_CHATS_AT_ONCE = 64
# What a call meets when it is repeated after a redelivery, or comes too late to matter.
_POINTLESS = ("message is not modified", "message to delete not found", "query is too old")

_decode_params = msgspec.json.Decoder(Params).decode


class _Pointless(PublishError):
    """There is nobody to receive the call, or nothing left for it to do."""


class TelegramPublisher:
    """Calls the Bot API: the topic is the method, and the payload its parameters as JSON.

    Calls that write to a chat keep their order and Telegram's limits. A limit is a pair of calls
    and seconds, or None for no limit; it counts this publisher's calls in this process. They
    are made on one background event loop, so any thread or loop may use it.

    Args:
        token: The bot's token.
        api_url: The Bot API server.
        chat_limit: For each chat.
        group_limit: For each group or channel, besides `chat_limit`.
        overall_limit: For all chats together.
        publish_timeout: Seconds that one call may take, its waits and retries included.
        timeout: Seconds to wait for one answer.
        proxy: The URL of a proxy to connect through.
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
    ) -> None:
        def connect() -> tuple[BotApi, Pacer]:
            api = BotApi(token, api_url, timeout, proxy)
            return api, Pacer(chat_limit, group_limit, overall_limit)

        self._bot, _ = connect()  # to check the arguments now
        self._clients = PerLoop("TelegramPublisher", connect, lambda client: client[0].aclose())
        self._publish_timeout = check_seconds("publish_timeout", publish_timeout)
        self._log = Log(bot=self._bot.bot_id)

    async def publish(self, topic: str, *messages: Message) -> None:
        """Call the method `topic` for each message: in order for one chat, and chats side by side.

        A call to a user who has blocked the bot is logged, and counts as made.
        """
        check_outgoing(messages)
        sent: set[int] = set()
        try:
            _check_method(topic)
            await on_shared_loop(self._send_all, topic, _by_chat(topic, messages), sent)
        except PublishError as error:
            error.unsent = [message for message in messages if id(message) not in sent]
            raise

    async def call(self, method: str, /, **params: object) -> Any:
        """Call a method within the same limits, and return its result, decoded from JSON.

        Raises:
            PublishError: The call failed. It is `permanent` if Telegram will never accept it.
        """
        _check_method(method)
        given = {name: value for name, value in params.items() if value is not None}
        return msgspec.json.decode(await on_shared_loop(self._send, method, given))

    async def check_connection(self) -> None:
        """Raise `BrokerError` if Telegram is out of reach or refuses the token."""
        try:
            await on_shared_loop(self._request, "getMe", b"{}")
        except Refusal as refusal:
            if refusal.retry_after is None:
                raise

    async def aclose(self) -> None:
        """Drop every connection."""
        self._bot.closed = True
        await on_shared_loop(self._clients.aclose)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        return f"<TelegramPublisher for bot {self._bot.bot_id} at {self._bot.address}>"

    async def _send_all(self, method: str, chats: list[_Calls], sent: set[int]) -> None:
        """Make the calls, and note in `sent` the `id` of each message whose call was made."""
        queues = iter(chats)
        errors: list[PublishError] = []

        async def serve_chats() -> None:
            for queue in queues:
                try:
                    for message, params in queue:
                        await self._deliver(method, params)
                        sent.add(id(message))
                except PublishError as error:
                    errors.append(error)
                    if not error.permanent and not isinstance(error, ChatLimited):
                        return  # In an outage, the other chats would only fail in their turn.

        async with task_group() as tasks:
            for _ in range(min(len(chats), _CHATS_AT_ONCE)):
                tasks.start_soon(serve_chats)
        if errors:
            raise min(errors, key=lambda error: (error.permanent, isinstance(error, ChatLimited)))

    async def _deliver(self, method: str, params: Params) -> None:
        try:
            for part in split_message(params) if method.lower() == "sendmessage" else [params]:
                await self._send(method, part)
        except _Pointless as error:
            self._log.warning("dropped a call", chat=_chat_of(params), reason=str(error))

    async def _send(self, method: str, params: Params, *, moved: bool = False) -> msgspec.Raw:
        try:
            return await self._send_in_time(method, _chat_of(params), Message.of(params).payload)
        except Refusal as refusal:
            if refusal.new_chat_id is None or moved:
                raise _as_publish_error(refusal) from None
            new_id = refusal.new_chat_id
        self._log.info("a group became a supergroup", chat=_chat_of(params), new_chat=new_id)
        return await self._send(method, params | {"chat_id": new_id}, moved=True)

    async def _send_in_time(self, method: str, chat: str | None, body: bytes) -> msgspec.Raw:
        async with self._clients.get()[1].lane(method, chat) as lane:
            with anyio.move_on_after(self._publish_timeout):
                async with lane.turn:
                    return await self._keep_trying(lane, method, chat, body)
        late = f"{method} was not made within {self._publish_timeout:g} s"
        if lane.limited and chat is not None:
            raise ChatLimited(f"{late}, since chat {chat} is at its limit: send it less")
        raise PublishError(f"{late}: Telegram is slow, or the bot is at its overall limit")

    async def _keep_trying(
        self, lane: Lane, method: str, chat: str | None, body: bytes
    ) -> msgspec.Raw:
        failures = 0
        while True:
            try:
                async with lane.permit():
                    return await self._request(method, body)
            except Refusal as refusal:
                if (seconds := refusal.retry_after) is None:
                    raise
                lane.blocked_until = max(lane.blocked_until, monotonic() + seconds)
                self._log.warning("Telegram asks to wait", method=method, chat=chat, wait=seconds)
            except BrokerError as error:
                # Trying here spares the handler a second call, and the chat its earlier replies.
                if (failures := failures + 1) == _TRIES or self._bot.closed:
                    raise PublishError(str(error)) from None
                await anyio.sleep(_BETWEEN_TRIES.delay(failures))

    async def _request(self, method: str, body: bytes) -> msgspec.Raw:
        return await (self._bot if self._bot.closed else self._clients.get()[0]).call(method, body)


def _as_publish_error(refusal: Refusal) -> PublishError:
    if refusal.code == HTTPStatus.FORBIDDEN or any(t in refusal.description for t in _POINTLESS):
        return _Pointless(str(refusal), permanent=True)
    # A revoked token is no fault of the message's, which must still be there when it is mended.
    return PublishError(str(refusal), permanent=refusal.code != HTTPStatus.UNAUTHORIZED)


def _chat_of(params: Params) -> str | None:
    return None if (chat := params.get("chat_id")) is None else str(chat)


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
            params = _decode_params(message.payload or b"{}")
        except UNREADABLE:
            raise PublishError(
                f"the payload for {method} must be a JSON object of its parameters: "
                "use reply(message, text), or Message.of({...})",
                permanent=True,
            ) from None
        chats.setdefault(_chat_of(params), []).append((message, params))
    return list(chats.values())
