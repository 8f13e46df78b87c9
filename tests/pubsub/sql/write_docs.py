"""Writes docs/sqlite.sql and docs/postgres.sql: `python -m tests.pubsub.sql.write_docs`."""

from pathlib import Path

from headrace.pubsub.sql._tables import VERSION, definitions

DOCS = Path(__file__).parents[3] / "docs"


def script(vendor, prefix, title, *first):
    later = definitions(vendor, prefix, since=1)
    released = [*first, *definitions(vendor, prefix)[: -len(later)]]
    return "\n".join(
        [
            f"-- headrace's tables for {title}, version {VERSION}.\n",
            *(f"{statement};\n" for statement in released),
            "-- From version 1 to version 2.\n",
            *(f"{statement};\n" for statement in later),
        ]
    )


if __name__ == "__main__":
    schema = "CREATE SCHEMA IF NOT EXISTS headrace"
    (DOCS / "sqlite.sql").write_text(script("sqlite", "headrace_", "SQLite"))
    (DOCS / "postgres.sql").write_text(script("postgresql", "headrace.", "Postgres", schema))
