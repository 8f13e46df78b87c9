import pytest

pytestmark = pytest.mark.anyio

APP = """
from headrace import Router
from headrace.middlewares import PoisonQueue
from headrace.pubsub import from_url

print("importing")
router = Router("shop", from_url("memory://"))

async def handle(message): ...

poison = [PoisonQueue("failed", max_attempts=1)]
router.add_handler("bill", handle, topic="orders", publish_to="invoices", middlewares=poison)
router.add_handler('"end"]<b>', handle, topic="invoices", group=None)
"""


async def test_it_draws_topics_and_handlers(headrace, tmp_path):
    (tmp_path / "app.py").write_text(APP)
    assert (await headrace("graph", "app:router").ended()).out.splitlines() == [
        "flowchart LR",
        '    t1(["orders"])',
        '    t2(["invoices"])',
        '    t3(["failed"])',
        '    t1 --> h1["bill"]',
        "    h1 --> t2",
        "    h1 -.->|poison| t3",
        '    t2 -->|broadcast| h2["#34;end#34;#93;#60;b#62;"]',
    ]


async def test_json_has_a_line_for_each_handler(headrace, url, pytestconfig):
    examples = pytestconfig.rootpath / "examples"
    command = headrace("graph", "orders:service", "--json", cwd=examples, env={"HEADRACE_URL": url})
    assert (await command.ended()).objects == [
        {
            "handler": "invoice",
            "group": "billing.invoice",
            "topic": "orders",
            "publish_to": "invoices",
            "poison_topics": [],
        }
    ]


async def test_a_schedule_is_a_circle_with_its_zone(headrace, tmp_path):
    nightly = """
from headrace.pubsub.cron import Cron
cron = Cron(from_url("memory://"), tz="Asia/Tokyo")
router.add_handler("report", handle, topic="0 2 1 1 1", subscriber=cron)
"""
    (tmp_path / "app.py").write_text(APP + nightly)
    lines = (await headrace("graph", "app:router").ended()).out.splitlines()
    assert '    t4(("0 2 1 1 1 #40;Asia/Tokyo#41;"))' in lines
    assert '    t4 --> h3["report"]' in lines
