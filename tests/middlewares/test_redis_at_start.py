"""A middleware's Redis that refuses it stops the start."""

import traceback
from functools import partial

import pytest

from headrace import BrokerError
from headrace.middlewares import Deduplicate, Throttle
from tests.middlewares.functions import Flaky
from tests.support.redis_cluster import client_of

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.parametrize("make", [Deduplicate, partial(Throttle, 1000)], ids=["dedup", "rate"]),
]


@pytest.mark.parametrize(
    ("login", "fault"),
    [("app:hunter2x@", "refused the login"), ("", "refused the login"), ("app:hunter2@", "NOPERM")],
)
async def test_a_wrong_password_or_a_missing_right_fails_at_start(
    service, own_redis, logs, make, login, fault
):
    admin = client_of(own_redis)
    admin.execute_command("ACL", "SETUSER", "app", "on", ">hunter2", "+@all", "~other:*")
    admin.config_set("requirepass", "right")
    service.add(Flaky(0), make(redis=own_redis.url.replace("//", f"//{login}")))
    with pytest.raises(
        BrokerError, match=f"(Dedup|Throttle).*{own_redis.port} .*{fault}"
    ) as caught:
        async with service.router:
            pass
    assert "hunter2" not in f"{traceback.format_exception(caught.value)} {logs}"
