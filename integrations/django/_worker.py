"""What `manage.py headrace` has `headrace run` run, in each of its processes."""

import os
from importlib import import_module

import django
import msgspec
from asgiref.sync import sync_to_async
from django.apps import apps
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.db import connections

from headrace import ArgumentError, Router

ARGUMENTS = "HEADRACE_DJANGO_WORKER"
"""The environment variable that has the concurrency and the queues, as JSON."""


async def make_router() -> Router:
    """Off the event loop, where Django refuses the queries that an import may make."""
    return await sync_to_async(_prepared)()


def _prepared() -> Router:
    if not apps.ready:
        django.setup()
    from headrace.integrations.django._router import add_workers, discover, router

    concurrency, queues = msgspec.json.decode(os.environ[ARGUMENTS])
    discover()
    if urls := getattr(settings, "ROOT_URLCONF", None):
        import_module(urls)  # Views may import tasks from outside any app.
    try:
        add_workers(router, concurrency, queues)
    except ImproperlyConfigured as error:
        raise ArgumentError(str(error)) from None
    if not router.handlers:
        raise ArgumentError(
            "there is nothing to run: name headrace's backend in TASKS, or add a handler to "
            "`router` in an app's handlers.py"
        )
    connections.close_all()
    return router
