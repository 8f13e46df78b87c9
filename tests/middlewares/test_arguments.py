import subprocess
import sys
import traceback

import pytest
import redis

from headrace import HeadraceError
from headrace import middlewares as m
from headrace import plugins as p


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda: m.Retry(-1), "max_retries must be 0 or more"),
        (lambda: m.Retry(backoff=1), "must be a Backoff"),
        (lambda: m.Retry(on=[KeyError]), "a tuple of them"),
        (lambda: m.Retry(on=int), "subclasses of Exception"),
        (lambda: m.Retry(on_retry=lambda error: None), r"must take \(message, error\)"),
        (lambda: m.PoisonQueue("", max_attempts=1), "topic must not be empty"),
        (lambda: m.PoisonQueue("p", max_attempts=0), "max_attempts must be 1 or more"),
        (lambda: m.PoisonQueue("p", max_attempts=1, max_deliveries=1), "must be 2 or more"),
        (lambda: m.PoisonQueue("p", max_attempts=1, publisher="memory://"), "from_url"),
        (lambda: m.Timeout(0), "more than 0"),
        (lambda: m.Throttle(0.5), "whole number"),
        (lambda: m.Throttle(1).priority("high"), "whole number"),
        (lambda: m.Throttle(1, redis=redis.Redis()), "redis.asyncio.Redis"),
        (lambda: m.Deduplicate(redis="localhost"), "write redis://"),
        (lambda: m.Deduplicate(key="uuid"), "key must be callable"),
        (lambda: m.CircuitBreaker(0), "failures must be 1 or more"),
        (lambda: m.CircuitBreaker(on="OSError"), "on must be an exception class"),
        (lambda: m.Expire(float("nan")), "finite"),
        (lambda: m.Filter(None), "predicate must be callable"),
        (lambda: m.IgnoreErrors(), "one or more"),
        (lambda: m.IgnoreErrors(KeyError()), "subclasses of Exception"),
        (lambda: m.OnError(None), "callback must be callable"),
        (lambda: m.RandomFail(20), "from 0 to 1"),
        (lambda: m.SlowLog("2s"), "number of seconds"),
        (lambda: p.Health(70_000), "65535 or less"),
        (lambda: p.LoopMonitor(0), "more than 0"),
        (lambda: p.Prometheus("9090"), "whole number"),
        (lambda: p.Prometheus(registry={}), "CollectorRegistry"),
        (lambda: p.OpenTelemetry("tracer"), "TracerProvider"),
    ],
)
def test_a_wrong_argument_fails_at_once_and_says_what_to_change(make, advice):
    with pytest.raises(HeadraceError, match=advice):
        make()


@pytest.mark.parametrize("password", ["hunter2/x", "hunter2?x", "12#hunter2"])
def test_a_malformed_url_is_refused_without_showing_its_password(password):
    with pytest.raises(HeadraceError, match="percent-encode") as caught:
        m.Throttle(1, redis=f"redis://:{password}@127.0.0.1")
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_a_missing_extra_is_named_and_only_when_it_is_needed():
    program = """
import sys
sys.modules.update(redis=None, prometheus_client=None, opentelemetry=None)
from headrace.middlewares import *
from headrace.plugins import *
Throttle(1), Deduplicate(), Health()
for make in Prometheus, OpenTelemetry, lambda: Deduplicate(redis="redis://"):
    try:
        make()
    except ImportError as error:
        print(str(error).split()[-1])
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output.split() == ["headrace[prometheus]", "headrace[otel]", "headrace[redis]"]
