"""Makes headrace's tables in the databases that keep its messages and tasks."""

from typing import Any

from django.db import migrations

from headrace import blocking
from headrace.integrations.django._bus import Options, entries, open_bus


def create_tables(_apps: object, schema_editor: Any) -> None:
    connection = schema_editor.connection
    if connection.vendor == "sqlite" and connection.is_in_memory_db():
        return
    for options in map(Options.of, entries().values() or [{}]):
        is_ours = options.is_in_database and connection.alias == options.DATABASE
        if is_ours and connection.vendor in ("sqlite", "postgresql"):
            with blocking(open_bus(connection)) as bus:
                bus.create_tables()


class Migration(migrations.Migration):  # type: ignore[misc]
    atomic = False  # The backend makes them in a transaction of its own.
    operations = (migrations.RunPython(create_tables, migrations.RunPython.noop),)
