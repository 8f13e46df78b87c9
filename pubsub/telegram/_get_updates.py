"""Asking Telegram for updates, and what its refusals mean."""

import math
from collections.abc import Iterable
from http import HTTPStatus
from time import monotonic

import msgspec

from headrace import BrokerError
from headrace.lowlevel import Log
from headrace.pubsub.telegram._api import BotApi, Refusal
from headrace.pubsub.telegram._updates import (
    DEFAULT_KINDS,
    EVERY_KIND,
    OPT_IN_KINDS,
    UNREADABLE,
    Update,
    read_update,
)

_WEBHOOK_IS_SET = (
    "this bot has a webhook, so Telegram will not let it poll: remove that with "
    "TelegramPublisher.call('deleteWebhook'), or read from a TelegramWebhook"
)
_RIVAL_GONE_AFTER = 30.0


class _WebhookInfo(msgspec.Struct):
    url: str | None = None


_decode_list = msgspec.json.Decoder(list[msgspec.Raw]).decode
_decode_info = msgspec.json.Decoder(_WebhookInfo).decode


class RivalError(BrokerError):
    """Another process polls for the same bot."""


class GetUpdates:
    """One bot's `getUpdates`.

    Attributes:
        not_before: The `time.monotonic()` until which Telegram has asked not to be called.
    """

    def __init__(
        self,
        api: BotApi,
        log: Log,
        allowed: list[str] | None,
        *,
        poll_timeout: int,
        rival_timeout: float,
    ) -> None:
        self.api = api
        self.not_before = -math.inf
        self._log = log
        self._allowed = allowed
        self._poll_timeout = poll_timeout
        self._rival_timeout = rival_timeout
        self._first_conflict = self._last_conflict = -math.inf

    async def check_bot(self) -> None:
        """Raise `BrokerError` unless this bot can be polled."""
        try:
            webhook = _decode_info(await self.api.call("getWebhookInfo")).url
        except UNREADABLE:
            return
        except Refusal as refusal:
            if refusal.retry_after is None:
                raise
            return  # Telegram is there and knows the token. The first poll will tell the rest.
        if webhook:
            raise BrokerError(_WEBHOOK_IS_SET, permanent=True)

    async def call(self, offset: int, topics: Iterable[str], *, waits: bool) -> list[Update]:
        """Confirm the updates below `offset`, and return the next. `topics` have handlers."""
        wait = self._poll_timeout if waits else 0
        request = {"offset": offset, "timeout": wait, "allowed_updates": self._kinds(topics)}
        try:
            # Telegram may hold a repeated call for 3 s, whatever its timeout.
            result = await self.api.call(
                "getUpdates", msgspec.json.encode(request), wait=max(wait, 3)
            )
        except Refusal as refusal:
            raise self._explained(refusal) from None
        try:
            items = _decode_list(result)
        except UNREADABLE:
            raise BrokerError(f"{self.api.address} answered getUpdates with no list") from None
        shown = [update for item in items if (update := read_update(bytes(item))) is not None]
        if len(shown) < len(items):
            self._log.error("skipping an update that has no id")
        return shown

    def _kinds(self, topics: Iterable[str]) -> list[str]:
        """Always sent, since Telegram would otherwise keep whatever an earlier program chose."""
        if self._allowed is not None:
            return self._allowed
        named = set(topics) - {EVERY_KIND}
        return sorted(DEFAULT_KINDS | named) if named & OPT_IN_KINDS else []

    def _explained(self, refusal: Refusal) -> BrokerError:
        now = monotonic()
        if refusal.retry_after is not None:
            self.not_before = now + refusal.retry_after
        if refusal.code != HTTPStatus.CONFLICT:
            return refusal
        if "webhook" in refusal.description.lower():
            return BrokerError(_WEBHOOK_IS_SET, permanent=True)
        # Rivals take turns to succeed, so only a quiet spell shows that one has gone.
        if now - self._last_conflict > _RIVAL_GONE_AFTER:
            self._first_conflict = now
        self._last_conflict = now
        return RivalError(
            f"another process is polling for bot {self.api.bot_id} (409 Conflict): stop it. To "
            "use several processes, give them all the same spool",
            permanent=now - self._first_conflict >= self._rival_timeout,
        )
