import json

import anyio
import pytest
import sentry_sdk
from sentry_sdk.transport import Transport

from headrace import Backoff, Message, Reject, RetryLater
from headrace.jobs import JobQueue
from headrace.middlewares import PoisonQueue
from headrace.plugins import Sentry
from tests.support.waiting import until

pytestmark = pytest.mark.anyio

# Not near a line that raises, since a report quotes the source around it.
PAYLOAD, PASSWORD = "card 4111", "hunter2"


@pytest.fixture
def events(service):
    """What would be sent. The client has no address and no integration that patches anything."""
    sent = []

    class Capture(Transport):
        def capture_envelope(self, envelope):
            sent.extend(filter(None, [envelope.get_event()]))

    client = sentry_sdk.Client(transport=Capture(), default_integrations=False)
    sentry_sdk.get_global_scope().set_client(client)
    service.router.add_plugin(Sentry())
    yield sent
    sentry_sdk.get_global_scope().set_client(None)


def outcomes(events):
    return [(e["tags"]["headrace.outcome"], e["exception"]["values"][-1]["type"]) for e in events]


async def test_the_first_failure_and_the_poisoning_are_reported_and_no_more(service, events):
    def fail(message):
        raise KeyError(message.attempt)

    service.add(fail, PoisonQueue("poison", max_attempts=4))
    await service.run(Message(uuid="u-1"))

    assert outcomes(events) == [("first_failure", "KeyError"), ("poisoned", "KeyError")]
    for event in events:
        tags = [event["tags"][f"headrace.{name}"] for name in ("handler", "topic", "uuid")]
        assert tags == ["work", "in", "u-1"]
        assert event["exception"]["values"][-1]["stacktrace"]["frames"][-1]["function"] == "fail"


async def test_a_reject_is_one_report_and_putting_off_is_none(service, events):
    async def reject_later(_):
        raise errors.pop()

    errors = [Reject(), RetryLater(0)]
    service.add(reject_later, PoisonQueue("poison", max_attempts=4))
    await service.run("a")

    assert outcomes(events) == [("poisoned", "Reject")]


async def test_a_failure_after_the_call_is_reported(service, events):
    service.add(lambda _: "nowhere to go", PoisonQueue("poison", max_attempts=4), publish_to=None)
    await service.run("a")

    assert [outcome for outcome, _ in outcomes(events)] == ["first_failure", "poisoned"]


async def test_a_report_has_no_payload_locals_or_secrets(service, events):
    async def fail(text: str):
        url = f"postgres://ada:{PASSWORD}@db/shop"
        sentry_sdk.add_breadcrumb(message=f"connecting to {url}", data={"url": url})
        raise ExceptionGroup("several", [OSError(url)]) from ValueError(f"token={PASSWORD}")

    service.add(fail, PoisonQueue("poison", max_attempts=2))
    await service.run(PAYLOAD)

    assert len(events) == 2
    assert "postgres://ada:***@db/shop" in (sent := json.dumps(events))
    assert [text for text in (PAYLOAD, PASSWORD, '"vars"') if text in sent] == []


async def test_calls_at_once_keep_their_breadcrumbs_apart(service, events):
    async def fail(message):
        sentry_sdk.add_breadcrumb(message=message.uuid)
        await anyio.sleep(0.01)
        raise Reject

    service.add(fail, PoisonQueue("poison", max_attempts=1), concurrency=3)
    await service.run(*(Message(uuid=name) for name in "abc"))

    crumbs = {e["tags"]["headrace.uuid"]: e["breadcrumbs"]["values"] for e in events}
    assert {uuid: [c["message"] for c in each] for uuid, each in crumbs.items()} == {
        n: [n] for n in "abc"
    }


@pytest.mark.parametrize(("attempts", "first"), [(1, []), (3, [("first_failure", "OSError")])])
async def test_a_failed_job_is_reported(service, events, attempts, first):
    def fail(request: str):
        raise OSError

    jobs = JobQueue("jobs", service.bus)
    jobs.worker(service.router, max_attempts=attempts, backoff=Backoff(0.001, 0.001))(fail)
    async with service.router:
        job_id = await jobs.submit(PAYLOAD)
        await until(lambda: len(events) > len(first))

    assert outcomes(events) == [*first, ("job_failed", "OSError")]
    assert events[-1]["tags"]["headrace.uuid"] == job_id
    assert PAYLOAD not in json.dumps(events)


async def test_a_job_that_fails_outside_a_call_is_reported_once(service, events):
    def fail(request: str):
        raise Reject

    jobs = JobQueue("jobs", service.bus)
    jobs.worker(service.router)(fail)
    async with service.router:
        await jobs.submit(PAYLOAD, after=[await jobs.submit(PAYLOAD)])
        await until(lambda: len(service.bus.messages("jobs.failed")) == 2)

    assert [event["tags"]["headrace.outcome"] for event in events] == ["job_failed"] * 2
    assert "outside a call" in events[1]["message"]
