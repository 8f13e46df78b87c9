"""A bot's updates, by long polling."""

import math
from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager
from datetime import timedelta
from typing import Self

from headrace import ArgumentError, ArgumentTypeError, Subscription
from headrace.backend import Backlog, Start, check_subscription
from headrace.lowlevel import Log, check_duration, check_name
from headrace.pubsub._schemes import PubSub
from headrace.pubsub.telegram._api import DEFAULT_API_URL, BotApi
from headrace.pubsub.telegram._get_updates import GetUpdates
from headrace.pubsub.telegram._poller import Poller
from headrace.pubsub.telegram._spool import Spool
from headrace.pubsub.telegram._updates import DEFAULT_KINDS, EVERY_KIND


class TelegramSubscriber:
    """Polls for a bot's updates, and confirms each only when it is in the spool.

    A topic is a kind of update, such as `"message"`, or `"*"` for all. The payload is the whole
    update as JSON, and the key is its chat's id, else its user's. A bot has one offset, so make
    one subscriber for all its handlers.

    Args:
        token: The bot's token.
        spool: Required. A SQLite, Redis or Postgres backend or its URL, which keeps the updates
            until the handlers have finished them. Replicas share it. `"memory://"` keeps nothing
            over a restart.
        api_url: The Bot API server.
        allowed_updates: The kinds that Telegram should keep for the bot. By default, its usual
            ones and any other that has a handler.
        poll_timeout: Seconds, rounded up, for which Telegram may keep a poll waiting.
        rival_timeout: Seconds for which to put up with another poller, as during a deployment.
        timeout: Seconds to wait for an answer, beyond `poll_timeout`.
        proxy: The URL of a proxy to connect through.

    Attributes:
        store: The spool. A router that reads from this subscriber keeps its records there.
        needs_one_process: Why the program cannot run as several replicas, or None if it can.
    """

    def __init__(
        self,
        token: str,
        *,
        spool: PubSub | str | None = None,
        api_url: str = DEFAULT_API_URL,
        allowed_updates: Iterable[str] | None = None,
        poll_timeout: float | timedelta = 25,
        rival_timeout: float | timedelta = 15.0,
        timeout: float | timedelta = 10.0,
        proxy: str | None = None,
    ) -> None:
        self._api = api = BotApi(token, api_url, timeout, proxy)
        self._allowed = None if allowed_updates is None else _checked_kinds(allowed_updates)
        updates = GetUpdates(
            api,
            Log(bot=api.bot_id),
            self._allowed,
            poll_timeout=math.ceil(check_duration("poll_timeout", poll_timeout)),
            rival_timeout=check_duration("rival_timeout", rival_timeout, allow_zero=True),
        )
        self._spool = Spool(spool, api.bot_id)
        self._poller = Poller(updates, self._spool)
        self.store = self._spool.bus
        self.needs_one_process: str | None = getattr(self.store, "needs_one_process", None)

    def subscribe(
        self, topic: str, *, group: str | None = None, start: Start | None = None
    ) -> AbstractAsyncContextManager[Subscription]:
        """Read one kind of update, or with `"*"` all.

        A new group starts where the bot's other groups are, unless `start` is given.
        """
        check_subscription(topic, group, start)
        allowed = self._allowed
        if allowed is not None and topic not in (EVERY_KIND, *(allowed or DEFAULT_KINDS)):
            raise ArgumentError(f"no {topic!r} update would ever come: add it to allowed_updates")
        return self._poller.subscribe(topic, group, start)

    async def backlog(self, topic: str, group: str) -> Backlog | None:
        """What the group has left in the spool."""
        return await self._spool.backlog(topic, group)

    async def aclose(self) -> None:
        """End every subscription and drop the connections. The spool closes with its last user."""
        try:
            await self._api.aclose()
        finally:
            await self._spool.aclose()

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
