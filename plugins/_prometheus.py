"""Metrics for Prometheus."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING

import anyio
import anyio.to_thread

from headrace import ArgumentTypeError, Router
from headrace.lowlevel import background, check_duration, needs_extra, router_context
from headrace.plugins._address import LOOPBACK, binding, check_address
from headrace.plugins._lag import sample_lag

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

_LAG_INTERVAL = 0.1


class Prometheus:
    """Keeps metrics on every handler, from outside all of its middleware.

    Routers that share a registry need different names for their handlers. A handler's gauges are
    removed when it stops.

    To serve several processes from one port, set `PROMETHEUS_MULTIPROC_DIR` to an empty directory,
    and serve a registry that has a `MultiProcessCollector`. In that mode:

    - The gauges for calls are combined over the processes, and updated twice a second.
    - The gauges for queues get a `pid` label. A figure that is unknown is NaN instead of absent,
      which `max` ignores.
    - A process's gauges go when it exits. If it is killed, its supervisor must call
      `mark_process_dead(pid)`, as `headrace run --workers` does.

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
        backlog_interval: float | timedelta = 5.0,
    ) -> None:
        with needs_extra("prometheus"):
            from prometheus_client import REGISTRY, CollectorRegistry

            from headrace.plugins._metrics import metrics_in

        check_address(host, port)
        if not isinstance(registry, CollectorRegistry | None):
            raise ArgumentTypeError(f"registry must be a CollectorRegistry, not {registry!r}")
        self._host, self._port = host, port
        self._backlog_interval = check_duration("backlog_interval", backlog_interval)
        self._registry = REGISTRY if registry is None else registry
        self._metrics = metrics_in(self._registry)

    @asynccontextmanager
    async def __call__(self, router: Router) -> AsyncIterator[None]:
        from headrace.plugins._recorder import Recorder

        recorder = Recorder(self._metrics, router)
        router_context(router).middlewares.insert(0, recorder.time_calls)
        router.observe(recorder)
        backlogs = partial(recorder.watch_backlogs, self._backlog_interval)
        lag = partial(sample_lag, _LAG_INTERVAL, self._metrics.loop_lag.observe)
        async with self._serving(), background(backlogs, recorder.write_live_gauges, lag):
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
