"""The bus of a test, which is in memory.

Most tests run in a transaction that never commits, often on a database that is itself in memory. No
other connection could see their tasks, and a URL in the settings names a server in real use.
"""

import os
import sys
from typing import Any

import django
from django.core.exceptions import ImproperlyConfigured
from django.db import connections
from django.db.backends.signals import connection_created

from headrace.pubsub.memory import MemoryPubSub

_watched: list[Any] = []
_current: tuple[list[object], MemoryPubSub] | None = None


def is_testing() -> bool:
    """Whether a test runner has called Django's `setup_test_environment`, or is about to."""
    # pytest imports the project first. A site may import the plugin, and a test's child process
    # inherits the variable, so it takes both.
    if "pytest_django.plugin" in sys.modules and "PYTEST_VERSION" in os.environ:
        return True
    # So does `manage.py test`, whose apps may make a `JobQueue` as they load.
    if sys.argv[1:2] == ["test"] and sys.argv[0].endswith(("manage.py", "django-admin")):
        return True
    state = getattr(sys.modules.get("django.test.utils"), "_TestState", None)
    return hasattr(state, "saved_data")


def watch_transactions() -> None:
    """Note this thread's connections, on which each test will begin a transaction of its own."""
    _watched[:] = connections.all()


def bus_of_test() -> MemoryPubSub:
    """The running test's bus. Each test that may use the database gets an empty one."""
    global _current
    blocks = [block for connection in _watched for block in connection.atomic_blocks]
    test = [block for block in blocks if block._from_testcase]  # noqa: SLF001
    if _current is None or _current[0] != test:
        _current = test, MemoryPubSub()
    return _current[1]


def forget_bus(**_signal: object) -> None:
    global _current
    _current = None


def set_up_process() -> None:
    """For a test's `in_processes`. A new process reads settings that name the real database."""
    from django.test.utils import setup_test_environment

    connection_created.connect(_refuse_connection)
    setup_test_environment()
    django.setup()


def _refuse_connection(connection: Any, **_signal: object) -> None:
    connection.close()
    raise ImproperlyConfigured(
        "a worker process cannot share a test's database: call the function in the test itself"
    )
