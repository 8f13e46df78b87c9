"""A task that the worker does not import as it starts, and that is slow to import."""

import time

from lab.api import task

time.sleep(0.3)


@task
def double(number):
    return 2 * number
