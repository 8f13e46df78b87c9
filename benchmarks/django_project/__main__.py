"""Either `fill COUNT QUERIES`, or the arguments of a worker's own command."""

import sys

import django
from django.core.management import call_command, execute_from_command_line
from django.db import transaction

from benchmarks import heap
from benchmarks.contender import starting_line

django.setup()

from benchmarks.django_project import tasks  # noqa: E402

command, *arguments = sys.argv[1:]
if command == "fill":
    call_command("migrate", verbosity=0)
    with transaction.atomic():
        for _ in range(int(arguments[0])):
            tasks.enqueue(queries=arguments[1] == "True")
else:
    heap.load()
    starting_line()
    if command == "celery":
        tasks.app.worker_main(arguments)
    else:
        execute_from_command_line(["manage.py", command, *arguments])
