from urllib.parse import urlsplit

import httpx
import pytest
from fastapi import FastAPI, Request
from opentelemetry import propagate
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode

from headrace import Message, PublishError, RetryLater, Router
from headrace.middlewares import PoisonQueue
from headrace.plugins import OpenTelemetry
from headrace.pubsub import from_url
from headrace.pubsub.memory import MemoryPubSub
from tests.middlewares.functions import Flaky
from tests.support.waiting import until

pytestmark = pytest.mark.anyio

TRACE = "0af7651916cd43dd8448eb211c80319c"


class Tracing:
    def __init__(self):
        exporter, provider = InMemorySpanExporter(), TracerProvider()
        provider.add_span_processor(SimpleSpanProcessor(exporter))
        self.spans = exporter.get_finished_spans
        self.tracer = provider.get_tracer("test")
        self.plugin = OpenTelemetry(provider)


@pytest.fixture
def tracing(service):
    tracing = Tracing()
    service.router.add_plugin(tracing.plugin)
    return tracing


async def relay(payload: bytes):
    return payload


async def test_one_trace_runs_from_a_request_through_two_handlers(service, tracing):
    app, publisher = FastAPI(), tracing.plugin.traced(service.bus)

    @app.post("/orders")
    async def order(request: Request):
        with tracing.tracer.start_as_current_span("POST", propagate.extract(request.headers)):
            await publisher.publish("in", Message("order", uuid="u"))

    def store(message):
        with tracing.tracer.start_as_current_span("INSERT"):
            pass

    service.add(relay)
    service.add(store, name="store", topic="out")
    async with service.router, httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
        headers = {"traceparent": f"00-{TRACE}-b7ad6b7169203331-01"}
        await client.post("http://app/orders", headers=headers)
        await service.settle()

    spans = {span.name: span for span in tracing.spans()}
    chain = ["POST", "send in", "process in", "send out", "process out", "INSERT"]
    assert sorted(span.name for span in tracing.spans()) == sorted(chain)
    assert {f"{span.context.trace_id:032x}" for span in spans.values()} == {TRACE}
    assert [spans[name].parent.span_id for name in chain[1:]] == [
        spans[name].context.span_id for name in chain[:-1]
    ]
    assert TRACE in service.bus.messages("out")[0].metadata["traceparent"]
    assert [spans[name].kind for name in chain[1:3]] == [SpanKind.PRODUCER, SpanKind.CONSUMER]
    assert dict(spans["process in"].attributes) == {
        "messaging.system": "memory",
        "messaging.operation.name": "process",
        "messaging.operation.type": "process",
        "messaging.destination.name": "in",
        "messaging.consumer.group.name": "app.work",
        "messaging.message.id": "u",
        "messaging.message.body.size": 5,
        "headrace.handler": "work",
        "headrace.attempt": 1,
    }


async def test_a_message_with_no_usable_context_begins_a_trace(service, tracing):
    service.add(Flaky(0))
    with tracing.tracer.start_as_current_span("main"):
        await service.run("x", Message(metadata={"traceparent": "nonsense"}))
    assert [span.parent for span in tracing.spans()] == [None] * 3


@pytest.mark.parametrize(
    ("error", "kinds"),
    [(KeyError(), ["KeyError", "poisoned"]), (RetryLater(0), [None, None, None])],
)
async def test_failures_mark_their_spans(service, tracing, error, kinds):
    service.add(Flaky(2, error), PoisonQueue("poison", max_attempts=2))
    await service.run("x")
    assert [span.attributes.get("error.type") for span in tracing.spans()] == kinds


async def test_a_publish_that_fails_marks_its_span(service, tracing):
    await (closed := MemoryPubSub()).aclose()
    with pytest.raises(PublishError):
        await tracing.plugin.traced(closed).publish("direct", Message())
    service.add(relay, PoisonQueue("poison", max_attempts=1), publisher=closed)
    await service.run("x")
    status = {span.name: span.status.status_code for span in tracing.spans()}
    assert status["send direct"] == status["send out"] == StatusCode.ERROR


@pytest.mark.parametrize("system", ["redis", "kafka", "postgres"])
async def test_spans_name_the_server_the_key_and_on_kafka_the_place(request, system, topic, logs):
    url, tracing = request.getfixturevalue(f"{system}_url"), Tracing()
    if system == "kafka":
        url = f"{url.partition('?')[0]}?create_topics=true&partitions=3"
    router = Router("app", bus := tracing.plugin.traced(from_url(url)))
    router.add_plugin(tracing.plugin)
    router.add_handler("work", Flaky(0), topic=topic, start="earliest")
    async with router:
        for _ in range(2):
            await bus.publish(topic, Message(key="ada"))
        await until(lambda: len(tracing.spans()) == 4, 60)

    sent, processed = (
        [span.attributes for span in tracing.spans() if span.kind == kind][1]
        for kind in (SpanKind.PRODUCER, SpanKind.CONSUMER)
    )
    for attributes in (sent, processed):
        assert attributes["messaging.system"] == system
        assert attributes["server.address"] == urlsplit(url).hostname
        assert attributes["server.port"] == urlsplit(url).port
        assert attributes[f"messaging.{system}.message.key"] == "ada"
    if system == "kafka":
        partition = "messaging.destination.partition.id"
        assert sent[partition] == processed[partition] in ("0", "1", "2")
        assert processed["messaging.kafka.offset"] == 1


async def test_a_key_that_is_not_text_can_be_exported(service, tracing):
    service.add(Flaky(0))
    await service.run(Message(key=b"\xff\xc3\xa9".decode(errors="surrogateescape")))
    assert tracing.spans()[0].attributes["messaging.memory.message.key"] == "\\udcff\xe9"


@pytest.mark.parametrize(
    "url",
    [
        "https://ada:{}@example.com/a",
        "https://api.telegram.org/bot110201543:{}/sendMessage",
        "https://example.com/a?access_token={}",
    ],
)
async def test_a_secret_in_an_error_reaches_no_span(service, tracing, url):
    secret = "AAHdqTcvCH1vGWJxfSeofSAs0K5PALDsaw"

    async def call(message: Message):
        if message.attempt == 1:
            request = httpx.Request("GET", url.format(secret))
            httpx.Response(500, request=request).raise_for_status()

    service.add(call)
    await service.run("x")
    exported = "".join(span.to_json() for span in tracing.spans())
    assert "500 Internal Server Error" in exported
    assert secret not in exported
