"""Jobs that wait for others, replace others, or come and go in numbers, on every store."""

from dataclasses import dataclass

import anyio
import pytest

from headrace import ArgumentError, ArgumentTypeError, Reject
from headrace.jobs import IntakePaused, Job, JobError, JobQueue, UnknownJob, queues
from tests.jobs.workers import all_announced, all_ended, reaches, workers
from tests.support.waiting import until

pytestmark = pytest.mark.anyio


@dataclass
class Note:
    text: str


async def add_up(number: int, job: Job) -> int:
    if number < 0:
        raise Reject("negative")
    return number + sum(status.result for status in job.inputs)


async def test_a_job_waits_for_its_inputs_and_gets_them_in_order(bus, jobs, topic):
    async def work(name: str, job: Job):
        return [name, *[(status.id, status.state, status.result) for status in job.inputs]]

    for name, delay in [("slow", 0.3), ("quick", None)]:
        await jobs.submit(name, job_id=name, delay=delay)
    last = await jobs.submit("last", after=["slow", "quick"], priority=9)
    assert await jobs.after(last) == ["slow", "quick"]
    status = await jobs.status(last)
    assert (status.state, status.position, status.eta) == ("queued", None, None)
    async with workers(bus, topic, work, 2):
        inputs = [["slow", "done", ["slow"]], ["quick", "done", ["quick"]]]
        assert await jobs.result(last) == ["last", *inputs]
        assert await jobs.result(await jobs.submit("late", after=["quick"])) == ["late", inputs[1]]


@pytest.mark.parametrize("state", ["failed", "cancelled", "expired"])
async def test_an_input_that_is_not_done_fails_the_chain_by_name(bus, jobs, topic, state):
    first = await jobs.submit(-1, job_id="first", ttl=0.001 if state == "expired" else None)
    third = await jobs.submit(1, after=[await jobs.submit(1, job_id="second", after=[first])])
    if state != "failed":
        await (jobs.cancel(first) if state == "cancelled" else reaches(jobs, first, state))
    async with workers(bus, topic, add_up):
        with pytest.raises(JobError, match="after job second, whose state is failed"):
            await jobs.result(third)
        await all_announced(bus, jobs)
    assert f"job first, whose state is {state}" in (await jobs.status("second")).error


async def test_an_unknown_input_is_refused(jobs):
    known = await jobs.submit(1)
    with pytest.raises(UnknownJob, match="'other'"):
        await jobs.submit(1, after=[*[known] * 150, "other"])
    with pytest.raises(UnknownJob):
        await jobs.submit(1, job_id="itself", after=["itself"])
    with pytest.raises(ArgumentTypeError, match="after must be a list"):
        await jobs.submit(1, after=known)
    assert len(await jobs.list()) == 1


async def test_an_input_is_kept_for_as_long_as_a_job_needs_it(bus, router, topic):
    jobs = JobQueue(topic, bus, keep_for=0.2)
    jobs.worker(router)(add_up)
    early = await jobs.submit(1)
    last = await jobs.submit(4, after=[await jobs.submit(2, delay=2), early])

    async def all_forgotten():
        return not await jobs.list()

    async with router:
        assert await jobs.result(last) == 7
        await until(all_forgotten)


async def test_a_retried_job_has_its_inputs_again(bus, jobs, topic):
    last = await jobs.submit(2, after=[await jobs.submit(1)])
    await jobs.cancel(last)
    async with workers(bus, topic, add_up):
        assert await jobs.result(await jobs.retry(last)) == 3


@pytest.mark.parametrize("bus", ["memory", "redis"], indirect=True)
async def test_a_fan_in_of_many(bus, jobs, topic):
    last = await jobs.submit(0, after=await jobs.submit_many([1] * 2500))
    async with workers(bus, topic, add_up, concurrency=100):
        assert await jobs.result(last) == 2500


async def test_a_burst_with_a_delay_becomes_one_job(bus, jobs, topic):
    async def work(note: Note, job: Job):
        return [each.text for each in (*job.superseded, note)]

    other = await jobs.submit(Note("other"), key="b", delay=600)
    notes = [Note(f"line\n{number}") for number in range(120)]
    ids = await jobs.submit_many(notes[:-1], key="a", supersede=True, delay=600)
    last = await jobs.submit(notes[-1], key="a", supersede=True)
    async with workers(bus, topic, work):
        assert await jobs.result(last) == [note.text for note in notes[-101:]]
    assert {(await jobs.status(each)).state for each in ids[::20]} == {"cancelled"}
    assert (await jobs.status(other)).state == "queued"
    with pytest.raises(ArgumentError, match="needs a key"):
        await jobs.submit(1, supersede=True)


async def test_a_running_job_is_superseded_and_cleans_up_before_the_next_starts(bus, jobs, topic):
    events = []

    async def work(name: str, job: Job):
        events.append((name, list(job.superseded)))
        try:
            await anyio.sleep(600 if name == "old" else 0)
        finally:
            with anyio.CancelScope(shield=True):
                await anyio.sleep(0.1)
            events.append((name, job.cancelled))

    async with workers(bus, topic, work, 2):
        await jobs.submit("old", key="k")
        await jobs.submit("behind", key="k")
        await until(lambda: events)
        await jobs.result(await jobs.submit("new", key="k", supersede=True))
    assert events == [("old", []), ("old", True), ("new", ["old", "behind"]), ("new", False)]


async def test_many_jobs_are_known_at_once_and_keep_their_order(bus, jobs, topic):
    ids = await jobs.submit_many(iter(range(1200)), owner="ann")
    ids.append(await jobs.submit(1200, owner="ann"))
    urgent = await jobs.submit_many([-1], priority=1)
    found = [await jobs.status(each) for each in (ids[-1], ids[700], *urgent)]
    assert [(s.request, s.position) for s in found] == [(1200, 1201), (700, 701), (-1, 0)]
    assert await jobs.submit_many([]) == []
    await jobs.pause_intake("repairs")
    with pytest.raises(IntakePaused):
        await jobs.submit_many(range(200))


async def test_cancel_all_takes_a_key_an_owner_both_or_all(bus, jobs, topic):
    await jobs.submit_many(range(600), owner="ann")
    for owner in ("ann", "bob", None):
        first = await jobs.submit(1, key="k", owner=owner)
        await jobs.submit(1, key="k", owner=owner, delay=600)
        await jobs.submit(1, owner=owner, after=[await jobs.submit(1, delay=600)])
    assert await jobs.cancel_all(key="k", owner="bob") == 2
    assert await jobs.cancel_all(owner="ann") == 603
    assert await jobs.cancel_all(key="k") == 2
    assert (await jobs.status(first)).state == "cancelled"
    await jobs.cancel_all()
    await all_ended(jobs)
    assert (await jobs.counts())["queued"] == 0


async def test_jobs_are_counted_and_listed_in_pages_and_queues_are_listed(bus, jobs, topic):
    ids = await jobs.submit_many(range(620), owner="ann")
    await jobs.cancel(ids[5])
    await jobs.submit("x" * 100_000, job_id="large", delay=600)
    assert [(s.id, s.request) for s in await jobs.list(limit=1)] == [("large", None)]
    assert len((await jobs.status("large")).request) == 100_000
    assert [status.id for status in await jobs.list("ann", limit=1000)] == ids[::-1]
    page = await jobs.list("ann", "queued", 3, before=ids[7])
    assert [status.request for status in page] == [6, 4, 3]
    counts = {"queued": 620, "running": 0, "done": 0, "failed": 0, "cancelled": 1, "expired": 0}
    assert (await jobs.counts(), await jobs.counts("ann")) == (counts, counts | {"queued": 619})
    assert topic in await queues(bus)


async def test_result_can_time_out_and_the_job_goes_on(bus, jobs, topic):
    job_id = await jobs.submit(1)
    for timeout in (0, 0.05):
        with pytest.raises(TimeoutError, match=job_id):
            await jobs.result(job_id, timeout)
    async with workers(bus, topic, add_up):
        await reaches(jobs, job_id, "done")
    assert await jobs.result(job_id, timeout=0) == 1
