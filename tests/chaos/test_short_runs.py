"""Short runs, with real workers and brokers. `make chaos` makes the full ones."""

import pytest

from tests.chaos import record
from tests.chaos.checker import check
from tests.chaos.faults import FAULTS
from tests.chaos.report import report
from tests.chaos.run import Plan, run
from tests.support import or_skip

# Kafka takes long to start, and its restart in good order adds little to its crash.
KINDS = {
    "redis": [*FAULTS],
    "kafka": ["kill -9", "SIGTERM", "SIGSTOP", "broker crash", "cut", "lost publish reply"],
}


def verdict_of(directory, backend, **options):
    with or_skip():
        run(Plan(backend, time_limit=180, **options), directory)
    return check(record.read(directory))


@pytest.mark.parametrize("backend", KINDS)
def test_faults_lose_nothing_and_keep_the_promised_order(backend, tmp_path):
    kinds = KINDS[backend]
    verdict = verdict_of(tmp_path, backend, kinds=kinds, faults=len(kinds), messages=8000)
    assert verdict.passed, report(verdict)
    assert {recovery.fault.kind for recovery in verdict.recoveries} == set(kinds)
    assert any(recovery.in_progress for recovery in verdict.recoveries)
    assert verdict.guarded > 0


def test_the_checker_fails_a_router_that_acks_early(tmp_path):
    verdict = verdict_of(
        tmp_path, "redis", kinds=["kill -9"], faults=4, messages=8000, ack_early=True
    )
    assert verdict.lost, report(verdict)
    assert not verdict.passed
