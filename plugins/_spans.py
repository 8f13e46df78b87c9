"""Spans by OpenTelemetry's conventions for messaging."""

import inspect
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import cast

from opentelemetry import context, propagate, trace
from opentelemetry.trace import Span, SpanKind, StatusCode, TracerProvider

from headrace import (
    HandlerFunc,
    HandlerInfo,
    Message,
    Publisher,
    PublishError,
    RetryLater,
)
from headrace.backend import (
    DelaysMessages,
    PartitionsTopics,
    PublisherWrapper,
    ReadsHistory,
    check_outgoing,
)
from headrace.lowlevel import delivery_of, describe, escaped, handler_context, traceback_of

_BACKEND_ROLE = re.compile(r"\B(PubSub|Subscriber|Publisher|Webhook)$")
_HOST_AND_PORT = re.compile(r"\[?(.+?)\]?:(\d+)")
_PARTITION_AND_OFFSET = re.compile(r"(\d+)-(\d+)")

_Attributes = dict[str, str | int]


class _Backend:
    """Gives the attributes of spans on one backend."""

    def __init__(self, backend: object) -> None:
        backend = inspect.unwrap(backend)  # type: ignore[arg-type]
        self._system = _BACKEND_ROLE.sub("", type(backend).__name__).lower()
        self._common: _Attributes = {"messaging.system": self._system}
        if address := getattr(backend, "server_address", None):
            if match := _HOST_AND_PORT.fullmatch(address):
                self._common |= {"server.address": match[1], "server.port": int(match[2])}
            else:
                self._common["server.address"] = address
        self._partitioned = backend if isinstance(backend, PartitionsTopics) else None
        # The conventions have an offset for Kafka alone.
        has_offsets = self._system == "kafka" and isinstance(backend, ReadsHistory)
        self._history = cast(ReadsHistory, backend) if has_offsets else None

    def sending(self, message: Message, topic: str) -> _Attributes:
        attributes = self._attributes("send", message, topic)
        if self._partitioned is not None:
            partition = self._partitioned.partition_of(topic, message)
            if partition is not None:
                attributes["messaging.destination.partition.id"] = str(partition)
        return attributes

    def processing(self, message: Message, topic: str) -> _Attributes:
        attributes = self._attributes("process", message, topic)
        if self._history and (
            match := _PARTITION_AND_OFFSET.fullmatch(self._history.position_of(message))
        ):
            attributes["messaging.destination.partition.id"] = match[1]
            attributes["messaging.kafka.offset"] = int(match[2])
        return attributes

    def _attributes(self, operation: str, message: Message, topic: str) -> _Attributes:
        attributes: _Attributes = {
            **self._common,
            "messaging.operation.name": operation,
            "messaging.operation.type": operation,
            "messaging.destination.name": topic,
            "messaging.message.id": _exportable(message.uuid),
            "messaging.message.body.size": len(message.payload),
        }
        if message.key:
            attributes[f"messaging.{self._system}.message.key"] = _exportable(message.key)
        if chain := message.metadata.get("correlation_id"):
            attributes["messaging.message.conversation_id"] = _exportable(chain)
        return attributes


class Spans:
    """Wraps calls and publishes in one tracer's spans."""

    def __init__(self, provider: TracerProvider | None) -> None:
        self._tracer = trace.get_tracer("headrace", tracer_provider=provider)

    def around_calls(self, handle: HandlerFunc) -> HandlerFunc:
        """A middleware that continues each message's trace, and hands it on to the outputs."""
        running = handler_context()
        handler, source = running.info, _Backend(running.subscriber)
        target = None if handler.publisher is None else _Backend(handler.publisher)

        async def process(message: Message) -> Sequence[Message]:
            # From an empty context: whatever span the router was started in is no parent of this.
            token = context.attach(propagate.extract(message.metadata, context.Context()))
            try:
                return await self._process(handle, message, handler, source, target)
            finally:
                context.detach(token)

        return process

    def around_publishes(self, publisher: Publisher) -> Publisher:
        """A publisher whose messages carry the current trace."""
        return _TracedPublisher(self, publisher)

    def begin_send(self, message: Message, topic: str, backend: _Backend) -> Span:
        """Start a span, and write its context into the message's metadata."""
        # A handler's outputs are published outside its call, and bring their trace with them.
        in_span = trace.get_current_span().get_span_context().is_valid
        span = self._tracer.start_span(
            f"send {topic}",
            context=None if in_span else propagate.extract(message.metadata),
            kind=SpanKind.PRODUCER,
            attributes=backend.sending(message, topic),
        )
        propagate.inject(message.metadata, trace.set_span_in_context(span))
        return span

    async def _process(
        self,
        handle: HandlerFunc,
        message: Message,
        handler: HandlerInfo,
        source: _Backend,
        target: _Backend | None,
    ) -> Sequence[Message]:
        topic = handler.subscribe_topic
        attributes = source.processing(message, topic)
        attributes |= {"headrace.handler": handler.name, "headrace.attempt": message.attempt}
        if handler.group is not None:
            attributes["messaging.consumer.group.name"] = handler.group
        with self._tracer.start_as_current_span(
            f"process {topic}",
            kind=SpanKind.CONSUMER,
            attributes=attributes,
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            try:
                outputs = await handle(message)
            except Exception as error:
                if not isinstance(error, RetryLater) or error.counts:
                    _record(span, error)
                raise
            if message.acked is False:
                _fail(span, "nacked", "the message was nacked")
            elif (delivery := delivery_of(message)) is not None and delivery.poisoned:
                _fail(span, "poisoned", "the message was poisoned")
            elif delivery is not None and delivery.failure:
                _fail(span, delivery.failure, "its work failed for good")
            elif outputs and target is not None:
                outputs = handler_context().fill_in(outputs, message)
                return [self._traced_output(output, message, handler, target) for output in outputs]
            return outputs

    def _traced_output(
        self, output: Message, source: Message, handler: HandlerInfo, target: _Backend
    ) -> Message:
        if not (topic := output.to or handler.publish_topic):
            return output
        output = output.copy()  # The function may return the same object from every call.
        span = self.begin_send(output, topic, target)
        source.on_settled(partial(_end_send, span))
        return output


class _TracedPublisher(PublisherWrapper):
    def __init__(self, spans: Spans, publisher: Publisher) -> None:
        super().__init__(publisher)
        self._spans = spans
        self._backend = _Backend(publisher)

    async def publish(self, topic: str, *messages: Message) -> None:
        check_outgoing(messages, can_delay=isinstance(self.__wrapped__, DelaysMessages))
        with self.sending(topic, messages):
            await super().publish(topic, *messages)

    @contextmanager
    def sending(self, topic: str, messages: Sequence[Message]) -> Iterator[None]:
        """Give each message a span for the block, in which it is stored by whatever means."""
        spans = [self._spans.begin_send(message, topic, self._backend) for message in messages]
        try:
            yield
        except Exception as error:
            unsent = set(map(id, error.unsent)) if isinstance(error, PublishError) else None
            for message, span in zip(messages, spans, strict=True):
                if not unsent or id(message) in unsent:
                    _record(span, error)
            raise
        finally:
            for span in spans:
                span.end()


def _exportable(text: str) -> str:
    """A binary key is text with surrogates, on which an exporter would fail."""
    return text if text.isprintable() else escaped(text)


def _end_send(span: Span, acked: bool) -> None:
    if not acked:
        _fail(span, "unconfirmed", "not all of the call's outputs were stored")
    span.end()


def _record(span: Span, error: Exception) -> None:
    # Not `record_exception`, which would export the error's text with its secrets.
    details = {
        "exception.type": type(error).__qualname__,
        "exception.message": describe(error).partition(": ")[2],
        "exception.stacktrace": traceback_of(error),
    }
    span.add_event("exception", details)
    _fail(span, type(error).__qualname__, describe(error))


def _fail(span: Span, kind: str, description: str) -> None:
    span.set_attribute("error.type", kind)
    span.set_status(StatusCode.ERROR, description)
