"""Short runs, with real workers and brokers. `make chaos` makes the full ones."""

import pytest

from tests.chaos import record
from tests.chaos.checker import check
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
    "kafka": (6, ["kill -9", "SIGTERM", "SIGSTOP", "broker crash", "cut", "lost publish reply"]),
}


def verdict_of(directory, backend, **options):
    with or_skip():
        run(Plan(backend, time_limit=180, **options), directory)
    return check(record.read(directory))


@pytest.mark.parametrize("backend", PLANS)
def test_faults_lose_nothing_and_keep_each_key_in_order(backend, tmp_path):
    faults, kinds = PLANS[backend]
    verdict = verdict_of(tmp_path, backend, kinds=kinds, faults=faults, messages=9000)
    assert verdict.passed, report(verdict)
    assert len({recovery.fault.kind for recovery in verdict.recoveries}) == faults
    assert verdict.delayed
    assert any(recovery.in_progress for recovery in verdict.recoveries)


def test_the_checker_fails_a_router_that_acks_early(tmp_path):
    verdict = verdict_of(
        tmp_path, "redis", kinds=["kill -9"], faults=4, messages=8000, ack_early=True
    )
    assert verdict.lost, report(verdict)
    assert not verdict.passed
