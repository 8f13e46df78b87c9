"""A task that the worker does not import as it starts."""

from lab.api import task


@task
def double(number):
    return 2 * number
