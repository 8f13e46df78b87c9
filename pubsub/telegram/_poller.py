"""Long polling that confirms an update only after it was handled."""

import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus
from time import monotonic

import anyio
import anyio.lowlevel
import msgspec

from headrace import BrokerError, Subscription
from headrace.backend import release
from headrace.lowlevel import background, describe
from headrace.pubsub.telegram._api import BotApi, Refusal
from headrace.pubsub.telegram._inboxes import Inbox, Inboxes
from headrace.pubsub.telegram._offset import WINDOW, Unconfirmed
from headrace.pubsub.telegram._updates import (
    DEFAULT_KINDS,
    EVERY_KIND,
    OPT_IN_KINDS,
    UNREADABLE,
    read_update,
)

_WEBHOOK_IS_SET = (
    "this bot has a webhook, so Telegram will not let it poll: remove that with "
    "TelegramPublisher.call('deleteWebhook'), or read from a TelegramWebhook"
)

_SAME_OFFSET_GAP = 0.55  # Asked for one offset twice in 0.5 s, Telegram shows a single update.
_WAIT_FOR_UNFINISHED = 0.03  # since a poll downloads the unfinished updates again
_CONFIRM_INTERVAL = 0.5
_HELD_UP_AFTER = 1.0
_RIVAL_GONE_AFTER = 30.0
_MOST_WAITING = 10 * WINDOW  # Only updates that expire while they wait can pile up like this.

_decode_list = msgspec.json.Decoder(list[msgspec.Raw]).decode


class Poller:
    """Polls for all of a bot's subscriptions.

    It has no task of its own, since subscriptions come and go in any order. One that wants updates
    polls for everybody, unless another is doing so; if none wants any, they stay with Telegram.
    """

    def __init__(
        self,
        api: BotApi,
        inboxes: Inboxes,
        allowed: list[str] | None,
        *,
        poll_timeout: int,
        rival_timeout: float,
    ) -> None:
        self._api = api
        self._inboxes = inboxes
        self._allowed = allowed
        self._poll_timeout = poll_timeout
        self._rival_timeout = rival_timeout
        self._unconfirmed = Unconfirmed()
        self._polling = self._failing = False
        self._saw_failure: set[Inbox] = set()
        self._offset: int | None = None
        self._asked_at = self._answered_at = self._moved_at = self._not_before = -math.inf
        self._first_conflict = self._last_conflict = -math.inf
        self._warned_about: int | None = None

    @asynccontextmanager
    async def subscribe(self, topic: str) -> AsyncIterator[Subscription]:
        """A subscription. The last one to leave confirms what is finished."""
        await self._check_bot()
        try:
            async with (
                self._inboxes.reading(topic, self._fill) as reader,
                background(self._keep_confirming),
            ):
                yield reader
        finally:
            if not self._inboxes.all:
                await self.finish()

    async def finish(self) -> None:
        """Confirm what is finished, and forget the rest: Telegram will show it again."""
        unconfirmed, self._unconfirmed = self._unconfirmed, Unconfirmed()
        self._saw_failure.clear()
        if not unconfirmed.confirmable:
            return
        # Telegram would keep a repeated offset waiting, so another is sent in between.
        offsets = [0, self._offset] if unconfirmed.offset == self._offset else [unconfirmed.offset]

        async def confirm() -> None:
            for offset in offsets:
                request = {"offset": offset, "limit": 1, "timeout": 0}
                await self._api.call("getUpdates", msgspec.json.encode(request))

        if error := await release(confirm):
            self._inboxes.log.warning(
                "could not confirm the last updates, so they may be handled again",
                count=unconfirmed.confirmable,
                error=describe(error),
            )

    async def _check_bot(self) -> None:
        try:
            webhook = msgspec.json.decode(await self._api.call("getWebhookInfo"))
        except Refusal as refusal:
            if refusal.retry_after is None:
                raise
            return  # Telegram is there and knows the token. The first poll will tell the rest.
        if isinstance(webhook, dict) and webhook.get("url"):
            raise BrokerError(_WEBHOOK_IS_SET, permanent=True)

    async def _fill(self, inbox: Inbox) -> None:
        """Return when `inbox` has updates, or when a failure that it saw is over."""
        await anyio.lowlevel.checkpoint_if_cancelled()
        while not inbox.waiting and (self._failing or inbox not in self._saw_failure):
            if self._api.closed:
                raise anyio.EndOfStream
            if self._polling:
                await self._inboxes.changed.wait()
                continue
            try:
                await self._poll_when_due()
            except BrokerError:
                if not self._api.closed:
                    self._saw_failure.add(inbox)
                    raise
        self._saw_failure.discard(inbox)

    async def _keep_confirming(self) -> None:
        """Confirm what is finished, also while every handler is too busy to fetch."""
        while True:
            await anyio.sleep(_CONFIRM_INTERVAL)
            self._warn_if_blocked()
            if not self._polling and self._unconfirmed.confirmable:
                try:
                    await self._poll_when_due()
                except BrokerError as error:
                    self._inboxes.log.warning("confirming failed; trying again", error=str(error))

    async def _poll_when_due(self) -> None:
        self._polling = True
        try:
            await self._wait_until_due()
            await self._poll()
            self._failing = False
        except BrokerError:
            self._failing = True
            raise
        finally:
            self._polling = False
            self._inboxes.changed.notify()

    async def _wait_until_due(self) -> None:
        await self._inboxes.release_abandoned()
        while (delay := self._due() - monotonic()) > 0 and not self._api.closed:
            with anyio.move_on_after(min(delay, _SAME_OFFSET_GAP)):
                await self._inboxes.changed.wait()
            await self._inboxes.release_abandoned()

    def _due(self) -> float:
        unconfirmed = self._unconfirmed
        if any(len(inbox.waiting) > _MOST_WAITING for inbox in self._inboxes.all):
            return math.inf
        if unconfirmed.offset == self._offset:
            return max(self._not_before, self._asked_at + _SAME_OFFSET_GAP)
        if unconfirmed.oldest_unfinished is not None:
            return max(self._not_before, self._answered_at + _WAIT_FOR_UNFINISHED)
        return self._not_before

    async def _poll(self) -> None:
        offset = self._unconfirmed.offset
        # A call that confirms or probes does not linger, so that its success is known at once.
        wait = 0 if offset or self._failing else self._poll_timeout
        request = {"offset": offset, "timeout": wait, "allowed_updates": self._kinds()}
        self._asked_at = monotonic()
        if offset != self._offset:
            self._offset, self._moved_at = offset, self._asked_at
        try:
            # Telegram may hold a repeated call for 3 s, whatever its timeout.
            result = await self._api.call(
                "getUpdates", msgspec.json.encode(request), wait=max(wait, 3)
            )
        except Refusal as refusal:
            raise self._explained(refusal) from None
        self._answered_at = monotonic()
        self._deliver(result)

    def _kinds(self) -> list[str]:
        """Always sent, since Telegram would otherwise keep whatever an earlier program chose."""
        if self._allowed is not None:
            return self._allowed
        topics = {inbox.topic for inbox in self._inboxes.all} - {EVERY_KIND}
        return sorted(DEFAULT_KINDS | topics) if topics & OPT_IN_KINDS else []

    def _deliver(self, result: msgspec.Raw) -> None:
        try:
            items = _decode_list(result)
        except UNREADABLE:
            raise BrokerError(f"{self._api.address} answered getUpdates with no list") from None
        shown = [update for item in items if (update := read_update(bytes(item))) is not None]
        if len(shown) < len(items):
            self._inboxes.log.error("skipping an update that has no id")
        for update in self._unconfirmed.merge(shown):
            self._inboxes.deliver(update)

    def _warn_if_blocked(self) -> None:
        unconfirmed, seconds = self._unconfirmed, monotonic() - self._moved_at
        if seconds < _HELD_UP_AFTER or len(unconfirmed) < WINDOW or unconfirmed.confirmable:
            return
        if (
            update := unconfirmed.oldest_unfinished
        ) is not None and update.id != self._warned_about:
            self._warned_about = update.id
            self._inboxes.log.warning(
                f"one update holds up the bot: Telegram shows only {WINDOW} from it on",
                update_id=update.id,
                kind=update.kind,
                key=update.key,
                hint="add a Timeout, or relay updates to a broker with by_kind",
            )

    def _explained(self, refusal: Refusal) -> BrokerError:
        now = monotonic()
        if refusal.retry_after is not None:
            self._not_before = now + refusal.retry_after
        if refusal.code != HTTPStatus.CONFLICT:
            return refusal
        if "webhook" in refusal.description.lower():
            return BrokerError(_WEBHOOK_IS_SET, permanent=True)
        # Rivals take turns to succeed, so only a quiet spell shows that one has gone.
        if now - self._last_conflict > _RIVAL_GONE_AFTER:
            self._first_conflict = now
        self._last_conflict = now
        return BrokerError(
            f"another process is polling for bot {self._api.bot_id} (409 Conflict): stop it. To "
            "use several processes, let one poll and relay to the others with by_kind",
            permanent=now - self._first_conflict >= self._rival_timeout,
        )
