"""A worker is killed in mid-run and started again, and no order goes missing. It needs no broker.

python examples/crash.py
"""

import multiprocessing
import tempfile
from collections import defaultdict
from pathlib import Path

import anyio

from headrace import Message, Router
from headrace.pubsub.sql import SqlitePubSub

ORDERS = 1000


async def invoice(order: dict) -> dict:
    await anyio.sleep(0.01)
    return {"order": order["id"], "cents": order["cents"] * 120 // 100}


def work(path: Path) -> None:
    # A dead worker's messages pass on when its lease runs out, by default after 30 s.
    router = Router("billing", SqlitePubSub(path, lease=2))
    router.add_handler(
        "invoice", invoice, topic="orders", publish_to="invoices", concurrency=8, atomic=True
    )
    anyio.run(router.run)


async def run_worker(bus: SqlitePubSub, path: Path, *, until: int) -> None:
    """Run a worker process, and kill it once there are so many invoices."""
    worker = multiprocessing.get_context("spawn").Process(target=work, args=[path], daemon=True)
    worker.start()
    while worker.is_alive() and await bus.written("invoices") < until:
        await anyio.sleep(0.01)
    worker.kill()
    worker.join()


async def main(path: Path) -> None:
    async with SqlitePubSub(path) as bus:
        orders = [{"id": n, "cents": 100 * n} for n in range(ORDERS)]
        await bus.publish(
            "orders", *(Message.of(o, key=f"customer-{o['id'] % 20}") for o in orders)
        )
        print(f"Stored {ORDERS} orders of 20 customers in a SQLite file.", flush=True)

        await run_worker(bus, path, until=ORDERS // 3)
        left = await bus.backlog("orders", "billing.invoice")
        print(f"Killed the worker: it held {left.pending} orders, and {left.waiting} were waiting.")
        print("Starting another.", flush=True)
        await run_worker(bus, path, until=ORDERS)

        by_customer = defaultdict(list)
        async for batch in bus.history("invoices"):
            for message in batch:
                by_customer[message.key].append(message.json()["order"])
    invoiced = [order for orders in by_customer.values() for order in orders]
    missing, twice = ORDERS - len(set(invoiced)), len(invoiced) - len(set(invoiced))
    disordered = sum(orders != sorted(orders) for orders in by_customer.values())
    print(f"{len(invoiced)} invoices: {missing} missing, {twice} twice, {disordered} out of order.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        anyio.run(main, Path(folder, "demo.db"))
