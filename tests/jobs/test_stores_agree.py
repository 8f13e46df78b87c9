"""The Lua script and the SQL rows give the same replies as the steps in memory, as time passes.

Also, the order in which jobs are taken is the one that their positions promised.
"""

import secrets
from functools import cache
from itertools import pairwise
from types import SimpleNamespace

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from headrace.jobs import JobQueue, _redis_store, _sql_store
from headrace.jobs._sql_rows import SqlRows
from headrace.jobs._store import EVERY, Options
from headrace.pubsub import from_url

pytestmark = pytest.mark.anyio

IDS, KEEP_FOR, LEASE = "abcdefgh", 20, 5000
ids, members = st.sampled_from(IDS), st.sampled_from("112")
owners, keys = st.sampled_from(["", "ann", "bob"]), st.sampled_from(["", "k", "l"])
waits, flags = st.sampled_from([0, 0, 1000, 7000]), st.booleans()


def step(name, *arguments):
    return st.tuples(*(a if hasattr(a, "map") else st.just(a) for a in (name, *arguments)))


def submit(job, key="", owner="", priority=0, delay=0, ttl=0, supersede=False, after=()):
    return submit_all([job], key, owner, priority, delay, ttl, supersede, after)


def submit_all(jobs, key="", owner="", priority=0, delay=0, ttl=0, supersede=False, after=()):
    pages = ["\n".join(after[n : n + 100]) for n in range(0, len(after), 100)]
    options = Options(False, owner, priority, delay, ttl, supersede, "", len(after), pages)
    rows = [(job, key, f"request {job}") for job in jobs]
    return "submit", msgspec.json.encode((options, rows)).decode(), len(jobs)


def submit_any(job, key, owner, priority, delay, ttl, supersede, after):
    earlier = [each for each in after if each < job]
    return submit(job, key, owner, priority, delay, ttl, supersede and bool(key), earlier)


afters = st.just([]) | st.lists(ids, max_size=3)
submits = st.builds(submit_any, ids, keys, owners, st.integers(-1, 1), waits, waits, flags, afters)
takes = st.builds(
    lambda member, *limits: ("take", member, LEASE, member, *limits),
    *(members, st.integers(1, 3), st.integers(0, 2), st.sampled_from([0, 2, 2])),
)
attempts = st.one_of(
    step("claim", ids, members, members, 2),
    step("progress", ids, members, "stage"),
    step("finish", ids, "result", members),
    step("fail", ids, "traceback", members, members, "error", flags),
    step("postpone", ids, members, waits),
    step("hand_back", ids, members, waits, "note"),
    step("release", ids, members),
)
others = st.one_of(
    step("cancel", ids),
    step("cancel_page", st.sampled_from(["state:delayed", "key:k", "later:l"]), "~", owners),
    step("receive", ids, "foreign", keys),
    step("pause", st.sampled_from(["", "", "", "repairs"])),
    step("unknown", st.lists(ids, max_size=2)),
    step("renew", members, LEASE, True),
    step("leave", members, flags),
    step("take_ended", "1", LEASE, "1"),
    step("take_changed", members, LEASE, st.integers(1, 8)),
    step("keep_notifying", ids, members, LEASE),
    step("notified", ids, members, "note", waits, waits),
    step("last_notified", ids, flags),
)
STATES = "delayed", "queued", "running", "done", "failed", "cancelled", "expired"
LOOK = [
    *(("read", job, EVERY) for job in IDS),
    *(("part", job, "superseded") for job in IDS),
    *(("count", f"state:{state}") for state in STATES),
    *(("count", name) for name in ("checks", "news", "key:k", "later:k", "after:a", "held:ann")),
    *[("newest", "owner:queued:ann", 2, "~", 0), ("overview",), ("totals",)],
]


@pytest.fixture
def clock(bus, monkeypatch):
    """One time, in milliseconds, for every store."""
    clock, script = SimpleNamespace(now=0), _redis_store.script

    class Rows(SqlRows):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.now = clock.now

    @cache
    def with_our_time(submits):
        return script(submits=submits).replace("call('TIME')", "{ARGV[3] / 1000, 0}")

    if run_script := getattr(bus, "run_script", None):
        monkeypatch.setattr(bus, "run_script", lambda *args: run_script(*args, clock.now))
    monkeypatch.setattr(_redis_store, "script", with_our_time)
    monkeypatch.setattr(_sql_store, "SqlRows", Rows)
    return clock


def comparison(bus, clock):
    """A function that has `bus` and memory take the same steps, after so many milliseconds."""
    clock.now, memory = 1_700_000_000_000, from_url("memory://")
    memory.now = lambda: clock.now / 1000
    stores = [JobQueue(secrets.token_hex(6), b, keep_for=KEEP_FOR)._store for b in (bus, memory)]

    async def compare(steps, wait=0):
        clock.now += wait
        ours, expected = [await store.run(*steps) for store in stores]
        for each, reply, wanted in zip(steps, ours, expected, strict=True):
            assert (reply or False) == (wanted or False), each  # Lua has one empty table.
        return expected

    return compare


@pytest.mark.parametrize("bus", ["redis", "sqlite"], indirect=True)
@settings(max_examples=40, suppress_health_check=list(HealthCheck))
@given(
    calls=st.lists(
        st.tuples(
            st.lists(submits | takes | attempts | others, min_size=2, max_size=5),
            st.sampled_from([0, 0, 1000, 2000, 8000, 21_000]),
            st.sampled_from(["", "", "finish", "fail", "postpone"]),
        ),
        min_size=10,
        max_size=20,
    )
)
async def test_a_store_replies_as_the_one_in_memory(bus, clock, calls):
    compare = comparison(bus, clock)
    for steps, wait, ending in calls:
        *_, held = await compare([*steps, *LOOK, ("renew", "1", LEASE, False)], wait)
        for job, ticket, _ in held if ending else ():  # Chance alone would seldom end an attempt.
            last = {
                "finish": [("finish", job, "result", ticket), ("release", job, ticket)],
                "fail": [("fail", job, "traceback", ticket, ticket, "error", job < "e")],
                "postpone": [("progress", job, ticket, "polling"), ("postpone", job, ticket, 1000)],
            }
            await compare(last[ending])
    await compare(LOOK, 3_700_000)


@pytest.mark.parametrize("bus", ["redis", "sqlite"], indirect=True)
@pytest.mark.parametrize("shape", ["chain", "fan-in", "fan-out"])
async def test_a_long_cascade_is_spread_over_calls_in_the_same_way(bus, clock, shape):
    compare, names = comparison(bus, clock), [f"n{number}" for number in range(600)]
    await compare([submit("a")])
    for start in range(0, len(names), 100):
        some = names[start : start + 100]
        if shape == "chain":
            await compare([submit(n, after=[["a", *names][names.index(n)]]) for n in some])
        else:
            await compare([submit_all(some, after=["a"] * (shape == "fan-out"))])
    await compare([submit("b", after=names if shape == "fan-in" else names[-1:])])
    while (await compare([("read", "b", 0)]))[0]["check_in"] == 1:
        pass
    await compare([("cancel", "a")])
    if shape == "fan-in":
        for start in (300, 0):
            await compare([("finish", name, "1", "x") for name in names[start : start + 300]])
    calls, delayed = 0, [1 if shape == "fan-in" else 601]
    while waiting := (await compare([("count", "state:delayed")]))[0]:
        calls += 1
        delayed.append(waiting)
    assert calls >= (shape != "fan-in")
    assert all(a - b <= 500 for a, b in pairwise(delayed))
    [last] = await compare([("read", "b", 0)])
    assert last["state"] == ("queued" if shape == "fan-in" else "failed")


simple = st.builds(submit, ids, keys, owners, st.integers(-1, 1))


@given(calls=st.lists(simple | step("cancel", ids) | st.none(), max_size=40))
async def test_the_job_at_position_0_is_taken_next(calls):
    store, reads = JobQueue("q", from_url("memory://"))._store, LOOK[: len(IDS)]
    for call in [*calls, *[None] * 8]:
        if call is not None:
            await store.run(call)
            continue
        *views, (taken, _) = await store.run(*reads, ("take", "1", LEASE, "1", 1, 0, 1))
        line = sorted((v["position"], v["id"]) for v in views if v and v["position"] >= 0)
        assert [position for position, _ in line] == list(range(len(line)))
        assert [row[0] for row in taken] == [job for _, job in line[:1]]
        for job, *_ in taken:
            await store.run(("finish", job, "null", "1"), ("release", job, "1"))
