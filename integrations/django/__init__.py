"""A Django app: a backend for Django's tasks, and a bus and a router on the project's database."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from headrace.integrations.django._backend import Backend
    from headrace.integrations.django._bus import bus
    from headrace.integrations.django._drain import drain
    from headrace.integrations.django._router import router

__all__ = ["Backend", "bus", "drain", "router"]


def __getattr__(name: str) -> Any:
    # Django imports an app early, and an app that only wants connection care needs none of these.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}._{name.lower()}"), name)
