"""Run by pytest-django, as a project's own tests are."""

import threading
from contextlib import suppress
from datetime import timedelta

import pytest
from asgiref.sync import async_to_sync
from django.db import connection, transaction
from django.test import TestCase
from django.utils import timezone
from lab import handlers, tasks
from lab.api import TaskResultDoesNotExist, signals
from shop.models import Order

from headrace import HeadraceError, Message, RetryLater, blocking
from headrace.integrations.django import Backend, bus, drain


@pytest.fixture(params=["db", "transactional_db"])
def database(request):
    tasks.calls.clear()
    request.getfixturevalue(request.param)


def after_drain(result, **options):
    drain(**options)
    result.refresh()
    return result


def items():
    return list(Order.objects.order_by("pk").values_list("item", flat=True))


def test_a_task_runs_on_the_thread_of_the_test_and_keeps_its_result(database):
    result = tasks.echo.enqueue((1, b"two"), name="Zoë")
    assert (result.status, result.attempts, tasks.calls) == ("READY", 0, [])
    assert after_drain(result).return_value == [[[1, "two"]], {"name": "Zoë"}]
    assert tasks.calls == [(([1, "two"],), threading.get_ident())]
    assert result.enqueued_at <= result.finished_at + timedelta(seconds=1)
    assert (result.attempts, result.errors) == (1, [])


@pytest.mark.parametrize("_again", range(2))
def test_no_test_gets_the_tasks_of_another(database, _again):
    drain()
    assert items() == []
    tasks.order.enqueue("left over")
    blocking(bus).publish("items", Message("left over"))


def test_an_async_task_sees_the_rows_of_the_test(database):
    Order.objects.create(item="tea")
    result = async_to_sync(tasks.count_orders.aenqueue)()
    assert after_drain(result).return_value == 1


def test_what_tasks_and_handlers_start_is_run_too(database):
    blocking(bus).publish("items", Message("first"))
    drain()
    tasks.order.enqueue("second", then="third")
    transaction.on_commit(lambda: tasks.order.using(priority=-1, queue_name="mail").enqueue("4th"))
    drain()
    assert sorted(items()) == ["4th", "first", "second", "third"]


def test_a_savepoint_takes_its_tasks_with_it(database):
    with transaction.atomic():
        tasks.order.enqueue("kept")
        with suppress(KeyError), transaction.atomic():
            undone = tasks.order.enqueue("undone")
            blocking(bus).publish_in(connection, "items", Message("undone"))
            raise KeyError
    drain()
    assert items() == ["kept"]
    with pytest.raises(TaskResultDoesNotExist):
        undone.refresh()


def test_a_higher_priority_goes_first(database):
    for priority in (-100, 100, 0):
        tasks.order.using(priority=priority).enqueue(str(priority))
    drain()
    assert items() == ["100", "0", "-100"]


def test_a_deferred_task_waits_for_its_time(database):
    later = tasks.echo.using(run_after=timezone.now() + timedelta(hours=2)).enqueue()
    past = tasks.echo.using(run_after=timezone.now() - timedelta(hours=2)).enqueue()
    assert after_drain(past).status == "SUCCESSFUL"
    assert after_drain(later, advance=timedelta(hours=1)).status == "READY"
    assert after_drain(later, advance=timedelta(hours=1)).status == "SUCCESSFUL"


@pytest.mark.parametrize(
    ("how", "kind"), [("raise", tasks.OutOfTeaError), ("exit", SystemExit), ("result", TypeError)]
)
def test_a_task_that_raises_fails_at_once_with_its_error(db, how, kind):
    result = after_drain(tasks.fail.enqueue(how))
    [error] = result.errors
    assert (result.status, result.attempts, error.exception_class) == ("FAILED", 1, kind)
    assert kind.__name__ in error.traceback


def test_a_counted_retry_raises_the_attempt_and_repeats_no_step(db):
    tasks.calls.clear()
    result = after_drain(tasks.succeed_at.enqueue(2, 60))
    assert (result.status, result.attempts) == ("READY", 1)
    assert after_drain(result, advance=61).return_value == [2, result.id]
    assert tasks.calls == ["step"]


def test_retries_end_with_the_last_attempt(db):
    result = after_drain(tasks.succeed_at.enqueue(9, 0.01))
    assert (result.status, result.attempts) == ("FAILED", 5)
    assert result.errors[-1].exception_class is RetryLater


@pytest.mark.parametrize(
    ("task", "ending"), [(tasks.count_orders, "SUCCESSFUL"), (tasks.fail_async, "FAILED")]
)
def test_signals_tell_of_each_step_where_the_orm_works(db, task, ending):
    seen = []

    def receiver(sender, task_result, **_):
        seen.append((sender, task_result.id, task_result.status, Order.objects.count()))

    for signal in (signals.task_enqueued, signals.task_started, signals.task_finished):
        signal.connect(receiver)
    result = after_drain(task.enqueue())
    assert seen == [(Backend, result.id, status, 0) for status in ("READY", "RUNNING", ending)]


def test_a_failure_is_logged_with_its_traceback(db, caplog):
    after_drain(tasks.fail_async.enqueue())
    logged = [each.exc_info[0] for each in caplog.records if "FAILED" in each.getMessage()]
    assert logged == [tasks.OutOfTeaError]


def test_drain_does_not_wait_for_a_message_that_is_put_off(database):
    blocking(bus).publish("items", Message("early"))
    drain()
    assert items() == []
    drain(advance=601)
    assert items() == ["early"]


def test_drain_runs_a_chord_of_the_projects_own_jobs(database):
    sums = blocking(handlers.sums)
    total = sums.submit(0, after=sums.submit_many([1, 2, 3]))
    drain()
    assert sums.result(total, timeout=0) == 6


def test_drain_raises_the_error_of_a_handler(database):
    blocking(bus).publish("items", Message("bad"))
    with pytest.raises(tasks.OutOfTeaError):
        drain()


@pytest.mark.parametrize("value", [{1}, timezone.now(), float("nan"), b"\xff"])
def test_what_json_cannot_hold_is_refused_at_once(db, value):
    with pytest.raises((TypeError, ValueError, HeadraceError)):
        tasks.echo.enqueue(value)


@pytest.mark.parametrize("result_id", ["unknown", "", "a\0b", 7])
def test_an_unknown_id_has_no_result(db, result_id):
    with pytest.raises(TaskResultDoesNotExist):
        tasks.echo.get_result(result_id)


@pytest.mark.parametrize("path", ["lab.tasks.no_task", "this.s", "lab.missing.task", "nodots"])
def test_only_tasks_are_run(db, path, capsys):
    jobs = blocking(tasks.echo.get_backend().jobs())
    job_id = jobs.submit({"task": path})
    drain()
    assert jobs.status(job_id).state == "failed"
    assert path in jobs.status(job_id).error
    assert items() == []
    assert "Zen" not in capsys.readouterr().out


def test_any_queue_is_allowed_if_none_is_listed(db, settings):
    settings.TASKS = {"default": {**settings.TASKS["default"], "QUEUES": []}}
    assert after_drain(tasks.echo.using(queue_name="new").enqueue()).status == "SUCCESSFUL"


def test_times_are_naive_without_time_zones(db, settings):
    settings.USE_TZ = False
    result = tasks.echo.using(run_after=timezone.now() + timedelta(minutes=1)).enqueue()
    assert after_drain(result).status == "READY"
    assert after_drain(result, advance=61).finished_at > result.enqueued_at


class TestWithDjangosOwnClass(TestCase):
    def test_drain_works(self):
        tasks.order.enqueue("tea")
        drain()
        assert items() == ["tea"]
