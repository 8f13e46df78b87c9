"""The page's guards and its paging, over HTTP."""

import html
import re

import anyio
import httpx
import pytest

from headrace import Message, Reject, Router
from headrace.admin import Admin
from headrace.admin._web.actions import ACTIONS
from headrace.admin._web.pages import PAGES
from headrace.jobs import JobQueue
from headrace.pubsub.memory import MemoryPubSub
from tests.admin.scenes import entry, service, unresolved
from tests.jobs.workers import reaches
from tests.support.waiting import until

pytestmark = pytest.mark.anyio

SAME_SITE = {"sec-fetch-site": "same-origin"}
on_sqlite = pytest.mark.parametrize("url", ["sqlite"], indirect=True)


def client(admin, access="write"):
    async def authorize(_):
        return access

    transport = httpx.ASGITransport(admin.app(authorize=authorize))
    return httpx.AsyncClient(transport=transport, base_url="http://page.test")


async def settled(browser, address) -> str:
    async def whole():
        return 'class="busy"' not in (text := (await browser.get(address)).text) and text

    return await until(whole)


def target(text, label) -> str | None:
    found = re.search(rf'href="([^"]*)">{label}<', text)
    return found and html.unescape(found[1])[1:]


def test_there_is_no_default_for_authorize():
    with pytest.raises(TypeError, match="authorize"):
        Admin(MemoryPubSub()).app()
    with pytest.raises(TypeError, match="authorize"):
        Admin(MemoryPubSub()).app(authorize=None)


@pytest.mark.parametrize("access", [None, True, "admin"])
async def test_only_read_and_write_let_anyone_in(access):
    browser = client(Admin(MemoryPubSub()), access)
    for path in [*PAGES, "page.css", *(f"ask-{name}" for name in ACTIONS)]:
        assert (await browser.get(f"/{path}")).status_code == 403


async def test_a_reader_is_shown_no_action_and_refused_every_one():
    await (bus := MemoryPubSub()).publish("dead", entry())
    browser = client(admin := Admin(bus), "read")
    assert "Requeue" not in await settled(browser, "/entries?topic=dead")
    for name in ACTIONS:
        for stage in ("ask", "do"):
            response = await browser.post(f"/{stage}-{name}?topic=dead&all=1", headers=SAME_SITE)
            assert response.status_code == 403
    assert len(await unresolved(admin, "dead")) == 1


@pytest.mark.parametrize(
    ("headers", "is_allowed"),
    [
        ({}, False),
        ({"sec-fetch-site": "cross-site", "origin": "http://page.test"}, False),
        ({"sec-fetch-site": "same-site"}, False),
        ({"origin": "http://other.test"}, False),
        ({"origin": "null"}, False),
        ({"origin": "http://page.test"}, True),
    ],
)
async def test_only_the_page_itself_may_write(headers, is_allowed):
    await (bus := MemoryPubSub()).publish("dead", entry())
    browser = client(admin := Admin(bus))
    await settled(browser, "/poison")
    assert (await browser.get("/do-drop?topic=dead&all=1")).status_code == 405
    response = await browser.post("/do-drop?topic=dead&all=1", headers=headers)
    assert response.status_code == (303 if is_allowed else 403)
    assert "default-src 'none'" in response.headers["content-security-policy"]
    assert len(await unresolved(admin, "dead")) == (not is_allowed)


async def test_no_page_shows_a_password():
    secret, bus = "redis://ada:hunter2@db", MemoryPubSub()
    payload = f'{{"padding": "{"x" * 90}", "url": "{secret}"}}'
    await bus.publish("dead", entry(payload, reason=secret, key=secret))
    await bus.publish("dead", Message(payload, delay=60, timer=secret))
    browser = client(Admin(bus))
    shown = await settled(browser, "/entries?topic=dead")
    address = target(shown, r"\d{4}-[^<]*")
    pages = ["/", "/poison", "/topic?topic=dead", "/delayed?topic=dead", address]
    for text in [shown, *[await settled(browser, each) for each in pages]]:
        assert "redis://ada:***@db" in text
        assert "hunter" not in text
    refusal = await browser.get(address.replace("/entry", "/ask-edit"))
    assert (refusal.status_code, "hunter" in refusal.text) == (400, False)


async def test_a_confirmed_drop_spares_what_was_poisoned_since(bus, admin):
    await bus.publish("dead", *(entry(reason=f"no order {n}") for n in range(3)), entry())
    browser = client(admin)
    question = (await browser.get(target(await settled(browser, "/poison"), "Drop"))).text
    assert "Drop 3 messages?" in question
    await anyio.sleep(0.01)
    await bus.publish("dead", entry(reason="no order 4"))
    action = html.unescape(re.search(r'action="\.([^"]*)"', question)[1])
    await browser.post(action, headers=SAME_SITE)
    left = [each.fact("reason") for each in await unresolved(admin, "dead")]
    assert left == ["Error", "no order 4"]
    assert "All 2 entries" in await settled(browser, "/poison")


async def test_paging_back_shows_each_message_once_through_bursts(bus, admin):
    await bus.publish("t", *(Message("old") for _ in range(3000)))
    for first in range(0, 160, 80):
        await bus.publish(
            "t", *(Message(f"m{n}", key=str(n % 2)) for n in range(first, first + 80))
        )
    browser = client(admin)
    for address, wanted in [("", range(159, -1, -1)), ("&key=1", range(159, 0, -2))]:
        seen, address = [], f"/topic?topic=t{address}"
        for _ in range(4):
            text = address and await settled(browser, address)
            seen += re.findall(r"<code>m(\d+)<", text or "")
            address = text and target(text, "Older")
        assert list(map(int, seen)) == list(wanted)


@on_sqlite
async def test_a_key_that_is_not_text_can_be_acted_on(bus, admin):
    async with service(bus, broken := {"1"}, handled := []):
        await bus.publish("orders", Message("1", key="\udcff\n+ %"))
        await until(admin.stuck)
        browser = client(admin)
        action = re.search(r'action="\.([^"]*)"', (await browser.get("/stuck")).text)[1]
        broken.clear()
        await browser.post(html.unescape(action), headers=SAME_SITE)
        await until(lambda: handled)


@on_sqlite
async def test_a_message_without_a_key_is_not_taken_for_the_key_named_as_its_position(bus, admin):
    async def both():
        return len(await admin.stuck()) == 2

    async with service(bus, broken := {"bare", "keyed"}, handled := []):
        await bus.publish("orders", Message("bare"), Message("keyed", key="1"))
        await until(both)
        broken.clear()
        address = "/do-retry-stuck?topic=orders&group=shop.h&position=1"
        await client(admin).post(address, headers=SAME_SITE)
        await until(lambda: handled == ["bare"])


@on_sqlite
@pytest.mark.parametrize(
    ("address", "status", "words"),
    [
        ("/topic", 400, "no topic was given"),
        ("/topic?topic=typo", 404, "there is no topic"),
        ("/topic?topic=t&since=soon", 400, "is no time"),
        ("/topic?topic=t&skip=-1", 400, "whole number"),
        ("/entry?topic=t&id=1&at=99999999999999", 404, "has no entry"),
        ("/queue?queue=q&state=odd", 400, "state must be"),
        ("/job?queue=q&id=1", 404, "has no job"),
        ("/entries?topic=typo", 404, "there is no poison topic"),
        ("/ask-drop?topic=t", 400, "no entry is selected"),
    ],
)
async def test_a_bad_address_gets_a_reason(bus, admin, address, status, words):
    await bus.publish("t", Message())
    await settled(browser := client(admin), "/")
    response = await browser.get(address)
    assert (response.status_code, words in response.text) == (status, True)


async def test_a_slow_backend_still_gets_to_the_end_of_a_count_and_a_search(monkeypatch):
    class Slow(MemoryPubSub):
        async def history(self, *args, **options):
            await anyio.sleep(0.01)
            async for batch in super().history(*args, **options):
                yield batch

        async def topics(self):
            await anyio.sleep(0.01)
            return await super().topics()

    monkeypatch.setattr("headrace.admin._web.watch._PATIENCE", 0.001)
    await (bus := Slow()).publish("dead", entry("found"))
    browser = client(Admin(bus))
    assert "All 1 entry" in await settled(browser, "/poison")
    assert "Drop 1 message?" in (await browser.get("/ask-drop?topic=dead&all=1")).text
    assert "<code>found<" in await settled(browser, "/topic?topic=dead")


async def test_what_a_backend_cannot_do_is_said():
    class Plain:
        def subscribe(self, topic, *, group=None, start=None): ...

    browser = client(Admin(Plain()))
    for address in ("/", "/stuck", "/poison", "/jobs", "/replicas", "/delayed?topic=t"):
        assert "This backend cannot do that" in (await browser.get(address)).text


@on_sqlite
async def test_a_backlog_that_grows_is_on_the_first_screen(bus, admin, monkeypatch):
    monkeypatch.setattr("headrace.admin._web.watch._READING_INTERVAL", 0)
    browser = client(admin)
    async with bus.subscribe("t", group="g"):
        for _ in range(4):
            await bus.publish("t", Message())
            text = (await browser.get("/")).text
    assert "g is falling further behind on t" in text


@pytest.mark.parametrize("name", ["Authorization", "password", "x-api-key"])
async def test_metadata_that_is_named_as_a_secret_is_masked(name):
    (message := entry()).metadata |= {name: "hunter2 hunter3", "colour": "teal"}
    await (bus := MemoryPubSub()).publish("dead", message)
    browser = client(Admin(bus))
    address = target(await settled(browser, "/entries?topic=dead"), r"\d{4}-[^<]*")
    for text in [await settled(browser, each) for each in ("/topic?topic=dead", address)]:
        assert ("teal" in text, "hunter" in text) == (True, False)


async def test_an_old_pending_message_shows_where_stuck_keys_cannot_be_listed(monkeypatch):
    class NoStuckKeys(MemoryPubSub):
        stuck = None

    monkeypatch.setattr("headrace.admin._web.problems._OLD_BACKLOG", 0)
    async with (bus := NoStuckKeys()).subscribe("t", group="g") as subscription:
        await bus.publish("t", Message())
        await subscription.fetch(1)
        assert "g has an unfinished message" in await settled(client(Admin(bus)), "/")


async def test_all_is_well_only_if_every_kind_of_problem_was_looked_for():
    class NoHistory(MemoryPubSub):
        history = None

    assert "All is well" in await settled(client(Admin(MemoryPubSub())), "/")
    text = await settled(client(Admin(NoHistory())), "/")
    assert "Poison not checked: NoHistory cannot read" in text
    assert "All is well" not in text


async def test_pages_answer_while_a_queue_is_slow_to_count(monkeypatch):
    async def counts(*args):
        await is_filed.wait()
        return await usual(*args)

    usual, is_filed = JobQueue.counts, anyio.Event()
    await JobQueue("reports", bus := MemoryPubSub()).submit(None)
    monkeypatch.setattr(JobQueue, "counts", counts)
    browser = client(Admin(bus))
    for address in ("/", "/jobs", "/queue?queue=reports"):
        text = (await browser.get(address)).text
        assert ('class="busy"' in text, "All is well" in text) == (True, False)
    is_filed.set()
    assert "reports" in await settled(browser, "/jobs")


async def test_retry_all_counts_what_is_outstanding_and_passes_a_job_that_is_gone(monkeypatch):
    router, queue = Router("jobs", bus := MemoryPubSub()), JobQueue("q", bus)

    @queue.worker(router)
    async def work(request):
        raise Reject("no")

    async def retry(self, job_id):
        return await usual(self, "forgotten" if job_id == "b" else job_id)

    usual, browser = JobQueue.retry, client(admin := Admin(bus))
    async with router:
        for job_id in "abc":
            await reaches(queue, await queue.submit(None, job_id=job_id), "failed")
        router.handlers["q"].pause()
        await admin.retries(queue).retry("a")
        assert "Retry 2 failed jobs?" in (await browser.get("/ask-retry-jobs?queue=q")).text

        await queue.pause_intake("repairs")
        refusal = await browser.post("/do-retry-jobs?queue=q", headers=SAME_SITE)
        assert (refusal.status_code, "repairs" in refusal.text) == (400, True)
        await queue.resume_intake()

        monkeypatch.setattr(JobQueue, "retry", retry)
        await browser.post("/do-retry-jobs?queue=q", headers=SAME_SITE)
        assert "Retried 1 job. Left 1: " in (await browser.get("/replicas")).text
