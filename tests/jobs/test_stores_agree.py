"""The Lua script and the SQL shelf give the same replies as the ledger in memory.

Also, the order in which jobs are taken is the one that their positions promised.
"""

import secrets

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from headrace.jobs import JobQueue
from headrace.pubsub import from_url

pytestmark = pytest.mark.anyio

LONG = 10**8  # milliseconds, so that no reply depends on the clock
TIMES = {"since", "ran_for", "due_in", "check_in", "oldest"}

ids, members = st.sampled_from("abcdefgh"), st.sampled_from("12")
owners, keys = st.sampled_from(["", "ann", "bob"]), st.sampled_from(["", "", "k", "l"])
waits, outcomes = (
    st.sampled_from([0, 0, LONG]),
    st.sampled_from(["done", "failed", "retry", "refund"]),
)


def step(name, *arguments):
    return st.tuples(*(a if hasattr(a, "map") else st.just(a) for a in (name, *arguments)))


submits = st.builds(
    lambda job, owner, priority, delay, key: [
        ("create", job, owner, priority, delay, 0),
        ("admit", job, f"request {job}", key, False),
    ],
    *(ids, owners, st.integers(-1, 1), waits, keys),
)
takes = st.builds(
    lambda member, *limits: [("take", member, LONG, member, *limits)],
    *(members, st.integers(1, 3), st.integers(0, 2), st.sampled_from([0, 2])),
)
others = st.one_of(
    step("cancel", ids),
    step("claim", ids, members, members, 2),
    step("progress", ids, members, "stage"),
    step("finish", ids, "detail", outcomes, members, members),
    step("hand_back", ids, members, waits, "note"),
    step("check_messages", st.lists(ids, min_size=1, max_size=3), st.booleans()),
    step("renew", members, LONG, True),
    step("leave", members, st.booleans()),
    step("take_ended", "3", LONG, "3"),
    step("release", ids, "3"),
).map(lambda one: [one])
LOOK = [*(("read", job) for job in "abcdefgh"), ("overview",)]


def timeless(name, reply):
    if name == "take":
        return [[*row[:2], *row[3:7]] for row in reply[0]]
    if name == "take_ended":
        return [row[:2] for row in reply]
    if name == "claim":
        return reply and reply[:3]
    return {k: v for k, v in reply.items() if k not in TIMES} if isinstance(reply, dict) else reply


@pytest.mark.parametrize("bus", ["redis", "sqlite"], indirect=True)
@settings(max_examples=60, suppress_health_check=list(HealthCheck))
@given(calls=st.lists(submits | takes | others, min_size=15, max_size=50))
async def test_a_store_replies_as_the_one_in_memory(bus, calls):
    stores = [JobQueue(secrets.token_hex(6), each)._store for each in (bus, from_url("memory://"))]
    for start in range(0, len(calls), 3):
        steps = [*(step for call in calls[start : start + 3] for step in call), *LOOK]
        names = [name for name, *_ in steps]
        ours, expected = [list(map(timeless, names, await s.take(*steps))) for s in stores]
        assert ours == expected


@given(
    calls=st.lists(submits | step("cancel", ids).map(lambda one: [one]) | st.none(), max_size=40)
)
async def test_the_job_at_position_0_is_taken_next(calls):
    store = JobQueue("q", from_url("memory://"))._store
    for call in [*calls, *[None] * 8]:
        if call is not None:
            await store.take(*call)
            continue
        *views, _, (taken, _) = await store.take(*LOOK, ("take", "1", LONG, "1", 1, 0, 1))
        line = sorted((v["position"], v["id"]) for v in views if v and v["position"] >= 0)
        assert [position for position, _ in line] == list(range(len(line)))
        assert [row[0] for row in taken] == [job for _, job in line[:1]]
        for job, *_ in taken:
            await store.take(("finish", job, "null", "done", "1", "1"), ("release", job, "1"))
