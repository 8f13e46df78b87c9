"""The running call, and what it passes on to whatever it publishes."""

import importlib
import sys
from contextvars import ContextVar
from typing import Any

from structlog.contextvars import get_contextvars

running_message: ContextVar[Any] = ContextVar("headrace.message", default=None)
"""The message whose function is running. A batch has none."""


def carried_metadata() -> dict[str, str]:
    """The caller's correlation id and trace, as metadata."""
    metadata = {}
    if chain := get_contextvars().get("correlation_id"):
        metadata["correlation_id"] = str(chain)
    # Only a program that has imported OpenTelemetry can be in one of its traces.
    if "opentelemetry.trace" in sys.modules:
        importlib.import_module("opentelemetry.propagate").inject(metadata)
    return metadata
