"""The metric families, made once for each registry.

With `PROMETHEUS_MULTIPROC_DIR` set, each process writes its values to files, which a scrape
combines. A gauge then has to be written rather than computed at the scrape, and cannot be removed.
"""

import atexit
import os
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, multiprocess

# Watermill's buckets, which end at a second, and then some for slow calls.
_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_QUEUE_SECONDS = (0.005, 0.025, 0.1, 0.5, 1, 5, 15, 60, 300, 900, 3600)
_RETRIES = (0, 1, 2, 3, 5, 10, 25, 100)


class Metrics:
    """Watermill's three families under Watermill's names, and ours under `headrace_`.

    Attributes:
        in_files: Whether prometheus-client is in multiprocess mode.
    """

    def __init__(self, registry: CollectorRegistry) -> None:
        self.in_files = "PROMETHEUS_MULTIPROC_DIR" in map(str.upper, os.environ)
        by = ["handler_name"]
        common: dict[str, Any] = {"labelnames": by, "registry": None}
        counter: Callable[..., Counter] = partial(Counter, **common)
        gauge: Callable[..., Gauge] = partial(Gauge, multiprocess_mode="liveall", **common)
        summed = partial(gauge, multiprocess_mode="livesum")
        highest = partial(gauge, multiprocess_mode="livemax")
        histogram: Callable[..., Histogram] = partial(Histogram, buckets=_SECONDS, **common)
        self.call_time = histogram(
            "handler_execution_time_seconds",
            "How long an attempt took, middleware included.",
            labelnames=[*by, "success"],
        )
        self.publish_time = histogram(
            "publish_time_seconds",
            "How long one call to a handler's publisher took.",
            labelnames=[*by, "publisher_name", "success"],
        )
        self.settled = counter(
            "subscriber_messages_received_total",
            "Attempts that ended, by outcome.",
            labelnames=[*by, "subscriber_name", "acked"],
        )
        self.queue_length = gauge(
            "headrace_queue_length", "Messages that the group has yet to ack."
        )
        self.queue_set_aside = gauge(
            "headrace_queue_set_aside",
            "Messages that wait in the broker for their key's turn or for another attempt.",
        )
        self.delayed = gauge(
            "headrace_delayed_messages", "Messages that have yet to join the handler's topic."
        )
        self.queue_age = gauge(
            "headrace_queue_oldest_age_seconds",
            "The age of the oldest message that the group has yet to ack.",
        )
        self.queue_time = histogram(
            "headrace_queue_time_seconds",
            "The time from a message's publish to its first call.",
            buckets=_QUEUE_SECONDS,
        )
        self.retries = histogram(
            "headrace_message_retries",
            "How often a message was tried again, in place or redelivered, before its ack.",
            buckets=_RETRIES,
        )
        self.poisoned = counter(
            "headrace_messages_poisoned_total", "Messages moved to a poison topic."
        )
        self.running = summed("headrace_calls_running", "Calls in progress.")
        self.longest_call = highest(
            "headrace_longest_call_seconds", "For how long the oldest call in progress has run."
        )
        self.backing_off = summed(
            "headrace_messages_backing_off",
            "Messages that wait for another attempt, and so hold up their keys.",
        )
        self.blocked = highest(
            "headrace_handler_blocked",
            "1 while the handler is stalled or reconnecting, and so takes no more work.",
        )
        self.job_counts = {
            "queued": gauge("headrace_jobs_queued", "Jobs that wait for a worker."),
            "running": gauge("headrace_jobs_running", "Jobs that run, in all processes."),
            "delayed": gauge("headrace_jobs_delayed", "Jobs that are not due yet."),
            "oldest": gauge(
                "headrace_jobs_oldest_wait_seconds",
                "For how long the oldest queued job has waited.",
            ),
            "paused": gauge("headrace_jobs_paused", "1 while the queue refuses new jobs."),
        }
        self.job_wait = histogram(
            "headrace_job_wait_seconds",
            "The time from a job's submit, or the end of its delay, to its first start.",
            buckets=_QUEUE_SECONDS,
        )
        self.job_retries = counter("headrace_job_retries_total", "Attempts after a job's first.")
        self.jobs_ended = counter(
            "headrace_jobs_ended_total",
            "Jobs that ended, by final state.",
            labelnames=[*by, "state"],
        )
        self.loop_lag = histogram(
            "headrace_loop_lag_seconds", "How late the event loop fired a timer.", labelnames=()
        )
        if self.in_files:
            atexit.register(lambda: multiprocess.mark_process_dead(os.getpid()))  # type: ignore[no-untyped-call]
            if registry.get_sample_value("headrace_loop_lag_seconds_count") is not None:
                return  # It reads the files, and would show each family twice.
        for family in (*vars(self).values(), *self.job_counts.values()):
            if isinstance(family, Counter | Gauge | Histogram):
                registry.register(family)


_made: WeakKeyDictionary[CollectorRegistry, Metrics] = WeakKeyDictionary()


def metrics_in(registry: CollectorRegistry) -> Metrics:
    """A registry refuses a name twice, so the routers that share one share its families."""
    if registry not in _made:
        _made[registry] = Metrics(registry)
    return _made[registry]
