"""A mistyped name would pause a queue that nobody uses."""

import anyio
import pytest
from click.testing import CliRunner

from headrace.cli._jobs_commands import jobs as command

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("bus", ["redis"], indirect=True)
async def test_pause_warns_of_a_queue_with_no_jobs(jobs, redis_url, topic):
    await jobs.submit(None)
    for name in (topic, f"{topic}-typo"):
        arguments = ["pause", redis_url, name]
        result = await anyio.to_thread.run_sync(CliRunner().invoke, command, arguments)
        assert (result.exit_code, "check its name" in result.output) == (0, name != topic)
