"""`replicas`, `pause`, `delayed`, `ui`, and the flags that fix things."""

import json
import signal

import httpx
import pytest

from headrace import Message, Reject, Router, _fleet
from headrace.cli._text import json_line
from headrace.jobs import JobQueue
from headrace.middlewares import PoisonQueue
from tests.admin.scenes import service
from tests.cli.topics import stored
from tests.jobs.workers import reaches
from tests.support.waiting import drained, until

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("url", ["sqlite"], indirect=True)]


@pytest.fixture(autouse=True)
def quick_reports(monkeypatch):
    monkeypatch.setattr(_fleet, "_INTERVAL", 0.05)


async def test_a_group_is_paused_and_its_stuck_key_poisoned(headrace, url, bus):
    async with service(bus, {"1"}, handled := []) as router:
        await bus.publish("orders", Message("1", key="ada"), Message("2", key="ada"))
        await until(lambda: bus.stuck("orders", "shop.h"))
        assert "orders  shop.h  ada" in (await headrace("stuck", url).ended()).out
        await headrace("stuck", url, "orders", "--poison", "ada").ended()
        await until(lambda: handled == ["2"])
        assert [message.payload for message in await stored(bus, "orders.poison")] == [b"1"]

        await headrace("pause", url, "--group", "shop.h").ended()
        await until(lambda: router.handlers["h"].state == "paused")
        assert "1 replica. Paused: shop.h." in (await headrace("replicas", url).ended()).out
        await headrace("resume", url, "--group", "shop.h").ended()
        await until(lambda: router.handlers["h"].state == "running")


async def test_delayed_messages_are_listed_through_a_codec_and_cancelled(
    headrace, url, bus, tmp_path
):
    (tmp_path / "formats.py").write_text(
        "class Bytes:\n    async def decode(self, message, type, topic):\n"
        "        return list(message.payload)"
    )
    await bus.publish("t", Message(b"\xff", uuid="u", delay=900), Message(timer="x", delay=600))
    listing = await headrace(
        "delayed", "list", url, "t", "--codec", "formats:Bytes", "--json"
    ).ended()
    assert [(row["timer"], row["decoded"]) for row in listing.objects] == [("x", []), (None, [255])]
    command = headrace("delayed", "cancel", url, "t", "u", "typo", "--timer", "x")
    assert "'typo' is not delayed" in await command.refused(1)
    assert (command.out, await bus.count_delayed("t")) == ("Cancelled 2 messages.\n", 0)


async def test_an_entry_is_found_by_its_reason_and_requeued_repaired(headrace, url, bus, tmp_path):
    (tmp_path / "fixed").write_bytes(b"cake")
    middlewares = [PoisonQueue("dead", max_attempts=1)]
    async with service(bus, {"tea", "milk"}, handled := [], middlewares=middlewares):
        await bus.publish("orders", Message("milk"), Message("tea"))
        await until(lambda: bus.written("dead"))
        await drained(bus, "orders", "shop.h")
        [row] = (
            await headrace("poison", "list", url, "dead", "--reason", "tea", "--json").ended()
        ).objects
        assert row["traceback"].endswith("ValueError: no tea")
        assert (row["position"], row["metadata"]) == ("2", {})
        requeue = ("poison", "requeue", url, "dead", "--payload", "fixed")
        assert "give one ID" in await headrace(*requeue, "--all").refused(2)
        await headrace(*requeue, row["id"]).ended()
        await until(lambda: handled == ["cake"])


async def test_retrying_all_twice_submits_each_job_once(headrace, url, bus):
    router, queue = Router("test", bus, close_pubsubs=False), JobQueue("q", bus)

    @queue.worker(router)
    async def work(request):
        raise Reject("no")

    async with router:
        for job_id in await queue.submit_many(range(3)):
            await reaches(queue, job_id, "failed")
    for count in (3, 0):
        command = await headrace("jobs", "retry", url, "q", "--all").ended()
        assert command.out.endswith(f"Retried {count} jobs.\n")
    _, row = (await headrace("jobs", "stats", url).ended()).out.splitlines()
    assert row.split()[:5] == ["q", "3", "0", "0", "3"]


async def test_the_page_opens_only_by_its_link_and_under_its_own_name(headrace, url, bus):
    await bus.publish("t", Message())
    command = headrace("ui", url, "--port", 0, "--read-only")
    await command.said("/\n")
    link = httpx.URL(command.out.strip())
    assert link.host == "127.0.0.1"
    async with httpx.AsyncClient(trust_env=False, timeout=60) as browser:
        assert "read-only" in (await browser.get(link)).text
        for path in ("/", "/topics", "/wrong/", "/wrong/topics"):
            assert (await browser.get(link.join(path), follow_redirects=True)).status_code in (
                403,
                404,
            )
        for host, status in [
            ("other.test", 403),
            ("127.0.0.1.other.test", 403),
            ("localhost", 200),
        ]:
            response = await browser.get(link, headers={"host": f"{host}:{link.port}"})
            assert response.status_code == status
    assert "see --port" in await headrace("ui", url, "--port", link.port).refused(1)
    command.process.send_signal(signal.SIGINT)
    assert (await command.ended(130)).err.strip() == ""


def test_json_is_ascii_and_keeps_any_text(url):
    value = {"a\udcff": ['é😀\x7f\x1b"\\', {"b": "x\udc80\n"}], "n": 1.5}
    assert (line := json_line(value)).isascii()
    assert line.isprintable()
    assert json.loads(line) == value
