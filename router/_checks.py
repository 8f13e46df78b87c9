"""Checks that make a wrong argument fail at the call that gave it."""

import inspect
import math
from datetime import timedelta

from headrace._errors import ArgumentError, ArgumentTypeError
from headrace._text import is_storable


def check_name(argument: str, value: object) -> str:
    """Require a string that is not empty."""
    if not isinstance(value, str):
        raise ArgumentTypeError(f"{argument} must be a string, not {type(value).__name__}")
    if not value:
        raise ArgumentError(f"{argument} must not be empty")
    return check_text(argument, value)


def check_text(argument: str, value: str) -> str:
    """Require text that can be stored. What it returns is of no subclass."""
    if not is_storable(value):
        raise ArgumentError(f"{argument} has half a surrogate pair, which UTF-8 cannot hold")
    return str.__str__(value)


def check_count(argument: str, value: object, *, minimum: int = 1) -> int:
    """Require a whole number, `minimum` or more."""
    if not isinstance(value, int) or isinstance(value, bool):
        raise ArgumentTypeError(f"{argument} must be a whole number, not {value!r}")
    if value < minimum:
        raise ArgumentError(f"{argument} must be {minimum} or more, not {value}")
    return value


def check_seconds(argument: str, value: object, *, allow_zero: bool = False) -> float:
    """Require a finite, positive duration."""
    if not isinstance(value, int | float) or isinstance(value, bool):
        raise ArgumentTypeError(f"{argument} must be a number of seconds, not {value!r}")
    if not (0 < value < math.inf or (allow_zero and value == 0)):
        bound = "0 or more" if allow_zero else "more than 0"
        raise ArgumentError(f"{argument} must be a finite number of seconds, {bound}, not {value}")
    return float(value)


def check_duration(argument: str, value: object, *, allow_zero: bool = False) -> float:
    """As `check_seconds`, but a `timedelta` will do too. Use the seconds that it returns."""
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    return check_seconds(argument, seconds, allow_zero=allow_zero)


def check_callable(argument: str, value: object, *parameters: str) -> None:
    """Require something to call, which accepts `parameters` if any are named."""
    if not callable(value):
        raise ArgumentTypeError(f"{argument} must be callable, not {type(value).__name__}")
    try:
        if parameters:
            inspect.signature(value).bind(*parameters)
    except ValueError:
        pass  # Some built-ins have no signature to read.
    except TypeError:
        raise ArgumentTypeError(f"{argument} must take ({', '.join(parameters)})") from None


def check_instances(kind: str, values: tuple[object, ...]) -> None:
    """Require callables, and catch a middleware or plugin class given without its parentheses."""
    for value in values:
        check_callable(f"a {kind}", value)
        if isinstance(value, type) and value.__module__.startswith("headrace."):
            raise ArgumentTypeError(f"pass {value.__name__}(...) as the {kind}, not the class")


def check_backend(argument: str, value: object, method: str) -> None:
    """Require a backend that has `method`."""
    if isinstance(value, str):
        raise ArgumentTypeError(
            f"{argument} must be a backend, not a string: pass headrace.pubsub.from_url(url)"
        )
    if isinstance(value, type):
        raise ArgumentTypeError(f"pass {value.__name__}(...) as {argument}, not the class")
    if not callable(getattr(value, method, None)):
        raise ArgumentTypeError(
            f"{argument} must be a backend with a {method}() method, not {type(value).__name__}"
        )


def check_subscription(topic: object, group: object, start: object) -> None:
    """Require what `Subscriber.subscribe` takes."""
    check_name("topic", topic)
    if group is not None:
        check_name("group", group)
    if start not in (None, "earliest", "latest"):
        raise ArgumentError(f"start must be 'earliest', 'latest' or None, not {start!r}")
