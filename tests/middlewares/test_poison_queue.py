import time

import pytest

from headrace import HeadraceError, Message, PublishError, Reject, RetryLater, Router
from headrace.middlewares import PoisonQueue, Retry
from headrace.pubsub.memory import MemoryPubSub
from tests.middlewares.functions import AT_ONCE, Flaky
from tests.support.waiting import lines, until

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


async def poisoned(service, *messages):
    """Run until everything is acked, and return the poison entries."""
    async with service.router:
        await service.send(*messages)
        await until(lambda: service.router.handlers["work"].stats().acked == len(messages))
    return service.bus.messages("poison")


async def test_the_entry_is_the_message_as_fetched_with_the_cause(service):
    async def vandal(message):
        message.payload, message.key, message.uuid = b"changed", "changed", "changed"
        message.metadata.clear()
        raise ValueError("no such customer")

    service.add(vandal, PoisonQueue("poison", max_attempts=3))
    [entry] = await poisoned(service, Message("order", uuid="u", key="k", metadata={"a": "b"}))

    assert (entry.payload, entry.uuid, entry.key) == (b"order", "u", "k")
    assert entry.metadata.pop("traceback_poisoned").startswith("Traceback")
    assert float(entry.metadata.pop("published_at_poisoned")) == pytest.approx(time.time(), abs=600)
    assert entry.metadata == {
        "position_poisoned": "0",
        "a": "b",
        "reason_poisoned": "ValueError: no such customer",
        "topic_poisoned": "in",
        "handler_poisoned": "work",
        "subscriber_poisoned": "MemoryPubSub",
        "group_poisoned": "app.work",
        "attempts_poisoned": "3",
    }


async def test_a_private_reader_names_no_group(service):
    service.add(Flaky(), PoisonQueue("poison", max_attempts=1), group=None)
    [entry] = await poisoned(service, Message(metadata={"group_poisoned": "earlier"}))
    assert "group_poisoned" not in entry.metadata


async def test_a_requeued_message_that_fails_again_is_for_every_reader_of_the_topic(service):
    service.add(Flaky(), PoisonQueue("poison", max_attempts=1))
    [entry] = await poisoned(service, Message(metadata={"_headrace_requeued_for": "app.work"}))
    assert "_headrace_requeued_for" not in entry.metadata


async def test_around_retry_there_are_three_calls_one_entry_and_one_ack(service, logs):
    func = Flaky()
    handler = service.add(func, PoisonQueue("poison", max_attempts=1), Retry(2, backoff=AT_ONCE))
    assert len(await poisoned(service, "x")) == 1
    assert len(func.calls) == 3
    assert (handler.stats().acked, handler.stats().nacked) == (1, 0)
    assert not lines(logs, "Retry is outside")


async def test_inside_retry_it_warns(service, logs):
    service.router.add_middleware(Retry(2))
    service.add(Flaky(0), PoisonQueue("poison", max_attempts=1))
    await service.run()
    assert lines(logs, "Retry is outside PoisonQueue")


async def test_a_message_that_recovers_in_time_is_not_poisoned(service):
    service.add(Flaky(2), PoisonQueue("poison", max_attempts=3))
    assert await poisoned(service, "x") == []


async def rejects(message):
    raise Reject("no")


async def wants_a_number(number: int): ...


async def answers(message):
    return "an output with nowhere to go"


@pytest.mark.parametrize("function", [rejects, wants_a_number, answers])
async def test_what_no_retry_can_help_goes_at_once(service, function):
    service.add(function, PoisonQueue("poison", max_attempts=9, on=KeyError), publish_to=None)
    [entry] = await poisoned(service, "not JSON")
    assert entry.metadata["attempts_poisoned"] == "1"


async def test_nacks_spend_attempts(service):
    calls = []

    async def refuse(message):
        calls.append(message.nack())

    service.add(refuse, PoisonQueue("poison", max_attempts=2))
    [entry] = await poisoned(service, "x")
    assert len(calls) == 2
    assert "nacked" in entry.metadata["reason_poisoned"]


@pytest.mark.parametrize("error", [RetryLater(0), KeyError()])
async def test_retry_later_and_errors_not_chosen_never_poison(service, error):
    service.add(Flaky(4, error), PoisonQueue("poison", max_attempts=1, on=(OSError, HeadraceError)))
    assert await poisoned(service, "x") == []


async def test_a_failure_after_the_ack_is_not_poisoned(service):
    async def hasty(message):
        message.ack()
        raise ValueError

    service.add(hasty, PoisonQueue("poison", max_attempts=1))
    assert await poisoned(service, "x") == []


async def test_while_the_entry_cannot_be_stored_the_message_is_nacked_not_lost(service):
    class Unsteady(MemoryPubSub):
        refusals = 2

        async def publish(self, topic, *messages):
            if self.refusals:
                self.refusals -= 1
                raise PublishError("down")
            await super().publish(topic, *messages)

    func, store = Flaky(), Unsteady()
    handler = service.add(func, PoisonQueue("poison", max_attempts=1, publisher=store))
    await service.run("x")

    [entry] = store.messages("poison")
    assert entry.metadata["reason_poisoned"] == "ConnectionError: down for now"
    assert entry.metadata["attempts_poisoned"] == "1"
    assert (len(func.calls), handler.stats().nacked) == (1, 2)


async def test_the_hook_gets_the_stored_entry_and_its_failure_changes_nothing(service, logs):
    seen = []

    async def alert(entry, error):
        seen.append((entry.metadata["handler_poisoned"], type(error), service.payloads("poison")))
        raise OSError("the pager is down")

    service.add(Flaky(), PoisonQueue("poison", max_attempts=1, on_poison=alert))
    assert len(await poisoned(service, "x")) == 1
    assert seen == [("work", ConnectionError, ["x"])]
    assert lines(logs, "on_poison failed")


async def test_any_error_text_makes_a_storable_reason(service):
    service.add(Flaky(error=ValueError("\ud800" * 10**6)), PoisonQueue("poison", max_attempts=1))
    [entry] = await poisoned(service, "x")
    assert len(entry.metadata["reason_poisoned"].encode()) <= 2000


async def test_a_handler_of_the_poison_topic_does_not_feed_itself(service):
    service.router.add_middleware(PoisonQueue("poison", max_attempts=1))
    service.add(Flaky())
    service.add(Flaky(3), name="alert", topic="poison")
    await service.run("x")
    assert service.payloads("poison") == ["x"]


async def test_with_nothing_to_publish_with_the_start_fails(logs):
    router = Router("app")
    router.add_middleware(PoisonQueue("poison", max_attempts=1))
    router.add_handler("work", Flaky(), topic="in", subscriber=MemoryPubSub())
    with pytest.raises(ValueError, match="pass it publisher="):
        await router.run()
