"""What a real service has in memory before its first message.

Python's garbage collector takes longer the more objects a process holds, so a bare interpreter
flatters whoever makes many. Every Python contender loads this first. None tunes the collector.
"""

import importlib

PACKAGES = ["fastapi", "pydantic", "sqlalchemy"]


def load() -> None:
    importlib.import_module("fastapi")
    importlib.import_module("sqlalchemy.orm")
