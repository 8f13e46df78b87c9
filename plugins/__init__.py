"""Plugins: callables that a router calls at start."""

from headrace.plugins._health import Health
from headrace.plugins._loop_monitor import LoopMonitor
from headrace.plugins._opentelemetry import OpenTelemetry
from headrace.plugins._prometheus import Prometheus
from headrace.plugins._sentry import Sentry
from headrace.plugins._signals import SignalsHandler

__all__ = ["Health", "LoopMonitor", "OpenTelemetry", "Prometheus", "Sentry", "SignalsHandler"]
