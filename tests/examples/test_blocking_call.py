import linecache

import pytest

from examples import blocking_call
from tests.support.waiting import lines


@pytest.mark.anyio
async def test_the_log_points_at_the_sleep(logs):
    await blocking_call.main()

    [blocked] = [line for line in lines(logs, "is blocked") if line.get("handler") == "greet"]
    path, _, number = blocked["at"].rpartition(":")
    assert path == blocking_call.__file__
    assert "time.sleep(1)" in linecache.getline(path, int(number))
    [slow] = lines(logs, "slow call")
    assert slow["stages"]["render"] >= 1
