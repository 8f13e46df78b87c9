import anyio
import pytest

from headrace import HeadraceError, Message, Reject, Router, current_handler, in_batches
from tests.support.messages import QUICKLY, numbered, numbers
from tests.support.waiting import until

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("plain", [False, True])
async def test_full_batches_go_at_once_and_each_result_is_its_inputs_output(router, bus, plain):
    batches = []

    def double(values: list[int]):
        batches.append((current_handler().name, len(values)))
        return [2 * value for value in values]

    async def async_double(values: list[int]):
        return double(values)

    func = in_batches(double if plain else async_double, size=50, wait=600)
    router.add_handler("h", func, topic="in", publish_to="out")
    await bus.publish("in", *numbered(200, keys=3))
    async with router:
        await bus.join()
    assert batches == [("h", 50)] * 4
    outputs = sorted((int(m.payload), m.key) for m in bus.messages("out"))
    assert outputs == [(2 * n, f"k{n % 3}") for n in range(200)]


async def test_a_partial_batch_goes_when_the_wait_is_over(router, bus):
    batches = []
    router.add_handler("h", in_batches(batches.append, wait=0.05), topic="in")
    await bus.publish("in", *numbered(3))
    async with router:
        await bus.join()
    assert sorted(numbers(message for batch in batches for message in batch)) == [0, 1, 2]


async def test_a_backlog_fills_batches_that_do_not_wait(router, bus):
    sizes = []

    async def func(values: list[int]):
        sizes.append(len(values))
        await anyio.sleep(0.005)

    router.add_handler("h", in_batches(func, size=400, wait=0), topic="in")
    await bus.publish("in", *numbered(4000))
    async with router:
        await bus.join()
    assert sum(sizes) == 4000
    assert sum(size > 200 for size in sizes) >= 3


async def test_a_partial_batch_goes_at_close(router, bus):
    batches = []
    handler = router.add_handler("h", in_batches(batches.append, wait=600), topic="in")
    await bus.publish("in", *numbered(3))
    async with router:
        await until(lambda: handler.stats().running == 3)
    assert ([len(batch) for batch in batches], handler.stats().acked) == ([3], 3)


async def test_a_bad_payload_or_a_returned_exception_fails_that_input_alone(router, bus):
    async def func(values: list[int]):
        return [Reject("odd") if value % 2 else None for value in values]

    handler = router.add_handler("h", in_batches(func, size=4, wait=600), topic="in")
    await bus.publish("in", Message("junk"), *numbered(4))
    async with router:
        await until(lambda: (handler.stats().acked, handler.stats().nacked) == (2, 3))


@pytest.mark.parametrize(
    ("function", "error"),
    [(lambda batch: 1 / 0, "division"), (lambda batch: [1], "one result for")],
)
async def test_a_raised_error_or_a_wrong_length_fails_them_all(router, bus, function, error):
    handler = router.add_handler("h", in_batches(function, size=2), topic="in", redelivery=QUICKLY)
    await bus.publish("in", *numbered(2))
    async with router:
        with pytest.raises(Exception, match=error):
            await bus.join(max_failures=1)
        handler.pause()
        assert handler.stats().acked == 0


async def test_a_batch_keeps_to_the_order_of_order_by(router, bus):
    batches = []
    func = in_batches(batches.append, size=3, wait=600)
    router.add_handler("h", func, topic="in", order_by=lambda message: message.key)
    await bus.publish("in", *numbered(9, keys=3))
    async with router:
        await bus.join()
    assert [sorted(numbers(batch)) for batch in batches] == [[0, 1, 2], [3, 4, 5], [6, 7, 8]]


async def test_a_batch_is_cancelled_when_all_its_members_have_timed_out(router, bus):
    calls = []

    def impatient(handle):
        async def wrapped(message):
            with anyio.fail_after(0.2 if message.attempt == 1 else 20):
                return await handle(message)

        return wrapped

    async def func(batch):
        calls.append(len(batch))
        await anyio.sleep(600 if max(message.attempt for message in batch) == 1 else 0)

    batcher = in_batches(func, size=2, wait=600)
    router.add_handler("h", batcher, topic="in", middlewares=[impatient], redelivery=QUICKLY)
    await bus.publish("in", *numbered(2))
    async with router:
        await bus.join()
    assert calls[-1] == 2


def test_wrong_arguments_say_what_to_change():
    async def single(value: int): ...

    with pytest.raises(HeadraceError, match=r"list\[Order\]"):
        in_batches(single)
    with pytest.raises(HeadraceError, match="size must be 1 or more"):
        in_batches(print, size=0)


async def test_a_wrapper_serves_one_router_at_a_time_and_only_as_its_function(router, bus):
    batcher, other = in_batches(lambda batch: None), Router("other", bus, close_pubsubs=False)
    with pytest.raises(HeadraceError, match="straight to add_handler"):
        await batcher(Message())
    for each in (router, other):
        each.add_handler("h", batcher, topic="in")
    async with router:
        with pytest.raises(HeadraceError, match="wrap it for each"):
            await other.run()
        assert router.is_running
