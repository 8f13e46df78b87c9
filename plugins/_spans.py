"""Spans by OpenTelemetry's conventions for messaging."""

import inspect
import re
from collections.abc import Sequence
from functools import partial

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
from headrace.backend import DelaysMessages, PublisherWrapper, check_outgoing
from headrace.lowlevel import delivery_of, describe, handler_context

_BACKEND_ROLE = re.compile(r"\B(PubSub|Subscriber|Publisher|Webhook)$")


class Spans:
    """Wraps calls and publishes in one tracer's spans."""

    def __init__(self, provider: TracerProvider | None) -> None:
        self._tracer = trace.get_tracer("headrace", tracer_provider=provider)

    def around_calls(self, handle: HandlerFunc) -> HandlerFunc:
        """A middleware that continues each message's trace, and hands it on to the outputs."""
        handler = handler_context().info

        async def process(message: Message) -> Sequence[Message]:
            # From an empty context: whatever span the router was started in is no parent of this.
            token = context.attach(propagate.extract(message.metadata, context.Context()))
            try:
                return await self._process(handle, message, handler)
            finally:
                context.detach(token)

        return process

    def around_publishes(self, publisher: Publisher) -> Publisher:
        """A publisher whose messages carry the current trace."""
        return _TracedPublisher(self, publisher)

    def begin_send(self, message: Message, topic: str, backend: str) -> Span:
        """Start a span, and write its context into the message's metadata."""
        # A handler's outputs are published outside its call, and bring their trace with them.
        in_span = trace.get_current_span().get_span_context().is_valid
        span = self._tracer.start_span(
            f"send {topic}",
            context=None if in_span else propagate.extract(message.metadata),
            kind=SpanKind.PRODUCER,
            attributes=_attributes("send", message, topic, backend),
        )
        propagate.inject(message.metadata, trace.set_span_in_context(span))
        return span

    async def _process(
        self, handle: HandlerFunc, message: Message, handler: HandlerInfo
    ) -> Sequence[Message]:
        topic = handler.subscribe_topic
        attributes = _attributes("process", message, topic, handler.subscriber_name)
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
                if not isinstance(error, RetryLater):
                    _record(span, error)
                raise
            if message.acked is False:
                _fail(span, "nacked", "the message was nacked")
            elif (delivery := delivery_of(message)) is not None and delivery.poisoned:
                _fail(span, "poisoned", "the message was poisoned")
            elif outputs:
                outputs = handler_context().fill_in(outputs, message)
                return [self._traced_output(output, message, handler) for output in outputs]
            return outputs

    def _traced_output(self, output: Message, source: Message, handler: HandlerInfo) -> Message:
        if not (topic := output.to or handler.publish_topic) or not handler.publisher_name:
            return output
        output = output.copy()  # The function may return the same object from every call.
        span = self.begin_send(output, topic, handler.publisher_name)
        source.on_settled(partial(_end_send, span))
        return output


class _TracedPublisher(PublisherWrapper):
    def __init__(self, spans: Spans, publisher: Publisher) -> None:
        super().__init__(publisher)
        self._spans = spans
        self._backend = type(inspect.unwrap(self)).__name__  # type: ignore[arg-type]

    async def publish(self, topic: str, *messages: Message) -> None:
        check_outgoing(messages, can_delay=isinstance(self.__wrapped__, DelaysMessages))
        spans = [self._spans.begin_send(message, topic, self._backend) for message in messages]
        try:
            await super().publish(topic, *messages)
        except Exception as error:
            unsent = set(map(id, error.unsent)) if isinstance(error, PublishError) else None
            for message, span in zip(messages, spans, strict=True):
                if not unsent or id(message) in unsent:
                    _record(span, error)
            raise
        finally:
            for span in spans:
                span.end()


def _attributes(operation: str, message: Message, topic: str, backend: str) -> dict[str, str | int]:
    attributes: dict[str, str | int] = {
        "messaging.system": _BACKEND_ROLE.sub("", backend).lower(),
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
        "messaging.destination.name": topic,
        "messaging.message.id": message.uuid,
        "messaging.message.body.size": len(message.payload),
    }
    if chain := message.metadata.get("correlation_id"):
        attributes["messaging.message.conversation_id"] = chain
    return attributes


def _end_send(span: Span, acked: bool) -> None:
    if not acked:
        _fail(span, "unconfirmed", "not all of the call's outputs were stored")
    span.end()


def _record(span: Span, error: Exception) -> None:
    span.record_exception(error)
    _fail(span, type(error).__qualname__, describe(error))


def _fail(span: Span, kind: str, description: str) -> None:
    span.set_attribute("error.type", kind)
    span.set_status(StatusCode.ERROR, description)
