"""Metrics for Prometheus."""

from __future__ import annotations

import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, cast

import anyio
import anyio.to_thread

from headrace import (
    ArgumentTypeError,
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
from headrace.lowlevel import (
    background,
    check_seconds,
    delivery_of,
    describe,
    handler_context,
    needs_extra,
    router_context,
    task_group,
)
from headrace.plugins._address import LOOPBACK, binding, check_address
from headrace.plugins._lag import sample_lag

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry, Gauge, Histogram

    from headrace.plugins._metrics import Metrics

_LAG_INTERVAL = 0.1
_BACKLOG_TIMEOUT = 10.0


class Prometheus:
    """Keeps metrics on every handler, from outside all of its middleware.

    Args:
        port: Serve the registry on this port, for as long as the router runs.
        registry: By default prometheus-client's global one. Several routers may share one.
        host: The address to listen on. A scrape from outside the machine needs "0.0.0.0".
        backlog_interval: Seconds between asking the broker for the queues' lengths.
    """

    def __init__(
        self,
        port: int | None = None,
        registry: CollectorRegistry | None = None,
        *,
        host: str = LOOPBACK,
        backlog_interval: float = 5.0,
    ) -> None:
        with needs_extra("prometheus"):
            from prometheus_client import REGISTRY, CollectorRegistry

            from headrace.plugins._metrics import metrics_in

        check_address(host, port)
        if not isinstance(registry, CollectorRegistry | None):
            raise ArgumentTypeError(f"registry must be a CollectorRegistry, not {registry!r}")
        self._host, self._port = host, port
        self._backlog_interval = check_seconds("backlog_interval", backlog_interval)
        self._registry = REGISTRY if registry is None else registry
        self._metrics = metrics_in(self._registry)

    @asynccontextmanager
    async def __call__(self, router: Router) -> AsyncIterator[None]:
        recorder = _Recorder(self._metrics, router)
        router_context(router).middlewares.insert(0, recorder.time_calls)
        router.observe(recorder)
        backlogs = partial(recorder.watch_backlogs, self._backlog_interval)
        lag = partial(sample_lag, _LAG_INTERVAL, self._metrics.loop_lag.observe)
        async with self._serving(), background(backlogs, lag):
            yield

    @asynccontextmanager
    async def _serving(self) -> AsyncIterator[None]:
        from prometheus_client import start_http_server

        if self._port is None:
            yield
            return
        # In a thread, so that it still answers while the event loop is blocked.
        with binding("Prometheus", self._host, self._port):
            server, _ = start_http_server(self._port, self._host, self._registry)
        try:
            yield
        finally:
            with anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(server.shutdown)
            server.server_close()


class _Series:
    """One handler's series. They exist from the start, since an alert cannot see a first rise."""

    def __init__(self, metrics: Metrics, handler: HandlerInfo) -> None:
        name, subscriber = handler.name, handler.subscriber_name
        self.succeeded = metrics.call_time.labels(name, "true")
        self.failed = metrics.call_time.labels(name, "false")
        self.acked = metrics.settled.labels(name, subscriber, "acked")
        self.nacked = metrics.settled.labels(name, subscriber, "nacked")
        self.queue_time = metrics.queue_time.labels(name)
        self.retries = metrics.retries.labels(name)
        self.poisoned = metrics.poisoned.labels(name)


class _Recorder(Observer):
    """Turns what one router does into samples."""

    def __init__(self, metrics: Metrics, router: Router) -> None:
        self._metrics = metrics
        self._router = router
        self._series: dict[str, _Series] = {}
        self._live_gauges: dict[Gauge, Callable[[Handler], float]] = {
            metrics.running: lambda handler: handler.stats().running,
            metrics.longest_call: lambda handler: handler.stats().longest_call,
            metrics.backing_off: lambda handler: handler.stats().backing_off,
            metrics.blocked: lambda handler: handler.state in ("stalled", "reconnecting"),
        }

    def time_calls(self, handle: HandlerFunc) -> HandlerFunc:
        info = current_handler()
        series = self._series[info.name] = _Series(self._metrics, info)
        handler = self._router.handlers[info.name]
        for gauge, read in self._live_gauges.items():
            gauge.labels(info.name).set_function(partial(read, handler))

        async def time_call(message: Message) -> Sequence[Message]:
            outcome: Histogram | None = series.failed
            began = time.perf_counter()
            queued = None if message.published_at is None else time.time() - message.published_at
            try:
                outputs = await handle(message)
                delivery = delivery_of(message)
                if message.acked is not False and not (delivery and delivery.poisoned):
                    outcome = series.succeeded
                return outputs
            except RetryLater:
                outcome = None  # It was put off, not tried: the message is still in the queue.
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

    def state_changed(self, handler: HandlerInfo, state: HandlerState) -> None:
        if state in ("stopped", "failed"):
            self._series.pop(handler.name, None)
            self._remove_gauges(handler.name, *self._live_gauges)

    async def watch_backlogs(self, interval: float) -> None:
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
        if backlog is None or handler.name not in self._series:
            self._remove_gauges(handler.name)  # No figure is better than a stale one.
        else:
            self._metrics.queue_length.labels(handler.name).set(backlog.waiting + backlog.pending)
            self._metrics.queue_set_aside.labels(handler.name).set(backlog.set_aside)
            self._metrics.queue_age.labels(handler.name).set(backlog.oldest_age or 0.0)
            if delayed is not None:
                self._metrics.delayed.labels(handler.name).set(delayed)

    def _remove_gauges(self, name: str, *others: Gauge) -> None:
        metrics = self._metrics
        read = (metrics.queue_length, metrics.queue_set_aside, metrics.queue_age, metrics.delayed)
        for gauge in (*read, *others):
            with suppress(KeyError):
                gauge.remove(name)
