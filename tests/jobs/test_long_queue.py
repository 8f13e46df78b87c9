"""SQL keeps a long line in blocks, which must split and join without losing count."""

import anyio
import pytest

pytestmark = pytest.mark.anyio


async def test_positions_stay_true_as_a_long_line_grows_and_shrinks(jobs):
    async def for_each(numbers, action):
        async with anyio.create_task_group() as tasks:
            for number in numbers:
                tasks.start_soon(action, number)

    async def positions(numbers):
        return [(await jobs.status(str(number))).position for number in numbers]

    await for_each(range(2200), lambda n: jobs.submit(None, job_id=str(n), priority=-n))
    sample = range(0, 2200, 73)
    assert await positions(sample) == list(sample)
    await for_each(range(200, 1700), lambda n: jobs.cancel(str(n)))
    assert await positions([199, 1700, 2199]) == [199, 200, 699]
    assert (await jobs.stats()).queued == 700
