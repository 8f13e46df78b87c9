"""What type checkers make of a user's program."""

import subprocess
import sys

import pytest

PROGRAM = """
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Annotated, Any, assert_type

from headrace import Blueprint, Depends, Message, Requester, Router, by_type, event, step
from headrace.middlewares import Reply
from headrace.pubsub import from_url
from headrace.pubsub.memory import MemoryPubSub


@event("stock", key="count")
@dataclass
class Stock:
    count: int


async def session() -> AsyncIterator[str]:
    yield "session"


blueprint = Blueprint([Reply()])


@blueprint.handler("check", topic="stock", concurrency=2)
async def check(a: Stock, b: Annotated[str, Depends(session)], c: str = Depends(session)) -> Stock:
    return a


async def main() -> None:
    blueprint.add_handler("all", by_type(check, unknown="reject"), topic="stock")
    router = Router("shop", MemoryPubSub())
    router.include(blueprint)
    router.overrides[session] = lambda: "fake"
    assert_type(await check(Stock(1), ""), Stock)
    async with Requester(from_url("memory://")) as requester:
        assert_type(await requester.request("stock", 1, reply=Stock, timeout=1, key="k"), Stock)
        assert_type(await requester.request("stock", 1, reply=list[Stock]), list[Stock])
        assert_type(await requester.request("stock", 1, reply=Message), Message)
        assert_type(await requester.request("stock", 1), Any)
        maybe: Stock | None = await requester.request("stock", 1, reply=Stock | None)
        print(maybe, await requester.request("stock", 1, reply=None))


async def ask(requester: Requester) -> Stock:
    async with requester:
        return await requester.request("stock", 1, reply=Stock)


async def count(name: str, *, twice: bool = False) -> Stock:
    return Stock(len(name))


def weigh(stock: Stock) -> list[float]:
    return [stock.count]


async def stages() -> None:
    assert_type(await step("count", count, "tea", twice=True), Stock)
    assert_type(await step("named", count, name="tea"), Stock)
    assert_type(await step("weigh", weigh, Stock(1)), list[float])
    assert_type(await step("lambda", lambda: count("tea")), Stock)
    assert_type(step.sync("count", count, "tea"), Stock)
    assert_type(step.sync("weigh", weigh, Stock(1)), list[float])
    await step("count", count, 7)  # wrong
    await step("count", count)  # wrong
    step.sync("weigh", weigh, Stock(1), twice=True)  # wrong


Stock("many")  # wrong
Depends(session, scope="app")  # wrong
by_type(check, unknown="drop")  # wrong
blueprint.add_handler("other", check, topic="stock", concurrency="2")  # wrong
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "checker",
    [["mypy", "--strict"], ["pyright", "--pythonpath", sys.executable]],
    ids=lambda c: c[0],
)
def test_only_the_wrong_lines_are_errors(checker, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", *checker, "program.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    errors = {int(line.split(":")[1]) for line in done.stdout.splitlines() if " error: " in line}
    wrong = {n for n, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
    assert errors == wrong, done.stdout + done.stderr
