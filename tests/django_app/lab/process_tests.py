"""Apart from the other tests, since each `drain` would start this worker process."""

from lab import tasks
from shop.models import Order

from headrace import blocking, in_processes
from headrace.integrations.django import bus, drain, router
from headrace.jobs import JobQueue


def work(queries: bool) -> int:
    tasks.echo.enqueue()
    return Order.objects.count() if queries else 7


def test_only_a_query_fails(db):
    jobs = JobQueue("apart", bus)
    jobs.worker(router, max_attempts=1)(in_processes(work, workers=1))
    plain, querying = blocking(jobs).submit_many([False, True])
    drain()
    assert blocking(jobs).status(plain).result == 7
    assert "cannot share a test's database" in blocking(jobs).status(querying).error
