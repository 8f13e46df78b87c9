"""The task, as each library's manual declares it. `enqueue` stores one call."""

from django.conf import settings
from django.contrib.contenttypes.models import ContentType


def work(queries: bool) -> None:
    if queries:
        ContentType.objects.get(pk=1)


if settings.LIBRARY == "celery":
    from celery import Celery

    # Like headrace, it acks late. Unlike headrace, it stores no result.
    app = Celery(broker=settings.BROKER_URL)
    app.conf.update(task_acks_late=True, worker_prefetch_multiplier=64)
    app.conf["CELERY_DB_REUSE_MAX"] = 10**9
    enqueue = app.task(work).delay
elif settings.LIBRARY == "procrastinate":
    from procrastinate.contrib.django import app

    enqueue = app.task(work).defer
else:
    from django_tasks import task

    work = task(work)
    enqueue = work.enqueue
