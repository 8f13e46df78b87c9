"""What becomes of a test when its broker cannot be had."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import pytest


class BrokerUnavailable(Exception):
    """The broker is not on this machine and could not be installed."""


@contextmanager
def or_skip() -> Iterator[None]:
    """Skip the test for want of a broker. In CI, where a skip would pass unseen, fail it."""
    try:
        yield
    except BrokerUnavailable as reason:
        verdict = pytest.fail if os.environ.get("CI", "").lower() == "true" else pytest.skip
        verdict(f"NOT TESTED, NO BROKER: {reason}")
