"""Conformance: a broker that restarts, or goes back in time."""

import inspect
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any

import anyio
import pytest

from headrace import BrokerError, Message, consume
from headrace.backend import (
    HandBack,
    SharesKeys,
)
from headrace.pubsub.conformance._suite import (
    Suite,
    numbered,
    numbers,
)

Rewind = Callable[[str], AbstractAsyncContextManager[Callable[[], Awaitable[object]]]]


class FaultTests(Suite):
    async def test_two_broker_restarts_lose_nothing(
        self, pubsub: Any, topic: str, restart_broker: Callable[[], object] | None
    ) -> None:
        if restart_broker is None:
            pytest.skip("there is no restart_broker fixture")
        seen: set[int] = set()
        async with consume(pubsub, topic, group="g") as messages:
            for round_number in range(3):
                if round_number and inspect.isawaitable(restarting := restart_broker()):
                    await restarting
                with anyio.fail_after(2 * self.patience):
                    await self._publish_stubbornly(pubsub, topic, numbered(50, len(seen)))
                    while len(seen) < 50 * (round_number + 1):
                        message = await anext(messages)
                        seen.add(int(message.payload))
                        message.ack()
        assert seen == set(range(150))

    async def _publish_stubbornly(self, pubsub: Any, topic: str, messages: list[Message]) -> None:
        while True:
            with suppress(Exception):
                await pubsub.publish(topic, *messages)
                return
            await anyio.sleep(0.1)

    @pytest.fixture
    def rewind(self) -> Rewind | None:
        """Override it to test a promoted replica, a restored backup or a topic that is made again.

        `async with rewind(topic) as go_back:` notes the state of a topic that has no messages yet.
        After `await go_back()` the broker has that state again, and so reuses positions.
        """
        return None

    @pytest.mark.parametrize("verdict", ["commit", "hand_back"])
    async def test_after_a_rewind_an_old_verdict_touches_no_new_message(
        self, pubsub: Any, topic: str, rewind: Rewind | None, verdict: str
    ) -> None:
        if rewind is None:
            pytest.skip("there is no rewind fixture")
        if verdict == "hand_back":
            await self._require_shared_keys(pubsub, topic)
        async with pubsub.subscribe(topic, group="g") as member, rewind(topic) as go_back:
            if isinstance(old_member := member, SharesKeys):
                old_member.order_by(lambda message: message.key, lambda: 100)
            await pubsub.publish(topic, *numbered(5, keys=5))
            old = await self._fetch(member, 5)
            await go_back()
            await self._publish_stubbornly(pubsub, topic, numbered(10, start=100, keys=5))
            with anyio.move_on_after(self.quiet), suppress(BrokerError):
                await member.fetch(10)
            held, due = [m for m in old if not m.withdrawn], time.monotonic() + 3600
            with suppress(BrokerError):
                if held and verdict == "commit":
                    await member.commit(held)
                elif held:
                    await member.hand_back([HandBack(m, m.key, due, 2, None) for m in held])
        assert numbers(await self._drain(pubsub, topic, 10)) == list(range(100, 110))

    @pytest.mark.parametrize("group", ["g", None])
    async def test_after_a_rewind_a_running_reader_skips_no_new_message(
        self, pubsub: Any, topic: str, rewind: Rewind | None, group: str | None
    ) -> None:
        if rewind is None:
            pytest.skip("there is no rewind fixture")

        async def expect(batch: list[Message]) -> None:
            with anyio.fail_after(2 * self.patience):
                await self._publish_stubbornly(pubsub, topic, batch)
                missing = {message.uuid for message in batch}
                while missing:
                    missing.discard((message := await anext(messages)).uuid)
                    message.ack()

        async with consume(pubsub, topic, group=group) as messages, rewind(topic) as go_back:
            await expect(numbered(5))
            await go_back()
            await expect(numbered(10, start=100))
