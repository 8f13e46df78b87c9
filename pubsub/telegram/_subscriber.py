"""A bot's updates, by long polling."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Self

from headrace import ArgumentError, ArgumentTypeError, Subscription
from headrace.backend import Start, check_subscription
from headrace.lowlevel import Log, check_count, check_name, check_seconds
from headrace.pubsub.telegram._api import DEFAULT_API_URL, BotApi
from headrace.pubsub.telegram._inboxes import Inboxes, OnGiveUp
from headrace.pubsub.telegram._poller import Poller
from headrace.pubsub.telegram._updates import DEFAULT_KINDS, EVERY_KIND


class TelegramSubscriber:
    """Polls for a bot's updates, and confirms each only when it has been handled.

    A topic is a kind of update, such as `"message"`, or `"*"` for all. The payload is the whole
    update as JSON, and the key is its chat's id, else its user's. A bot has one offset, so make
    one subscriber for all its handlers; groups and `start` mean nothing here.

    Args:
        token: The bot's token.
        api_url: The Bot API server.
        allowed_updates: The kinds that Telegram should keep for the bot. By default, its usual
            ones and any other that has a handler.
        give_up_after: After this many failures, or one `Reject`, an update is logged and
            confirmed, since it would hold up the whole bot. A broker's outage does not count.
            None never gives up.
        on_give_up: Called, and awaited if need be, with the message and its last error before
            such an update is confirmed.
        poll_timeout: Whole seconds for which Telegram may keep a poll waiting.
        rival_timeout: Seconds for which to put up with another poller, as during a deployment.
        timeout: Seconds to wait for an answer, beyond `poll_timeout`.
        proxy: The URL of a proxy to connect through.
    """

    def __init__(
        self,
        token: str,
        *,
        api_url: str = DEFAULT_API_URL,
        allowed_updates: Iterable[str] | None = None,
        give_up_after: int | None = 5,
        on_give_up: OnGiveUp | None = None,
        poll_timeout: int = 25,
        rival_timeout: float = 15.0,
        timeout: float = 10.0,
        proxy: str | None = None,
    ) -> None:
        self._api = api = BotApi(token, api_url, timeout, proxy)
        self._allowed = None if allowed_updates is None else _checked_kinds(allowed_updates)
        log = Log(bot=api.bot_id)
        self._inboxes = Inboxes(str(api.bot_id), log, give_up_after, on_give_up)
        self._poller = Poller(
            api,
            self._inboxes,
            self._allowed,
            poll_timeout=check_count("poll_timeout", poll_timeout),
            rival_timeout=check_seconds("rival_timeout", rival_timeout, allow_zero=True),
        )

    @property
    def ignored(self) -> Mapping[str, int]:
        """How many updates of each kind were confirmed because no handler wanted them."""
        return dict(self._inboxes.ignored)

    def subscribe(
        self, topic: str, *, group: str | None = None, start: Start | None = None
    ) -> AbstractAsyncContextManager[Subscription]:
        """Read one kind of update, or with `"*"` all, from the oldest that is unconfirmed."""
        check_subscription(topic, group, start)
        allowed = self._allowed
        if allowed is not None and topic not in (EVERY_KIND, *(allowed or DEFAULT_KINDS)):
            raise ArgumentError(f"no {topic!r} update would ever come: add it to allowed_updates")
        return self._poller.subscribe(topic)

    async def aclose(self) -> None:
        """Confirm what has been handled, end every subscription and drop the connections."""
        try:
            await self._poller.finish()
        finally:
            await self._api.aclose()
            self._inboxes.changed.notify()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        return f"<TelegramSubscriber for bot {self._api.bot_id} at {self._api.address}>"


def _checked_kinds(kinds: Iterable[str]) -> list[str]:
    if isinstance(kinds, str) or not isinstance(kinds, Iterable):
        raise ArgumentTypeError("allowed_updates must be a list of kinds, such as ['message']")
    checked = [check_name("a kind in allowed_updates", kind) for kind in kinds]
    if EVERY_KIND in checked:
        raise ArgumentError("allowed_updates takes no '*': name each kind, or leave it out")
    return checked
