"""Tests that any backend must pass. They need pytest.

Subclass `PubSubConformance` in a test module, and supply a `pubsub` fixture:

    class TestMyPubSub(PubSubConformance):
        @pytest.fixture
        async def pubsub(self):
            async with contextlib.aclosing(MyPubSub()) as backend:
                yield backend
"""

from headrace.pubsub.conformance._contract import ContractTests
from headrace.pubsub.conformance._delays import DelayTests
from headrace.pubsub.conformance._faults import FaultTests
from headrace.pubsub.conformance._inspection import InspectionTests
from headrace.pubsub.conformance._keys import KeyTests
from headrace.pubsub.conformance._store import StoreTests

__all__ = ["PubSubConformance"]


class PubSubConformance(
    ContractTests, DelayTests, FaultTests, InspectionTests, KeyTests, StoreTests
):
    """The backend contract as tests, with those of Go Watermill's suite.

    Override the `new_topic` fixture if topics must be created first, `restart_broker` to test
    reconnection, and `rewind` to test a broker that goes back in time. For detailed assertion
    messages, call `pytest.register_assert_rewrite("headrace.pubsub.conformance")` in your
    `conftest.py`.

    Attributes:
        patience: Seconds to wait for anything that must happen.
        quiet: Seconds to watch for something that must not.
        members: How many subscriptions share one group in the largest test.
    """
