"""The project's router, and what is added to it before it runs."""

from collections.abc import Callable, Collection
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.utils.module_loading import autodiscover_modules

from headrace import Handler, Router
from headrace.integrations.django._bus import bus, entries
from headrace.integrations.django._testing import is_testing


class _ProjectRouter(Router):
    """Remembers how its handlers were added, since a router runs once and `drain` many times."""

    def __init__(self) -> None:
        super().__init__("django", bus)
        self.added: dict[str, tuple[Callable[..., Any], dict[str, Any]]] = {}

    def add_handler(self, name: str, func: Callable[..., Any], **options: Any) -> Handler:
        handler = super().add_handler(name, func, **options)
        self.added[name] = func, options
        return handler


router = _ProjectRouter()


def discover() -> None:
    """Import each app's `tasks` and `handlers` modules."""
    autodiscover_modules("tasks", "handlers")


def add_workers(to: Router, concurrency: int, queues: Collection[str] = ()) -> None:
    """Have a router run the tasks of these queues, by default all, in every backend of ours."""
    if not entries() and not queues:
        return  # The project has only handlers, and may lack the tasks API.
    from headrace.integrations.django._api import tasks
    from headrace.integrations.django._running import add_worker

    unknown = set(queues)
    for alias in entries():
        backend = tasks.task_backends[alias]
        if not (backend.queues or queues or is_testing()):
            raise ImproperlyConfigured(f"TASKS[{alias!r}] lists no QUEUES: name them with --queue")
        allowed = backend.queues or set(queues or backend.queues_in_use())
        for queue in sorted(allowed & set(queues or allowed)):
            add_worker(to, backend, queue, concurrency)
            unknown.discard(queue)
    if unknown:
        raise ImproperlyConfigured(f"no backend of headrace has {min(unknown)!r} in its QUEUES")
