from contextlib import aclosing
from pathlib import Path

import pytest

from examples import tiny_backend
from headrace.pubsub.conformance import PubSubConformance


class TestTinyPubSub(PubSubConformance):
    quiet = 0.05

    @pytest.fixture
    async def pubsub(self):
        async with aclosing(tiny_backend.TinyPubSub()) as bus:
            yield bus


def test_it_is_under_80_lines():
    assert len(Path(tiny_backend.__file__).read_text().splitlines()) < 80
