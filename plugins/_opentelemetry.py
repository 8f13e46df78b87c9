"""Traces for OpenTelemetry."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeVar, cast

from headrace import ArgumentTypeError, Publisher, Router
from headrace.lowlevel import needs_extra, router_context

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider

P = TypeVar("P", bound=Publisher)


class OpenTelemetry:
    """Makes a `process` span for each attempt, and a `send` span for each output.

    The context travels in metadata, by default as the W3C `traceparent`, so that one trace runs
    through every handler that a message sets off.

    A `process` span is of the kind consumer. It includes middleware, and spans that the function
    starts are its children. A `send` span is of the kind producer, and lasts until the output is
    stored. They have these attributes:

    - Always: `messaging.system`, `messaging.destination.name`, `messaging.message.id` and
      `messaging.message.body.size`.
    - For a broker on the network: the `server.address` and `server.port` of the first server that
      you configured.
    - If the message has them: its key as `messaging.<system>.message.key`, and its `correlation_id`
      as `messaging.message.conversation_id`.
    - On `process` spans: `messaging.consumer.group.name`, `headrace.handler`, `headrace.attempt`,
      and on Kafka `messaging.kafka.offset`.
    - On Kafka, if it is known beforehand: `messaging.destination.partition.id`.
    - After a failure: `error.type`, which is the error's class, or `nacked`, `poisoned`,
      `job_failed` or `unconfirmed`.

    Args:
        tracer_provider: By default the global one.
    """

    def __init__(self, tracer_provider: TracerProvider | None = None) -> None:
        with needs_extra("otel"):
            from headrace.plugins._spans import Spans

        if tracer_provider is not None and not hasattr(tracer_provider, "get_tracer"):
            raise ArgumentTypeError(f"expected a TracerProvider, not {tracer_provider!r}")
        self._spans = Spans(tracer_provider)

    def __call__(self, router: Router) -> None:
        router_context(router).middlewares.insert(0, self._spans.around_calls)

    def traced(self, publisher: P) -> P:
        """`publisher`, with all its abilities, whose messages now join the current trace."""
        return cast(P, self._spans.around_publishes(publisher))
