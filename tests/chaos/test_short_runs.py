"""Short runs, with real workers and brokers. `make chaos` makes the full ones."""

import pytest

from tests.chaos import record
from tests.chaos.checker import check
from tests.chaos.job_checker import check_jobs
from tests.chaos.report import report
from tests.chaos.run import Plan, run
from tests.support import or_skip

# For each backend, how many faults, and of which kinds if not of all. Kafka takes long to start,
# and its restart in good order adds little to its crash.
PLANS = {
    "redis": (16, []),
    "redis-cluster": (2, ["failover", "lossy failover"]),
    "sqlite": (6, []),
    "postgres": (12, []),
    "postgres-failover": (2, ["lossy failover", "switchover"]),
    "kafka": (6, ["kill -9", "SIGTERM", "SIGSTOP", "broker crash", "cut", "lost publish reply"]),
}


def verdict_of(directory, backend, judge=check, **options):
    with or_skip():
        run(Plan(backend, time_limit=180, **options), directory)
    return judge(record.read(directory))


@pytest.mark.parametrize("backend", PLANS)
def test_faults_lose_nothing_and_keep_each_key_in_order(backend, tmp_path):
    faults, kinds = PLANS[backend]
    messages = 2000 if backend == "postgres-failover" else 9000
    verdict = verdict_of(tmp_path, backend, kinds=kinds, faults=faults, messages=messages)
    assert verdict.passed, report(verdict)
    assert len({recovery.fault.kind for recovery in verdict.recoveries}) == faults
    assert verdict.delayed
    assert any(recovery.in_progress for recovery in verdict.recoveries)


@pytest.mark.parametrize("handler", ["def", "batches"])
def test_every_form_of_handler_keeps_the_same_promises(handler, tmp_path):
    options = {"kinds": ["kill -9", "SIGTERM", "cut"], "faults": 3, "messages": 3000}
    verdict = verdict_of(tmp_path, "redis", handler=handler, **options)
    assert verdict.passed, report(verdict)


def test_jobs_end_once_and_never_overlap_when_workers_are_killed_or_cut_off(tmp_path):
    options = {"kinds": ["kill -9", "cut off"], "faults": 2, "messages": 600}
    verdict = verdict_of(tmp_path, "redis-jobs", check_jobs, **options)
    assert verdict.passed, report(verdict)
    assert verdict.faults == 2


def test_the_checker_fails_a_router_that_acks_early(tmp_path):
    verdict = verdict_of(
        tmp_path, "redis", kinds=["kill -9"], faults=4, messages=8000, ack_early=True
    )
    assert verdict.lost, report(verdict)
    assert not verdict.passed
