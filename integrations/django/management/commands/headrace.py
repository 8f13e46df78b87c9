"""The command `manage.py headrace`, which is `headrace run` for the project's router."""

import os
import sys
from argparse import ArgumentParser
from typing import Any

import msgspec
from django.core.management.base import BaseCommand
from django.db import connections

from headrace.cli import main
from headrace.integrations.django import _worker


class Command(BaseCommand):  # type: ignore[misc]
    help = "Run tasks, handlers and schedules until signalled."

    def add_arguments(self, parser: ArgumentParser) -> None:
        add = parser.add_argument
        add("--queue", action="append", default=[], help="only this queue's tasks; repeatable")
        add("--concurrency", type=int, default=8, help="tasks at once, for each queue and process")
        add("--workers", type=int, help="keep this many processes alive")
        add("--reload", action="store_true", help="restart when a Python file here changes")

    def handle(self, **options: Any) -> None:
        connections.close_all()
        arguments = options["concurrency"], options["queue"]
        os.environ[_worker.ARGUMENTS] = msgspec.json.encode(arguments).decode()
        level = ["warning", "info", "debug"][min(options["verbosity"], 2)]
        flags = [f"--log-level={level}", *["--reload"] * options["reload"]]
        if options["workers"] is not None:
            flags.append(f"--workers={options['workers']}")
        if flags[1:]:  # New processes must find the project wherever manage.py has.
            os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
        sys.argv[1:] = ["run", f"{_worker.__name__}:make_router", *flags]
        main()
