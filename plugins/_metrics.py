"""The metric families, made once for each registry."""

from __future__ import annotations

from weakref import WeakKeyDictionary

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

# Watermill's buckets, which end at a second, and then some for slow calls.
_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_QUEUE_SECONDS = (0.005, 0.025, 0.1, 0.5, 1, 5, 15, 60, 300, 900, 3600)
_RETRIES = (0, 1, 2, 3, 5, 10, 25, 100)


class Metrics:
    """Watermill's three families under Watermill's names, and ours under `headrace_`."""

    def __init__(self, registry: CollectorRegistry) -> None:
        by = ["handler_name"]
        self.call_time = Histogram(
            "handler_execution_time_seconds",
            "How long an attempt took, middleware included.",
            [*by, "success"],
            buckets=_SECONDS,
            registry=registry,
        )
        self.publish_time = Histogram(
            "publish_time_seconds",
            "How long one call to a handler's publisher took.",
            [*by, "publisher_name", "success"],
            buckets=_SECONDS,
            registry=registry,
        )
        self.settled = Counter(
            "subscriber_messages_received_total",
            "Attempts that ended, by outcome.",
            [*by, "subscriber_name", "acked"],
            registry=registry,
        )
        self.queue_length = Gauge(
            "headrace_queue_length",
            "Messages that the group has yet to ack.",
            by,
            registry=registry,
        )
        self.queue_age = Gauge(
            "headrace_queue_oldest_age_seconds",
            "The age of the oldest message that the group has yet to ack.",
            by,
            registry=registry,
        )
        self.queue_time = Histogram(
            "headrace_queue_time_seconds",
            "The time from a message's publish to its first call.",
            by,
            buckets=_QUEUE_SECONDS,
            registry=registry,
        )
        self.retries = Histogram(
            "headrace_message_retries",
            "How often a message was tried again, in place or redelivered, before its ack.",
            by,
            buckets=_RETRIES,
            registry=registry,
        )
        self.poisoned = Counter(
            "headrace_messages_poisoned_total",
            "Messages moved to a poison topic.",
            by,
            registry=registry,
        )
        self.running = Gauge("headrace_calls_running", "Calls in progress.", by, registry=registry)
        self.loop_lag = Histogram(
            "headrace_loop_lag_seconds",
            "How late the event loop fired a timer.",
            buckets=_SECONDS,
            registry=registry,
        )


_made: WeakKeyDictionary[CollectorRegistry, Metrics] = WeakKeyDictionary()


def metrics_in(registry: CollectorRegistry) -> Metrics:
    """A registry refuses a name twice, so the routers that share one share its families."""
    if registry not in _made:
        _made[registry] = Metrics(registry)
    return _made[registry]
