"""What Prometheus sees of a queue, and that the shipped alert fires on it."""

import json
import shutil
import subprocess

import pytest
from prometheus_client import CollectorRegistry

from headrace import Backoff
from headrace.plugins import Prometheus
from tests.support.ports import free_port
from tests.support.waiting import until

pytestmark = pytest.mark.anyio

FAILED = "headrace_jobs_ended_total", {"state": "failed"}


@pytest.fixture
def value(jobs, router, topic):
    """Reads a metric of a queue whose jobs divide by their request."""
    router.add_plugin(Prometheus(free_port(), registry := CollectorRegistry()))
    jobs.worker(router, max_attempts=3, backoff=Backoff(0.01, 0.01))(lambda number: 1 / number)
    return lambda name, labels=None: registry.get_sample_value(
        name, {"handler_name": topic} | (labels or {})
    )


async def test_endings_waits_and_retries_are_counted(jobs, router, value):
    def ended():
        states = ("done", "failed", "cancelled", "expired")
        return [value("headrace_jobs_ended_total", {"state": state}) for state in states]

    await jobs.cancel(await jobs.submit(1))
    await jobs.submit(1, delay=0.001, ttl=0.001, key="k")
    await until(lambda: jobs.list(state="expired"))
    for number in (1, 2, 0):
        await jobs.submit(number)
    async with router:
        await until(lambda: ended() == [2, 1, 1, 1])
        calls = "handler_execution_time_seconds_count"
        await until(lambda: [value(calls, {"success": s}) for s in ("true", "false")] == [2, 3])
        assert value("headrace_job_retries_total") == 2
        assert value("headrace_job_wait_seconds_count") == 3
        assert value("headrace_job_wait_seconds_sum") > 0


async def test_the_gauges_show_the_whole_queue(jobs, router, topic, value):
    def gauges():
        return [value(f"headrace_jobs_{n}") for n in ("queued", "running", "delayed", "paused")]

    async with router:
        router.handlers[topic].pause()
        await until(lambda: gauges() == [0, 0, 0, 0])
        for delay in (0, 0, 600):
            await jobs.submit(1, delay=delay)
        await jobs.pause_intake("repairs")
        await until(lambda: gauges() == [2, 0, 1, 1])
        await until(lambda: value("headrace_jobs_oldest_wait_seconds") > 0)


@pytest.mark.skipif(not shutil.which("promtool"), reason="it needs Prometheus's promtool")
@pytest.mark.parametrize("bus", ["memory"], indirect=True)
async def test_the_shipped_alert_fires_for_a_job_that_failed_for_good(
    jobs, router, topic, value, tmp_path, pytestconfig
):
    async with router:
        await until(lambda: value(*FAILED) is not None)
        before = value(*FAILED)
        await jobs.submit(0)
        after = await until(lambda: value(*FAILED))
    series = f'{FAILED[0]}{{job="app", handler_name="{topic}", state="failed"}}'
    summary = f"A job of {topic} failed for good: see `headrace jobs list`"
    alert = {
        "exp_labels": {"job": "app", "handler_name": topic, "severity": "warning"},
        "exp_annotations": {"summary": summary},
    }
    test = {
        "interval": "1m",
        "input_series": [{"series": series, "values": f"{before}x20 {after}x30"}],
        "alert_rule_test": [
            {"alertname": "HeadraceJobFailed", "eval_time": f"{minute}m", "exp_alerts": alerts}
            for minute, alerts in [(20, []), (22, [alert]), (45, [])]
        ],
    }
    rules = str(pytestconfig.rootpath / "docs" / "alerts.yml")
    (file := tmp_path / "test.yml").write_text(json.dumps({"rule_files": [rules], "tests": [test]}))
    subprocess.run(["promtool", "test", "rules", file], check=True)
