"""The shop with some failing orders, and the operators' page on it. It prints the page's link.

cd examples && python -m shop.demo
"""

import itertools
import os
import random
import sys
import tempfile
from functools import partial

import anyio
import structlog
from sqlalchemy.ext.asyncio import async_sessionmaker

from headrace import Message, Reject, step
from headrace.jobs import Job, JobQueue
from headrace.lowlevel import background
from headrace.middlewares import PoisonQueue
from headrace.plugins import SignalsHandler
from headrace.pubsub import from_url

from .app import services
from .database import Order, database_url, prepared
from .events import OrderPlaced, PaymentDue, PaymentOffered
from .mail import Mailer
from .payment import Bank


class MoodyBank(Bank):
    async def charge(self, card: str, idempotency_key: str) -> bool:
        await anyio.sleep(random.uniform(0.05, 0.3))
        if card == "frozen":  # It is tried again and again, so its order is stuck.
            raise TimeoutError("the card's issuer does not answer")
        return await super().charge(card, idempotency_key)


class PickyMailer(Mailer):
    async def send(self, to: str, text: str) -> None:
        if "@" not in to:
            raise Reject(f"{to!r} is no address")


async def render(order_id: int) -> str:
    return f"invoice-{order_id}.pdf"


async def invoice(order_id: int, job: Job) -> str:
    await job.progress("rendering")
    name = await step("render", render, order_id)
    await anyio.sleep(1)
    if order_id % 10 == 5:
        raise Reject(f"order {order_id} has no tax number")
    return name


async def place_orders(bus, sessions, invoices: JobQueue) -> None:
    for number in itertools.count(1):
        email = f"customer {number}" if number % 9 == 2 else f"customer{number}@example.com"
        async with sessions.begin() as db:
            db.add(Order(id=number, item="tea", count=1, email=email))
            await bus.publish_in(
                db,
                "orders",
                Message.of(OrderPlaced(number, "tea", 1)),
                Message.of(PaymentOffered(number, "frozen" if number in (3, 7) else "good")),
                Message.of(PaymentDue(number), delay=600),
            )
        if number % 5 == 0:
            await invoices.submit(number, owner=email)
        await anyio.sleep(random.uniform(0.1, 1))


async def main() -> None:
    router = services(bus := from_url(database_url()))
    router.overrides.update({Bank: MoodyBank, Mailer: PickyMailer})
    router.add_middleware(PoisonQueue("orders.poison", max_attempts=1000))
    router.add_plugin(SignalsHandler())
    (invoices := JobQueue("invoices", bus)).worker(router)(invoice)
    async with prepared() as engine:
        await bus.check_connection()
        page = [sys.executable, "-m", "headrace.cli", "ui", database_url(), "--port", "0"]
        serve = partial(anyio.run_process, page, stdout=None, stderr=None, check=False)
        order = partial(place_orders, bus, async_sessionmaker(engine), invoices)
        router.add_plugin(lambda _: background(serve, order))  # They end before the bus closes.
        await router.run()


if __name__ == "__main__":
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())  # The page shows it all.
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SHOP_DATABASE"] = f"sqlite+aiosqlite:///{folder}/shop.db"
        anyio.run(main)
