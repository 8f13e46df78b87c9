import pytest

from headrace.middlewares import Filter
from tests.middlewares.functions import Flaky

pytestmark = pytest.mark.anyio


def is_wanted(message):
    return message.payload == b"wanted"


async def is_wanted_async(message):
    return is_wanted(message)


@pytest.mark.parametrize("predicate", [is_wanted, is_wanted_async])
async def test_unwanted_messages_are_acked_without_a_call(service, predicate):
    func = Flaky(0)
    handler = service.add(func, Filter(predicate))
    await service.run("noise", "wanted", "noise")
    assert func.payloads == ["wanted"]
    assert handler.stats().acked == 3
