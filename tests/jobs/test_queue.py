"""A job's life, on every place that can keep its state."""

from dataclasses import dataclass

import anyio
import pytest

from headrace import CloseTimeoutError, HeadraceError, Message, Reject, RetryLater, Router, consume
from headrace.jobs import IntakePaused, Job, JobError, JobQueue, UnknownJob
from headrace.middlewares import Filter, PoisonQueue, Timeout
from headrace.pubsub import from_url
from tests.jobs.workers import all_announced
from tests.support.databases import stored
from tests.support.waiting import drained, until

pytestmark = pytest.mark.anyio


@dataclass
class Request:
    pages: int


@dataclass
class Report:
    words: int


@pytest.fixture(params=["memory", "redis", "kafka", "sqlite", "postgres"])
async def bus(request):
    url = (
        "memory://"
        if request.param == "memory"
        else request.getfixturevalue(f"{request.param}_url")
    )
    options = {"create_topics": True} if request.param == "kafka" else {}
    async with from_url(url, **options) as bus:
        bus.state_url = request.getfixturevalue("redis_url") if request.param == "kafka" else None
        yield bus


without_kafka = pytest.mark.parametrize(
    "bus", ["memory", "redis", "sqlite", "postgres"], indirect=True
)


@pytest.fixture
async def jobs(bus, topic):
    async with JobQueue(topic, bus, store=bus.state_url) as jobs:
        yield jobs


@pytest.fixture
def router(bus):
    return Router("test", bus, close_pubsubs=False)


async def first_of(bus, topic):
    async with consume(bus, topic, start="earliest") as messages:
        return await anext(messages)


async def reaches(jobs, job_id, state):
    async def there():
        return (await jobs.status(job_id)).state == state

    await until(there)


async def test_a_job_runs_and_its_result_is_decoded_and_announced(bus, jobs, router, topic):
    @jobs.worker(router)
    async def build(request: Request, job: Job) -> Report:
        return Report(request.pages * 300 * job.attempt)

    async with router:
        job_id = await jobs.submit(Request(2))
        assert await jobs.result(job_id) == Report(600)
        ending = (await first_of(bus, f"{topic}.finished")).json()
    assert ending == {"job_id": job_id, "state": "done", "attempts": 1, "error": None}
    async with JobQueue(topic, bus, store=bus.state_url) as elsewhere:
        status = await elsewhere.status(job_id)
    assert (status.result, status.position, status.eta) == ({"words": 600}, None, None)


async def test_a_burst_queues_up_and_the_workers_set_the_pace(jobs, router):
    finish = anyio.Event()

    @jobs.worker(router, concurrency=3)
    async def work(number: int):
        await finish.wait()
        return number

    ids = [await jobs.submit(number) for number in range(20)]
    statuses = [await jobs.status(job_id) for job_id in ids]
    assert [(s.state, s.position, s.eta) for s in statuses] == [
        ("queued", n, None) for n in range(20)
    ]

    async def three_run():
        stats = await jobs.stats()
        return (stats.running, stats.queued) == (3, 17)

    async with router:
        await until(three_run)
        finish.set()
        assert [await jobs.result(job_id) for job_id in ids] == list(range(20))


async def test_submitting_an_id_again_runs_it_once(bus, jobs, router, topic):
    calls = []

    @jobs.worker(router)
    async def work(request: str):
        calls.append(request)
        await anyio.sleep(0.05)

    async with anyio.create_task_group() as tasks:
        for _ in range(5):
            tasks.start_soon(lambda: jobs.submit("first", job_id="same"))
    async with router:
        await jobs.result("same")
        assert await jobs.submit("second", job_id="same") == "same"
        await all_announced(bus, jobs)
    assert calls == ["first"]


async def test_a_hopeless_job_gets_its_attempts_and_goes_to_the_failed_topic(
    bus, jobs, router, topic
):
    attempts = []

    @jobs.worker(router, max_attempts=2)
    def work(request: Request, job: Job):
        attempts.append(job.attempt)
        raise ValueError("no luck")

    async with router:
        job_id = await jobs.submit(Request(1))
        with pytest.raises(JobError, match="failed: ValueError: no luck"):
            await jobs.result(job_id)
        failed = await first_of(bus, f"{topic}.failed")
    assert (attempts, failed.json(Request)) == ([1, 2], Request(1))
    assert failed.metadata == {"job_id": job_id, "attempts": "2", "error": "ValueError: no luck"}


async def test_a_cancel_from_elsewhere_interrupts_a_running_job(bus, jobs, router, topic):
    interrupted = anyio.Event()

    @jobs.worker(router)
    async def work(request):
        try:
            await anyio.sleep_forever()
        finally:
            interrupted.set()

    async with router, JobQueue(topic, bus, store=bus.state_url) as elsewhere:
        await reaches(jobs, job_id := await jobs.submit(None), "running")
        await anyio.wait_all_tasks_blocked()
        assert (await elsewhere.cancel(job_id), await elsewhere.cancel(job_id)) == (True, False)
        await interrupted.wait()
        assert (await first_of(bus, f"{topic}.finished")).json()["state"] == "cancelled"


@without_kafka
@pytest.mark.parametrize(
    ("request_", "error"), [("reject", "no"), ("object", "cannot be stored"), (5, "not JSON for")]
)
async def test_what_no_retry_can_help_fails_at_once(jobs, router, request_, error):
    @jobs.worker(router, max_attempts=10)
    async def work(request: str):
        if request == "reject":
            raise Reject("no")
        return object()

    async with router:
        with pytest.raises(JobError, match=error) as caught:
            await jobs.result(await jobs.submit(request_))
    assert caught.value.status.attempts == 1


@without_kafka
async def test_retry_later_spends_no_attempt(jobs, router):
    calls = []

    @jobs.worker(router, max_attempts=1)
    async def work(request, job: Job):
        calls.append(job.attempt)
        if len(calls) < 3:
            raise RetryLater(0)

    async with router:
        await jobs.result(await jobs.submit(None))
    assert calls == [1, 1, 1]


@without_kafka
@pytest.mark.parametrize(
    ("middleware", "error"),
    [
        (Timeout(0.3), "timed out"),
        (PoisonQueue("poison", max_attempts=1), "poisoned"),
        (Filter(lambda _: False), "without letting it run"),
    ],
)
async def test_a_job_that_middleware_cuts_off_still_ends(
    bus, jobs, router, topic, middleware, error
):
    @jobs.worker(router, max_attempts=2)
    async def work(request):
        await anyio.sleep(600 if isinstance(middleware, Timeout) else 0)
        raise ValueError("poisoned")

    router.add_middleware(middleware)
    async with router:
        with pytest.raises(JobError, match=error):
            await jobs.result(await jobs.submit(None))
        assert error in (await first_of(bus, f"{topic}.failed")).metadata["error"]


@without_kafka
async def test_a_cancelled_or_expired_job_is_never_started(bus, jobs, router, topic):
    calls = []
    jobs.worker(router)(calls.append)
    cancelled, unseen = await jobs.submit(1), await jobs.submit(2, ttl=0.01)
    watched, kept = await jobs.submit(3, ttl=0.2), await jobs.submit(4, ttl=2**63)
    await jobs.cancel(cancelled)
    assert [status.state async for status in jobs.watch(watched)][-1] == "expired"
    async with router:
        await all_announced(bus, jobs)
    states = [(await jobs.status(job_id)).state for job_id in (cancelled, unseen, watched, kept)]
    assert (states, calls) == (["cancelled", "expired", "expired", "done"], [4])


@without_kafka
async def test_a_shutdown_is_not_a_cancel(bus, jobs, router):
    @jobs.worker(router, max_attempts=1)
    async def hang(request):
        await anyio.sleep_forever()

    job_id = await jobs.submit(None)
    with pytest.raises(CloseTimeoutError):  # noqa: PT012
        async with router:
            await reaches(jobs, job_id, "running")
            await router.close(timeout=0)
    status = await jobs.status(job_id)
    assert (status.state, status.attempts, status.position) == ("queued", 0, 0)
    jobs.worker(again := Router("another name", bus, close_pubsubs=False))(lambda _: "finished")
    async with again:
        assert await jobs.result(job_id) == "finished"


@without_kafka
async def test_watch_follows_the_position_and_each_stage(jobs, router):
    steps, seen = anyio.Semaphore(0), []

    @jobs.worker(router, concurrency=1)
    async def work(stages: list[str], job: Job):
        await steps.acquire()
        for stage in stages:
            await job.progress(stage)
            await steps.acquire()

    async with router:
        await reaches(jobs, await jobs.submit([]), "running")
        await jobs.submit([])
        async for status in jobs.watch(await jobs.submit(["reading", "пишу"])):
            seen.append((status.state, status.position, status.stage))
            steps.release()
    assert seen == [
        ("queued", 1, None),
        ("queued", 0, None),
        ("running", None, None),
        ("running", None, "reading"),
        ("running", None, "пишу"),
        ("done", None, "пишу"),
    ]


@without_kafka
async def test_the_estimate_and_the_stats_come_from_recent_work(jobs, router):
    assert (await jobs.stats()).failed_share is None

    @jobs.worker(router, concurrency=1, max_attempts=2)
    async def work(number: int):
        await anyio.sleep(0.05)
        return 1 / number

    async with router:
        for number in range(4):
            async for _ in jobs.watch(await jobs.submit(number)):
                pass
    stats = await jobs.stats()
    assert (stats.queued, stats.running, stats.failed_share) == (0, 0, 0.25)
    assert (stats.retries_per_job, stats.waiting_time >= 0) == (0.25, True)
    etas = [(await jobs.status(await jobs.submit(1))).eta for _ in range(11)]
    assert etas[0] >= 0.045
    assert etas[10] == pytest.approx(11 * etas[0])


@without_kafka
async def test_intake_is_paused_for_every_process(bus, jobs, topic):
    await jobs.submit(None, job_id="known")
    await JobQueue(topic, bus).pause_intake("the provider is down")
    with pytest.raises(IntakePaused, match="provider is down"):
        await jobs.submit(None)
    assert await jobs.submit(None, job_id="known") == "known"
    assert (await jobs.stats()).paused == "the provider is down"
    await jobs.resume_intake()
    await jobs.submit(None)
    assert (await jobs.stats()).queued == 2


@without_kafka
async def test_a_job_is_forgotten_keep_for_after_a_worker_has_seen_its_end(bus, router, topic):
    jobs, calls = JobQueue(topic, bus, keep_for=0.3), []
    cancelled, _, done = await jobs.submit(1), await jobs.submit(2, ttl=0.1), await jobs.submit(3)
    await jobs.cancel(cancelled)
    await anyio.sleep(0.4)
    assert ((await jobs.status(done)).position, (await jobs.stats()).queued) == (0, 1)
    jobs.worker(router)(calls.append)
    async with router:
        await until(lambda: calls)
        await all_announced(bus, jobs)
    assert calls == [3]
    await anyio.sleep(0.4)
    for call, job_id in [(jobs.status, cancelled), (jobs.result, done), (jobs.cancel, done)]:
        with pytest.raises(UnknownJob, match="keep_for"):
            await call(job_id)


@without_kafka
async def test_a_message_published_straight_to_the_topic_is_a_job(bus, jobs, router, topic):
    jobs.worker(router)(lambda request: request + 1)
    await bus.publish(topic, Message("1", uuid="foreign"))
    async with router:
        await drained(bus, topic, f"{topic}.workers")
        assert await jobs.result("foreign") == 2


@without_kafka
async def test_a_cancel_that_races_the_finish_leaves_one_final_state(bus, jobs, router, topic):
    @jobs.worker(router, concurrency=50)
    async def work(number: int):
        await anyio.sleep(0.005)

    expected = {}

    async def race(number):
        job_id = await jobs.submit(number)
        await anyio.sleep(number / 2000)
        expected[job_id] = "cancelled" if await jobs.cancel(job_id) else "done"

    async with router:
        async with anyio.create_task_group() as tasks:
            for number in range(200):
                tasks.start_soon(race, number)
        await all_announced(bus, jobs)
    assert {job_id: (await jobs.status(job_id)).state for job_id in expected} == expected
    endings = [message.json() for message in await stored(bus, f"{topic}.finished")]
    assert sorted((e["job_id"], e["state"]) for e in endings) == sorted(expected.items())


@pytest.mark.parametrize("bus", ["memory"], indirect=True)
async def test_wrong_arguments_say_what_to_change(jobs, router):
    async def two(request, job): ...

    with pytest.raises(HeadraceError, match="store="):
        JobQueue("q", from_url("kafka://127.0.0.1:9092"))
    with pytest.raises(HeadraceError, match=r"@jobs\.worker\(router\)"):
        jobs.worker(two)
    with pytest.raises(HeadraceError, match="annotate it as Job"):
        jobs.worker(router)(two)
    for options in ({"job_id": 5}, {"job_id": "a\nb"}, {"ttl": 0}, {"key": 5}):
        with pytest.raises(HeadraceError, match=next(iter(options))):
            await jobs.submit(None, **options)
    assert (await jobs.stats()).queued == 0
