"""What a test's script begins with."""

# ruff: noqa: E402, F401
import time
from datetime import timedelta

import django
import pytest

django.setup()

from django.db import connection, transaction
from django.utils import timezone
from lab import tasks
from lab.api import TaskResultDoesNotExist
from shop.models import Order

from headrace import Message, Router, blocking
from headrace.integrations.django import bus, drain


def ended(result):
    deadline = time.monotonic() + 90
    while not result.is_finished:
        assert time.monotonic() < deadline, result
        time.sleep(0.05)
        result.refresh()
    return result
