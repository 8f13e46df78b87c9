"""A limit for each key, with more keys than it keeps in memory."""

import sqlite3
import tracemalloc

import pytest

from headrace import BrokerError, Limited
from headrace.backend import _local_limits
from headrace.middlewares import Throttle

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    monkeypatch.setattr(_local_limits, "_MOST_IN_MEMORY", 300)
    monkeypatch.setattr(_local_limits, "monotonic", lambda: clock[0])
    return (clock := [1000.0])


async def granted(throttle, keys):
    count = 0
    for key in keys:
        try:
            await throttle.acquire(key=key, max_wait=0)
        except Limited:
            continue
        count += 1
    return count


async def test_memory_stays_flat_as_keys_grow():
    await granted(throttle := Throttle(1, 3600), range(1000))
    tracemalloc.start()
    try:
        await granted(throttle, range(1000, 6000))
        assert tracemalloc.get_traced_memory()[0] < 300_000  # Kept in memory, they take 1.5 MB.
    finally:
        tracemalloc.stop()


async def test_no_key_passes_its_limit_or_is_refused_for_anothers(clock):
    throttle, keys = Throttle(2, 60), range(2000)
    assert [await granted(throttle, keys) for _ in range(3)] == [2000, 2000, 0]
    clock[0] += 61
    assert [await granted(throttle, keys) for _ in range(3)] == [2000, 2000, 0]


async def test_what_was_given_back_stays_given_back():
    grant = await (throttle := Throttle(1, 60)).acquire(key="ada")
    await granted(throttle, range(1000))
    await grant.settle(0)
    await granted(throttle, range(1000, 2000))
    assert await granted(throttle, ["ada", "ada"]) == 1


async def test_expired_keys_leave_the_file_and_at_last_the_file_goes(clock):
    records = (throttle := Throttle(1, 60))._limiter._local
    for minute in range(5):
        await granted(throttle, [f"{minute} {number}" for number in range(1000)])
        clock[0] += 40
    assert records._file._database.execute("SELECT count(*) FROM records").fetchone()[0] <= 2000
    clock[0] += 60
    await granted(throttle, ["ada", "bob"])
    assert (records._file, len(records._recent)) == (None, 2)


async def test_with_no_room_for_the_file_calls_are_refused_and_nothing_is_forgotten(
    monkeypatch, logs
):
    def connect(*_, **__):
        raise sqlite3.OperationalError("database or disk is full")

    await granted(throttle := Throttle(1, 60), range(300))
    with monkeypatch.context() as patch:
        patch.setattr(sqlite3, "connect", connect)
        with pytest.raises(BrokerError, match="TMPDIR"):
            await throttle.acquire(key="ada", max_wait=0)
    assert await granted(throttle, range(301)) == 1
