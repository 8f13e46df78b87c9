"""A bot's updates, by long polling."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Self

from headrace import ArgumentError, ArgumentTypeError, Subscription
from headrace.backend import Backlog, Start, check_subscription
from headrace.lowlevel import Log, check_count, check_name, check_seconds
from headrace.pubsub._schemes import PubSub
from headrace.pubsub.telegram._api import DEFAULT_API_URL, BotApi
from headrace.pubsub.telegram._get_updates import GetUpdates
from headrace.pubsub.telegram._giving_up import GiveUpAfter
from headrace.pubsub.telegram._inboxes import Inboxes, OnGiveUp
from headrace.pubsub.telegram._poller import Poller
from headrace.pubsub.telegram._spool import Spool, check_no_giving_up
from headrace.pubsub.telegram._spool_poller import SpoolPoller
from headrace.pubsub.telegram._updates import DEFAULT_KINDS, EVERY_KIND

_ONE_POLLER = "Telegram lets only one process poll for a bot: give TelegramSubscriber a spool"


class TelegramSubscriber:
    """Polls for a bot's updates, and confirms each only when it is in the spool, or handled.

    A topic is a kind of update, such as `"message"`, or `"*"` for all. The payload is the whole
    update as JSON, and the key is its chat's id, else its user's. A bot has one offset, so make
    one subscriber for all its handlers.

    Args:
        token: The bot's token.
        spool: A SQLite, Redis, Postgres or memory backend, which stores the updates for the
            handlers. Then no chat holds up another, nothing is given up on, and the program may
            run as several replicas. Closing this closes it. Without one, groups and `start` mean
            nothing.
        api_url: The Bot API server.
        allowed_updates: The kinds that Telegram should keep for the bot. By default, its usual
            ones and any other that has a handler.
        give_up_after: Without a spool, an update is logged and confirmed after this many failures
            or one `Reject`, since it would hold up the whole bot. A broker's outage does not
            count. By default a failing update is kept for ten minutes, or until it holds up the
            bot while others succeed. None never gives up.
        on_give_up: Called, and awaited if need be, with the message and its last error before
            such an update is confirmed.
        poll_timeout: Whole seconds for which Telegram may keep a poll waiting.
        rival_timeout: Seconds for which to put up with another poller, as during a deployment.
        timeout: Seconds to wait for an answer, beyond `poll_timeout`.
        proxy: The URL of a proxy to connect through.

    Attributes:
        needs_one_process: Why the program cannot run as several replicas, or None if it can.
    """

    def __init__(
        self,
        token: str,
        *,
        spool: PubSub | None = None,
        api_url: str = DEFAULT_API_URL,
        allowed_updates: Iterable[str] | None = None,
        give_up_after: GiveUpAfter = ...,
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
        updates = GetUpdates(
            api,
            log,
            self._allowed,
            poll_timeout=check_count("poll_timeout", poll_timeout),
            rival_timeout=check_seconds("rival_timeout", rival_timeout, allow_zero=True),
        )
        self._spool = None if spool is None else Spool(spool, api.bot_id)
        self._poller = Poller(updates, self._inboxes)
        self._spool_poller = SpoolPoller(updates, self._spool, log) if self._spool else None
        self.needs_one_process = _ONE_POLLER if spool is None else None
        if spool is not None:
            check_no_giving_up(give_up_after, on_give_up)

    @property
    def ignored(self) -> Mapping[str, int]:
        """How many updates of each kind were confirmed because no handler wanted them."""
        return dict(self._inboxes.ignored)

    def subscribe(
        self, topic: str, *, group: str | None = None, start: Start | None = None
    ) -> AbstractAsyncContextManager[Subscription]:
        """Read one kind of update, or with `"*"` all.

        In a spool, a new group starts where the bot's other groups are, unless `start` is given.
        """
        check_subscription(topic, group, start)
        allowed = self._allowed
        if allowed is not None and topic not in (EVERY_KIND, *(allowed or DEFAULT_KINDS)):
            raise ArgumentError(f"no {topic!r} update would ever come: add it to allowed_updates")
        if self._spool_poller is not None:
            return self._spool_poller.subscribe(topic, group, start)
        return self._poller.subscribe(topic)

    async def backlog(self, topic: str, group: str) -> Backlog | None:
        """What the group has left in the spool. Without one, the bot's unconfirmed updates."""
        return await (self._spool.backlog(topic, group) if self._spool else self._poller.backlog())

    async def aclose(self) -> None:
        """Confirm what has been handled, end every subscription and drop the connections."""
        try:
            await self._poller.finish()
        finally:
            await self._api.aclose()
            self._inboxes.changed.notify()
            if self._spool is not None:
                await self._spool.bus.aclose()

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
