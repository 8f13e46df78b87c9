"""The system checks: a setting that cannot work fails `manage.py check`, which names the fix."""

from collections.abc import Iterator
from typing import Any

from django.core.checks import Error
from django.core.exceptions import ImproperlyConfigured
from django.db import connections

from headrace import HeadraceError
from headrace.integrations.django._bus import Options, entries
from headrace.jobs import JobQueue
from headrace.lowlevel import check_count


def check_settings(**_arguments: object) -> list[Any]:
    """What is wrong with our entries in `TASKS`. Nothing connects."""
    return [error for alias, each in entries().items() for error in errors_in(each, alias)]


def errors_in(entry: dict[str, Any], alias: str) -> Iterator[Any]:
    where = f"TASKS[{alias!r}]"
    try:
        options = Options.of(entry)
        check_count("MAX_ATTEMPTS", options.MAX_ATTEMPTS)
        if options.DATABASE not in connections:
            raise ImproperlyConfigured(f"DATABASES has no {options.DATABASE!r}: correct DATABASE")
        JobQueue("tasks", options.bus(), keep_for=options.KEEP_FOR)
    except (ImproperlyConfigured, HeadraceError) as error:
        yield Error(str(error), obj=where, id="headrace.E001")
        return
    if (options.URL or "").startswith("memory://"):
        yield Error(
            "No worker can see the tasks in another process's memory.",
            hint="Leave the URL out. Tests get a bus in memory by themselves.",
            obj=where,
            id="headrace.E002",
        )
    connection = connections[options.DATABASE]
    mode = connection.settings_dict["OPTIONS"].get("transaction_mode") or "DEFERRED"
    if not options.URL and connection.vendor == "sqlite" and mode.upper() == "DEFERRED":
        yield Error(
            "SQLite's deferred transactions fail with 'database is locked' while a worker writes.",
            hint=f'Give DATABASES[{options.DATABASE!r}] "OPTIONS": '
            '{"transaction_mode": "IMMEDIATE"}.',
            obj=where,
            id="headrace.E003",
        )
