"""What installing the app does."""

import django
from django.apps import AppConfig
from django.conf import settings
from django.core import checks
from django.db.backends.signals import connection_created
from django.db.models.signals import post_migrate

from headrace.integrations.django import _care, _testing
from headrace.integrations.django._checks import check_settings
from headrace.lowlevel import on_worker_start, wrap_calls


class HeadraceConfig(AppConfig):  # type: ignore[misc]
    """Looks after connections in every router of the process, and checks the settings."""

    name = "headrace.integrations.django"
    label = "headrace"

    def ready(self) -> None:
        wrap_calls(on_loop=_care.on_loop, in_thread=_care.in_thread)
        connection_created.connect(_care.note_connection)
        if settings.SETTINGS_MODULE:
            on_worker_start(_testing.set_up_process if _testing.is_testing() else django.setup)
        checks.register(check_settings)
        _testing.watch_transactions()
        post_migrate.connect(_testing.forget_bus)  # It is also sent when a test flushes the tables.
