"""Turning what a router does into Prometheus samples."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import cast

import anyio
from prometheus_client import Gauge, Histogram

from headrace import (
    Handler,
    HandlerFunc,
    HandlerInfo,
    HandlerState,
    Message,
    Observer,
    RetryLater,
    Router,
    current_handler,
)
from headrace.backend import DelaysMessages
from headrace.lowlevel import delivery_of, describe, handler_context, task_group
from headrace.plugins._metrics import Metrics

_BACKLOG_TIMEOUT = 10.0
_WRITE_INTERVAL = 0.5
_FINAL_STATES = ("done", "failed", "cancelled", "expired")


class _Series:
    """One handler's series. They exist from the start, since an alert cannot see a first rise."""

    def __init__(self, metrics: Metrics, handler: Handler) -> None:
        name, subscriber = handler.name, handler_context(handler).info.subscriber_name
        self.succeeded = metrics.call_time.labels(name, "true")
        self.failed = metrics.call_time.labels(name, "false")
        self.acked = metrics.settled.labels(name, subscriber, "acked")
        self.nacked = metrics.settled.labels(name, subscriber, "nacked")
        self.queue_time = metrics.queue_time.labels(name)
        self.retries = metrics.retries.labels(name)
        self.poisoned = metrics.poisoned.labels(name)
        self._metrics, self._name = metrics, name
        self._queue_gauges: set[Gauge] = set()
        self._live_gauges: dict[Gauge, Callable[[], float]] = {
            metrics.running: lambda: handler.stats().running,
            metrics.longest_call: lambda: handler.stats().longest_call,
            metrics.backing_off: lambda: handler.stats().backing_off,
            metrics.blocked: lambda: handler.state in ("stalled", "reconnecting"),
        }
        for gauge, read in self._live_gauges.items():
            series = gauge.labels(name)
            if not metrics.in_files:
                series.set_function(read)

    @cached_property
    def job_figures(self) -> dict[str, Callable[[float], object]]:
        """What records each figure of a job worker. It is made at the first of them."""
        metrics, name = self._metrics, self._name
        return {
            "job_wait": metrics.job_wait.labels(name).observe,
            "job_retries": metrics.job_retries.labels(name).inc,
            **{f"jobs_{s}": metrics.jobs_ended.labels(name, s).inc for s in _FINAL_STATES},
            **{f"jobs_{n}": partial(self._show, gauge) for n, gauge in metrics.job_counts.items()},
        }

    def write_live_gauges(self) -> None:
        for gauge, read in self._live_gauges.items():
            gauge.labels(self._name).set(read())

    def show_queue(self, values: Mapping[Gauge, float]) -> None:
        for gauge, value in values.items():
            self._show(gauge, value)

    def hide_queue(self) -> None:
        """No figure is better than a stale one."""
        while self._queue_gauges:
            self._remove(self._queue_gauges.pop(), math.nan)

    def close(self) -> None:
        self.hide_queue()
        for gauge in self._live_gauges:
            self._remove(gauge, 0.0)

    def _show(self, gauge: Gauge, value: float) -> None:
        self._queue_gauges.add(gauge)
        gauge.labels(self._name).set(value)

    def _remove(self, gauge: Gauge, stand_in: float) -> None:
        gauge.labels(self._name).set(stand_in)
        if not self._metrics.in_files:
            gauge.remove(self._name)


class Recorder(Observer):
    """Observes one router, and times its calls."""

    def __init__(self, metrics: Metrics, router: Router) -> None:
        self._metrics = metrics
        self._router = router
        self._series: dict[str, _Series] = {}

    def time_calls(self, handle: HandlerFunc) -> HandlerFunc:
        """A middleware, which goes outside all others."""
        name = current_handler().name
        series = self._series[name] = _Series(self._metrics, self._router.handlers[name])

        async def time_call(message: Message) -> Sequence[Message]:
            outcome: Histogram | None = series.failed
            began = time.perf_counter()
            queued = None if message.published_at is None else time.time() - message.published_at
            try:
                outputs = await handle(message)
                delivery = delivery_of(message)
                gave_up = delivery and (delivery.poisoned or delivery.failure)
                if message.acked is not False and not gave_up:
                    outcome = series.succeeded
                return outputs
            except RetryLater as error:
                if not error.counts:  # It was put off, not tried: it is still in the queue.
                    outcome = None
                raise
            finally:
                if outcome is not None:
                    outcome.observe(time.perf_counter() - began)
                    if queued is not None and message.attempt == 1:
                        series.queue_time.observe(max(queued, 0.0))

        return time_call

    def settled(self, handler: HandlerInfo, message: Message, acked: bool) -> None:
        series, delivery = self._series[handler.name], delivery_of(message)
        assert delivery is not None
        if not acked:
            series.nacked.inc()
            return
        series.acked.inc()
        series.retries.observe(message.attempt - 1 + delivery.retries)
        if delivery.poisoned:
            series.poisoned.inc()

    def published(
        self,
        handler: HandlerInfo,
        topic: str,
        messages: Sequence[Message],
        seconds: float,
        error: Exception | None,
    ) -> None:
        labels = handler.name, handler.publisher_name, "true" if error is None else "false"
        self._metrics.publish_time.labels(*labels).observe(seconds)

    def measured(self, handler: HandlerInfo, name: str, value: float) -> None:
        series = self._series.get(handler.name)
        if series and name.startswith("job") and (record := series.job_figures.get(name)):
            record(value)

    def state_changed(self, handler: HandlerInfo, state: HandlerState) -> None:
        if state in ("stopped", "failed") and (series := self._series.pop(handler.name, None)):
            series.close()

    async def write_live_gauges(self) -> None:
        """In multiprocess mode, keep the files up to date."""
        while self._metrics.in_files:
            for series in self._series.values():
                series.write_live_gauges()
            await anyio.sleep(_WRITE_INTERVAL)

    async def watch_backlogs(self, interval: float) -> None:
        """Ask the brokers for the queues' figures, again and again."""
        await self._router.wait_running()
        while True:
            async with task_group() as readers:
                for handler in self._router.handlers.values():
                    readers.start_soon(self._read_backlog, handler)
            await anyio.sleep(interval)

    async def _read_backlog(self, handler: Handler) -> None:
        context, backlog, delayed = handler_context(handler), None, None
        try:
            with anyio.fail_after(_BACKLOG_TIMEOUT):
                backlog = await handler.backlog()
                if isinstance(subscriber := cast(object, context.subscriber), DelaysMessages):
                    delayed = await subscriber.count_delayed(context.info.subscribe_topic)
        except Exception as error:
            backlog = None
            context.log.warning("the queue's length is unknown", error=describe(error))
        if (series := self._series.get(handler.name)) is None:
            return
        if backlog is None:
            series.hide_queue()
            return
        metrics = self._metrics
        values = {
            metrics.queue_length: backlog.waiting + backlog.pending,
            metrics.queue_set_aside: backlog.set_aside,
            metrics.queue_age: backlog.oldest_age or 0.0,
        }
        series.show_queue(values if delayed is None else values | {metrics.delayed: delayed})
