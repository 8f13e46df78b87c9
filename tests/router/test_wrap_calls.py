import threading
from functools import partial

import pytest

from headrace import Depends, Message, Router, in_batches
from headrace._calling import wrapping
from headrace.lowlevel import wrap_calls
from headrace.pubsub.memory import MemoryPubSub

pytestmark = pytest.mark.anyio


@pytest.fixture
def events(monkeypatch):
    """What happens around a call, each with whether it was off the event loop's thread."""
    monkeypatch.setattr(wrapping, "_on_loop", {})
    monkeypatch.setattr(wrapping, "_in_thread", {})
    seen = []

    def decorator(name, func):
        return lambda *args: note(seen, name) or func(*args)

    decorators = {name: partial(decorator, name) for name in ("on_loop", "in_thread")}
    wrap_calls(**decorators)
    wrap_calls(**decorators)
    return seen


def note(events, name):
    events.append((name, threading.current_thread() is not threading.main_thread()))


async def handle_one(func):
    router = Router("r", bus := MemoryPubSub())
    router.add_handler("h", func, topic="t")
    async with router:
        await bus.publish("t", Message("one"))
        await bus.join()


async def test_a_plain_def_and_its_dependencies_are_wrapped_in_their_own_thread(events):
    def plain(_: str, _made: None = Depends(lambda: note(events, "dependency"))) -> None:
        note(events, "call")

    await handle_one(plain)
    assert events == [("on_loop", False), ("in_thread", True), ("dependency", True), ("call", True)]


async def test_an_async_function_is_wrapped_on_the_loop_alone(events):
    async def on_loop(_: str) -> None:
        note(events, "call")

    await handle_one(on_loop)
    assert events == [("on_loop", False), ("call", False)]


async def test_a_function_inside_a_wrapper_is_wrapped_once(events):
    def batch(_: list[str]) -> None:
        note(events, "call")

    await handle_one(in_batches(batch))
    assert events == [("on_loop", False), ("in_thread", True), ("call", True)]
