import logging
import socket
import subprocess
import sys

import pytest

from headrace import Backoff, HeadraceError, RetryLater, Router, consume, current_handler
from headrace.plugins import SignalsHandler
from headrace.pubsub import from_url
from headrace.pubsub.memory import MemoryPubSub


async def fine(message): ...
async def takes_nothing(): ...
async def takes_two(order: int, database): ...
async def takes_a_socket(connection: socket.socket): ...
async def takes_the_unknown(order: "Missing"): ...  # noqa: F821
async def generates(message):
    yield message


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"concurrency": 0}, "concurrency must be 1 or more"),
        ({"concurrency": "4"}, "concurrency must be a whole number"),
        ({"prefetch": 0}, "prefetch must be 1 or more"),
        ({"topic": ""}, "topic must not be empty"),
        ({"topic": ["a", "b"]}, "topic must be a string"),
        ({"publish_to": ""}, "publish_to must not be empty"),
        ({"group": ""}, "group must not be empty"),
        ({"start": "oldest"}, "'earliest', 'latest' or None"),
        ({"order_by": "customer"}, "must be callable"),
        ({"redelivery": 5}, "must be a Backoff"),
        ({"middlewares": [5]}, "middleware must be callable"),
        ({"middlewares": fine}, "in brackets"),
        ({"subscriber": "redis://localhost"}, "from_url"),
        ({"publisher": MemoryPubSub}, r"MemoryPubSub\(...\)"),
        ({"func": None}, "needs a function"),
        ({"func": takes_nothing}, "must take the message"),
        ({"func": takes_two}, "'database' that the router cannot fill"),
        ({"func": takes_a_socket}, "cannot be decoded as socket"),
        ({"func": takes_the_unknown}, "top of its module"),
        ({"func": generates}, "return a list"),
    ],
)
def test_add_handler_refuses_a_wrong_argument_and_adds_nothing(router, options, advice):
    with pytest.raises(HeadraceError, match=advice):
        router.add_handler("h", **{"func": fine, "topic": "in"} | options)
    assert not router.handlers


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda r: Router(MemoryPubSub()), "name must be a string"),
        (lambda r: Router("r", "memory://"), "from_url"),
        (lambda r: Router("r", close_timeout=-1), "0 or more"),
        (lambda r: Router("r", logger=logging.getLogger()), "structlog"),
        (lambda r: Router("r").add_handler("h", fine, topic="t"), "pass subscriber="),
        (lambda r: Router("r").add_handler("h", fine, topic="t", publish_to="u"), "publisher="),
        (lambda r: r.add_no_publisher_handler("h", fine, topic="t", publish_to="u"), "takes no"),
        (lambda r: [r.add_handler("h", fine, topic="t") for _ in "12"], "another name"),
        (lambda r: r.add_plugin(SignalsHandler), r"SignalsHandler\(...\)"),
        (lambda r: r.observe(print), "subclass of Observer"),
        (lambda r: Backoff(initial=5, maximum=1), "at least initial"),
        (lambda r: Backoff(factor=0.5), "1 or more"),
        (lambda r: Backoff(jitter=2), "from 0 to 1"),
        (lambda r: RetryLater(float("nan")), "0 or more"),
        (lambda r: consume(MemoryPubSub(), "t", prefetch=0), "prefetch"),
        (lambda r: current_handler(), "no handler is running"),
        (lambda r: from_url("localhost:6379"), "must begin with"),
        (lambda r: MemoryPubSub(capacity=0), "capacity"),
    ],
)
def test_other_calls_say_what_to_change(router, call, advice):
    with pytest.raises(HeadraceError, match=advice):
        call(router)


def test_a_missing_extra_is_named():
    program = "import sys; sys.modules['redis'] = None; import headrace.pubsub.redis"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "headrace[redis]" in result.stderr
