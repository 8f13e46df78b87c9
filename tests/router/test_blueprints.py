"""Handlers that are declared apart from their router."""

import pytest

from headrace import (
    ArgumentError,
    ArgumentTypeError,
    Blueprint,
    Depends,
    Message,
    Router,
    by_type,
    in_batches,
)
from headrace.middlewares import PoisonQueue, Retry
from headrace.pubsub.memory import MemoryPubSub
from tests.support.applications import Placed

pytestmark = pytest.mark.anyio


async def echo(text: str):
    return text


async def test_moving_a_handler_between_blueprints_and_the_router_replays_nothing(bus):
    for home in (Blueprint(), None, Blueprint()):
        router = Router("shop", bus, close_pubsubs=False)
        assert (home or router).handler("echo", topic="in", publish_to="out")(echo) is echo
        router.include(*filter(None, [home]))
        await bus.publish("in", Message("once"))
        async with router:
            await bus.join()
    assert len(bus.messages("out")) == 3
    assert (await bus.topics())["in"] == ["shop.echo"]


async def test_one_blueprint_serves_a_fresh_router_each_time():
    blueprint = Blueprint(iter([PoisonQueue("poison", max_attempts=1), Retry(1)]))

    def label():
        return "real"

    async def one(event: Placed, text: str = Depends(label, scope="router")):
        return text

    async def many(events: list[Placed], text: str = Depends(label)):
        return [text] * len(events)

    for name, func in {"a": one, "b": by_type(one), "c": in_batches(many, size=1)}.items():
        blueprint.add_handler(name, func, topic="in", publish_to="out")
    for overrides, expected in [({label: lambda: "fake"}, b"fake"), ({}, b"real")]:
        router = Router("shop", bus := MemoryPubSub())
        router.include(blueprint)
        router.overrides.update(overrides)
        async with router:
            await bus.publish("in", Message.of(Placed(1)), Message("not JSON"))
            await bus.join()
        assert [message.payload for message in bus.messages("out")] == [expected] * 3
        assert len(bus.messages("poison")) == 3


async def test_its_middlewares_lie_between_the_routers_and_the_handlers(router, bus):
    order = []

    def noting(name):
        return lambda handle: lambda message: order.append(name) or handle(message)

    blueprint = Blueprint([noting("blueprint")])
    blueprint.add_handler("h", lambda message: None, topic="in", middlewares=[noting("handler")])
    router.include(blueprint)
    router.add_middleware(noting("router"))
    async with router:
        await bus.publish("in", Message())
        await bus.join()
    assert order == ["router", "blueprint", "handler"]


def test_mistakes_fail_before_the_router_runs(router):
    blueprint = Blueprint()
    blueprint.add_handler("h", echo, topic="in")
    with pytest.raises(ArgumentError, match="already has a handler named 'h'"):
        blueprint.add_handler("h", echo, topic="in")
    with pytest.raises(ArgumentTypeError, match="takes no publish="):
        blueprint.add_handler("other", echo, topic="in", publish="out")
    with pytest.raises(ArgumentTypeError, match="in brackets"):
        Blueprint("billing")
    with pytest.raises(ArgumentTypeError, match="takes a Blueprint"):
        router.include(pytest)
    with pytest.raises(ArgumentError, match="already has a handler named 'h'"):
        router.include(blueprint, blueprint)
