"""Every action, in Chromium, with markup in every name, key, payload and error."""

import anyio
import pytest
from playwright.async_api import expect

from headrace import Message, Reject, Router, step
from headrace.admin import Admin, Choice
from headrace.jobs import Job, JobQueue
from headrace.middlewares import PoisonQueue
from headrace.pubsub import from_url
from headrace.pubsub.memory import MemoryPubSub
from tests.admin.scenes import MARKUP, entry, service, unresolved
from tests.jobs.workers import reaches
from tests.support.waiting import until

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

expect.set_options(timeout=30_000)

TOPIC, NAME, POISON, QUEUE = (f"{name} {MARKUP}" for name in ("t", "r", "p", "q"))


class Operator:
    def __init__(self, page):
        self.page = page

    async def sees(self, *texts):
        for text in texts:
            await expect(self.page.locator("body")).to_contain_text(text)
        assert await self.page.locator("#x, main script").count() == 0

    async def presses(self, *names):
        """By keyboard."""
        for name in names:
            link, button = (
                self.page.get_by_role(r, name=name, exact=True) for r in ("link", "button")
            )
            await self.follows(link.or_(button))

    async def follows(self, control):
        async with self.page.expect_navigation():
            await control.first.press("Enter")

    async def opens_first_row(self):
        await self.follows(self.page.locator("tbody th a"))


async def test_an_operator_finds_and_fixes_everything(page, bus, admin, serve):
    async with serve(admin) as address:
        await page.goto(address)
        for scene in (stuck_keys, messages, poison, jobs):
            await scene(Operator(page), bus, admin)


async def stuck_keys(operator, bus, admin):
    broken, handled = {MARKUP, "2"}, []
    async with service(bus, broken, handled, NAME, TOPIC) as router:
        await bus.publish(TOPIC, *(Message(text, key=MARKUP) for text in (MARKUP, "2", "3")))
        await operator.sees(f"1 key stuck in {NAME}.h")  # with no reload
        await operator.presses("Stuck")
        await operator.sees(f"ValueError: no {MARKUP}")
        broken.remove(MARKUP)
        await operator.presses("Retry now")
        await operator.sees("is due now", "ValueError: no 2")
        await operator.follows(operator.page.locator("main").get_by_role("link", name="Poison"))
        await operator.sees("Poison 1 message?")
        await operator.presses("Poison it")
        await operator.sees("Poisoned 1 message", "Nothing is stuck")
        await until(lambda: handled == [MARKUP, "3"])

        await operator.presses("Replicas", "Pause group", "Pause")
        await until(lambda: router.handlers["h"].state == "paused")
        await operator.sees(f"paused {NAME}.h")
        await operator.presses("Resume")
        await until(lambda: router.handlers["h"].state == "running")
    await admin.poison(f"{TOPIC}.poison").drop(Choice())


async def messages(operator, bus, admin):
    page, fields = operator.page, {"key": MARKUP, "metadata": {MARKUP: MARKUP}}
    await bus.publish(TOPIC, Message.of({"a": [MARKUP]}, uuid=MARKUP, **fields))
    await bus.publish(TOPIC, Message(MARKUP, delay=600, timer=MARKUP), Message(delay=700, **fields))
    await operator.presses("Topics", TOPIC)
    await page.get_by_label("Uuid").fill(MARKUP)
    await operator.presses("Search")
    await page.locator("summary").press("Enter")
    assert (await page.locator("pre").inner_text()).startswith('{\n  "a": [\n    "<i id=x>')
    await operator.presses("Delayed messages")
    for _ in range(2):
        await operator.presses("Cancel")
        await operator.sees("Cancel 1 delayed message?")
        await operator.presses("Cancel it")
    await operator.sees("Cancelled 1 delayed message", "Nothing is delayed")
    assert await bus.count_delayed(TOPIC) == 0


async def poison(operator, bus, admin):
    page, texts = operator.page, [f"{MARKUP} {n}" for n in range(6)]
    broken, handled, middlewares = set(texts), [], [PoisonQueue(POISON, max_attempts=1)]
    async with service(bus, broken, handled, NAME, "bad", middlewares=middlewares):
        await bus.publish("bad", *(Message(text, key=MARKUP, uuid=text) for text in texts))
        await operator.presses("Overview")
        await operator.sees(f"6 poisoned messages in {POISON}")
        broken.clear()

        async def opens_the_reason():
            await operator.presses("Poison")
            await operator.opens_first_row()
            await operator.sees("Traceback (most recent call last)")

        await opens_the_reason()
        await operator.opens_first_row()
        await operator.presses("Edit and requeue")
        await expect(page.get_by_label("Payload")).to_have_value(texts[5])
        await page.get_by_label("Payload").fill(f"é\n{MARKUP}")
        await operator.presses("Requeue")
        await until(lambda: handled == [f"é\n{MARKUP}"])

        await opens_the_reason()
        for number in (0, 1):
            await page.get_by_role("checkbox").nth(number).press("Space")
        await operator.presses("Drop selected")
        await operator.sees("Drop 2 messages?")
        assert len(await unresolved(admin, POISON)) == 5
        await operator.presses("Drop")
        await operator.sees("Dropped 2 messages")

        await opens_the_reason()
        await operator.presses("Requeue all")
        await operator.sees("Requeue 3 messages?")
        await operator.presses("Requeue")
        await operator.sees("Requeued 3 messages", "No poison")
        await until(lambda: handled[1:] == texts[:3])


async def jobs(operator, bus, admin):
    router, queue, broken = Router("jobs", bus, close_pubsubs=False), JobQueue(QUEUE, bus), [True]

    async def fetch() -> str:
        return f"step {MARKUP}"

    @queue.worker(router)
    async def work(request, job: Job):
        await step(MARKUP, fetch)
        if broken and request:
            raise Reject(MARKUP)
        return f"result {MARKUP}"

    async with router:
        first = await queue.submit(None)
        failed = await queue.submit(MARKUP, owner=MARKUP, key=MARKUP, after=[first])
        other = await queue.submit(MARKUP)
        for job_id in (failed, other):
            await reaches(queue, job_id, "failed")
        await operator.presses("Overview")
        await operator.sees(f"2 jobs failed in {QUEUE}")
        broken.clear()
        await operator.presses("Jobs", QUEUE, "Failed 2")
        await operator.page.get_by_label("Owner").fill(MARKUP)
        await operator.presses("Filter", failed)
        await operator.sees(f"Reject: {MARKUP}", first, "Steps", "step <i id=x>")
        await operator.presses("Retry", "Retry")
        await operator.opens_first_row()
        await operator.sees("result <i id=x>")
        await operator.presses(QUEUE, "Retry all failed", "Retry")
        await operator.sees("Retried 1 job.")

        waiting = await queue.submit(None, delay=600)
        await operator.presses("Jobs", QUEUE, waiting, "Cancel", "Cancel it")
        assert (await queue.status(waiting)).state == "cancelled"
        await operator.presses(QUEUE, "Pause intake")
        await operator.page.get_by_label("Reason").fill(MARKUP)
        await operator.presses("Pause")
        await operator.sees(f"It takes no new jobs: {MARKUP}")
        await operator.presses("Resume intake", "Overview")
        await operator.sees("All is well")


async def test_the_page_says_that_its_broker_is_down_and_comes_back_with_it(page, own_redis, serve):
    operator = Operator(page)
    async with from_url(own_redis.url) as bus, serve(Admin(bus)) as address:
        await page.goto(address)
        await operator.sees("All is well")
        own_redis.kill()
        await operator.sees("The broker does not answer")
        await anyio.to_thread.run_sync(own_redis.start)
        await operator.sees("All is well")


async def test_a_double_click_requeues_once(page, serve):
    class Slow(MemoryPubSub):
        async def publish(self, topic, *messages):
            if topic == "orders":
                sent.extend(messages)
                await anyio.sleep(1)
            await super().publish(topic, *messages)

    sent, bus = [], Slow()
    await bus.publish("dead", entry())
    async with bus.subscribe("orders", group="shop.h"), serve(Admin(bus)) as address:
        await page.goto(f"{address}poison")
        await Operator(page).presses("Requeue")
        twice = "button => { button.click(); setTimeout(() => button.click(), 200) }"
        await page.get_by_role("button").evaluate(twice)
        await Operator(page).sees("Requeued 1 message")
    assert len(sent) == 1
