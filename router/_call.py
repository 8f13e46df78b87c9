"""The running call, and what it passes on to whatever it publishes."""

import importlib
import sys
from contextvars import Context, ContextVar
from typing import Any

from structlog.contextvars import bind_contextvars, get_contextvars

running_message: ContextVar[Any] = ContextVar("headrace.message", default=None)
"""The message whose function is running. In a batch, which has no one message, it is True."""

call_failed = ContextVar[bool]("headrace.call_failed")
"""Set when a call has raised, even if middleware goes on to hide that."""

# Setting structlog's variable directly costs a tenth of `bind_contextvars`.
set_uuid = Context().run(bind_contextvars, uuid=None)["uuid"].var.set


def carried_metadata() -> dict[str, str]:
    """The caller's correlation id and trace, as metadata."""
    metadata = {}
    if chain := get_contextvars().get("correlation_id"):
        metadata["correlation_id"] = str(chain)
    # Only a program that has imported OpenTelemetry can be in one of its traces.
    if "opentelemetry.trace" in sys.modules:
        importlib.import_module("opentelemetry.propagate").inject(metadata)
    return metadata
