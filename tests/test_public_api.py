"""Pins the public names and signatures. Run it as a module to record an addition."""

import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import click

from headrace.cli._commands import headrace

PINNED = Path(__file__).with_name("public_api.txt")

MODULES = [
    "headrace",
    "headrace.admin",
    "headrace.backend",
    "headrace.integrations.cloudevents",
    "headrace.integrations.protobuf",
    "headrace.integrations.schema_registry",
    "headrace.jobs",
    "headrace.lowlevel",
    "headrace.middlewares",
    "headrace.plugins",
    "headrace.pubsub",
    "headrace.pubsub.amqp",
    "headrace.pubsub.conformance",
    "headrace.pubsub.cron",
    "headrace.pubsub.kafka",
    "headrace.pubsub.memory",
    "headrace.pubsub.nats",
    "headrace.pubsub.poison",
    "headrace.pubsub.redis",
    "headrace.pubsub.sql",
    "headrace.pubsub.telegram",
    "headrace.pubsub.telegram.aiogram",
    "headrace.pubsub.telegram.ptb",
    "headrace.pubsub.telegram.testing",
]

# Users are given these and never make them.
GIVEN_OUT = {"headrace.Handler", "headrace.jobs.Job"}


def call_of(name, function):
    """How it is called. Annotations are left out, as their text differs between Pythons."""
    signature = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    text = re.sub(r"<function (\S+) at \w+>", r"\1", str(inspect.Signature(parameters)))
    return f"{name}{text}{' async' * inspect.iscoroutinefunction(function)}"


def members_of(name, cls):
    yield f"{name}: {', '.join(base.__name__ for base in cls.__bases__)}"
    ours = [base for base in cls.__mro__ if base.__module__.startswith("headrace")]
    names = {member for base in ours for member in vars(base)}
    if dataclasses.is_dataclass(cls):
        names |= {field.name for field in dataclasses.fields(cls)}
    for member in sorted(names):
        value = getattr(cls, member, None)
        if member == "__init__" and not (getattr(cls, "_is_protocol", 0) or name in GIVEN_OUT):
            yield call_of(name, value)
        elif not member.startswith(("_", "test_")):
            is_method = inspect.isfunction(value) or inspect.ismethod(value)
            yield call_of(f"{name}.{member}", value) if is_method else f"{name}.{member}"


def commands_of(name, command):
    yield f"$ {name} {' '.join('/'.join(parameter.opts) for parameter in command.params)}".strip()
    if isinstance(command, click.Group):
        for child in command.list_commands(None):
            yield from commands_of(f"{name} {child}", command.get_command(None, child))


def public_api():
    for module in map(importlib.import_module, MODULES):
        for export in sorted(module.__all__):
            name, value = f"{module.__name__}.{export}", getattr(module, export)
            if inspect.isclass(value):
                yield from members_of(name, value)
            else:
                yield call_of(name, value) if inspect.isfunction(value) else name
    django = importlib.import_module("headrace.integrations.django")  # Its names need settings.
    yield from (f"{django.__name__}.{name}" for name in sorted(django.__all__))
    yield from commands_of("headrace", headrace)


def test_the_public_api_is_what_was_released():
    assert list(public_api()) == PINNED.read_text().splitlines()


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in public_api()))
