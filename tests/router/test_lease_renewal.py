"""When a lease is renewed, on a clock that jumps."""

import anyio
import pytest
from trio.testing import MockClock

from headrace import BrokerError
from headrace.backend import keep_lease


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize(
    ("answer_takes", "expected"), [(0, [10, 20, 30]), (9, [10, 20, 30]), (12, [10, 22, 34])]
)
def test_a_slow_answer_does_not_put_off_the_next_renewal(answer_takes, expected, fails):
    asked_at = []

    async def renew():
        asked_at.append(anyio.current_time())
        await anyio.sleep(answer_takes)
        if fails:
            raise BrokerError("down")

    async def main():
        async with keep_lease(renew, 30):
            await anyio.sleep(35)

    anyio.run(main, backend="trio", backend_options={"clock": MockClock(autojump_threshold=0)})
    assert asked_at == expected
