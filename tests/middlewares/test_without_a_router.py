"""Middleware in a unit test."""

from functools import partial

import pytest

from headrace import Backoff, Message, Reject, middlewares
from headrace.pubsub.memory import MemoryPubSub

pytestmark = pytest.mark.anyio


async def echo(message):
    return [Message(message.payload)]


@pytest.mark.parametrize(
    "make",
    [
        middlewares.CircuitBreaker,
        middlewares.CorrelationId,
        middlewares.Deduplicate,
        middlewares.InstantAck,
        partial(middlewares.IgnoreErrors, ValueError),
        partial(middlewares.Retry, backoff=Backoff(0.001, 0.001)),
        partial(middlewares.SlowLog, 1),
        partial(middlewares.Throttle, 100),
        partial(middlewares.Timeout, 1),
    ],
)
async def test_a_call_passes_through(make):
    [output] = await make()(echo)(Message("hello"))
    assert output.payload == b"hello"


async def test_a_poison_queue_moves_a_rejected_message(logs):
    async def reject(message):
        raise Reject("no")

    bus = MemoryPubSub()
    handle = middlewares.PoisonQueue("poison", max_attempts=3, publisher=bus)(reject)
    assert not await handle(Message("bad"))
    assert [message.payload for message in bus.messages("poison")] == [b"bad"]
