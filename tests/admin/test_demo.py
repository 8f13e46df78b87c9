import signal
import sys

import httpx
import pytest

from tests.cli.command import Command
from tests.support.waiting import until

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


async def test_the_demo_prints_only_a_link_to_a_page_with_trouble_on_it(pytestconfig):
    async def shows_trouble():
        text = (await browser.get(demo.out.strip())).text
        return "poisoned message" in text and "failed in invoices" in text

    demo = Command(sys.executable, "-m", "shop.demo", cwd=pytestconfig.rootpath / "examples")
    try:
        await demo.said("/\n")
        async with httpx.AsyncClient(trust_env=False, timeout=60) as browser:
            await until(shows_trouble, 60)
    finally:
        demo.process.send_signal(signal.SIGTERM)
    assert len((await demo.ended()).out.splitlines()) == 1
