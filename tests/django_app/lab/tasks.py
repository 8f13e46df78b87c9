import asyncio
import sys
import threading
import time

from asgiref.sync import sync_to_async
from django.db import connection, transaction
from lab.api import task
from shop.models import Order

from headrace import RetryLater, step

calls = []
meeting = threading.Barrier(3)


class OutOfTeaError(Exception):
    pass


def no_task():
    Order.objects.create(item="no task")


@task
def echo(*args, **kwargs):
    calls.append((args, threading.get_ident()))
    return [args, kwargs]


@task
def order(item, then=None):
    Order.objects.create(item=item)
    if then:
        order.enqueue(then)


@task
async def count_orders():
    return await Order.objects.acount()


@task
def fail(how):
    if how == "exit":
        sys.exit(3)
    if how == "result":
        return {1, 2}
    if how == "query":
        connection.cursor().execute("SELECT * FROM nowhere")
    if how == "timeout":
        with transaction.atomic():
            connection.cursor().execute("SET LOCAL statement_timeout = 1; SELECT pg_sleep(5)")
    raise OutOfTeaError(how)


@task
async def fail_async():
    raise OutOfTeaError("async")


@task(takes_context=True)
def succeed_at(context, attempt, wait):
    step.sync("once", calls.append, "step")
    if context.attempt < attempt:
        raise RetryLater(wait, counts=True)
    return [context.attempt, context.task_result.id]


@task
async def meet():
    """Ends only if three run at once, each with its own thread for `sync_to_async`."""
    await sync_to_async(meeting.wait)(60)


def mark(item, is_atomic=False):
    if is_atomic:
        with transaction.atomic():
            return mark(item)
    Order.objects.filter(item=item).exists()
    time.sleep(0.02)
    Order.objects.filter(item=item).update(state="done")
    return None


@task
def finish(item, is_atomic):
    mark(item, is_atomic)


@task
async def finish_async(item):
    await Order.objects.filter(item=item).aexists()
    await asyncio.sleep(0.02)
    await Order.objects.filter(item=item).aupdate(state="done")
