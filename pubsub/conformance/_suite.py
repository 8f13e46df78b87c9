"""What the conformance tests have in common."""

import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from datetime import datetime
from typing import Any

import anyio
import pytest

from headrace import Backoff, Message, Subscription, consume
from headrace.backend import (
    SharesKeys,
)

QUICKLY = Backoff(initial=0.01, maximum=0.05)

NewTopic = Callable[[], Awaitable[str]]


def numbered(count: int, start: int = 0, *, keys: int = 0) -> list[Message]:
    numbers = range(start, start + count)
    return [Message(str(n), key=f"key-{n % keys}" if keys else None) for n in numbers]


def numbers(messages: Iterable[Message]) -> list[int]:
    return sorted(int(message.payload) for message in messages)


def require(pubsub: object, *abilities: type) -> None:
    for ability in abilities:
        if not isinstance(pubsub, ability):
            pytest.skip(f"the backend lacks {ability.__name__}")


async def read_history(pubsub: Any, topic: str, **period: datetime) -> list[Message]:
    return [message async for batch in pubsub.history(topic, **period) for message in batch]


class Suite:
    """Settings, fixtures and steps. `PubSubConformance` documents the settings."""

    pytestmark = pytest.mark.anyio

    patience = 30.0
    quiet = 0.2
    members = 50

    @pytest.fixture
    def anyio_backend(self) -> Any:
        """Override it to run on trio too."""
        return "asyncio"

    @pytest.fixture
    def new_topic(self) -> NewTopic:
        """An async function that gives an unused topic. Override it if topics must be created."""

        async def name() -> str:
            return f"conformance-{secrets.token_hex(6)}"

        return name

    @pytest.fixture
    async def topic(self, new_topic: NewTopic) -> str:
        """An unused topic."""
        return await new_topic()

    @pytest.fixture
    def restart_broker(self) -> Callable[[], object] | None:
        """Override it with a function that restarts the broker, to test reconnection."""
        return None

    async def _fetch(self, subscription: Subscription, count: int) -> list[Message]:
        messages: list[Message] = []
        with anyio.fail_after(self.patience):
            while len(messages) < count:
                messages += await subscription.fetch(count - len(messages))
        return messages

    async def _drain(self, pubsub: Any, topic: str, count: int, group: str = "g") -> list[Message]:
        """Ack messages until `count` different ones have come."""
        seen: dict[str, Message] = {}
        with anyio.fail_after(self.patience):
            async with consume(pubsub, topic, group=group) as messages:
                while len(seen) < count:
                    message = await anext(messages)
                    seen.setdefault(message.uuid, message)
                    message.ack()
        return list(seen.values())

    async def _assert_silent(self, source: Subscription | AsyncIterator[Message]) -> None:
        with anyio.move_on_after(self.quiet):
            extra = await (anext(source) if isinstance(source, AsyncIterator) else source.fetch(1))
            pytest.fail(f"expected no message, got {extra}")

    async def _require_shared_keys(self, pubsub: Any, topic: str) -> None:
        async with pubsub.subscribe(topic, group="g") as subscription:
            shares_keys = isinstance(subscription, SharesKeys)
        if not shares_keys:
            pytest.skip("the backend does not share keys among a group's members")
