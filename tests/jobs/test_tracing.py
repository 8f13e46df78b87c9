import pytest

from headrace.jobs import JobQueue
from tests.jobs.workers import reaches
from tests.plugins.test_opentelemetry import Tracing

pytestmark = pytest.mark.anyio


async def test_a_job_runs_in_the_trace_that_submitted_it_and_its_failure_shows(bus, router, topic):
    tracing = Tracing()
    router.add_plugin(tracing.plugin)
    jobs = JobQueue(topic, tracing.plugin.traced(bus))
    jobs.worker(router, max_attempts=1)(lambda number: 1 / number)
    with tracing.tracer.start_as_current_span("POST") as request:
        job_id = await jobs.submit(0)
    async with router:
        await reaches(jobs, job_id, "failed")
    [span] = [span for span in tracing.spans() if span.name == f"process {topic}"]
    assert span.context.trace_id == request.context.trace_id
    assert span.attributes["error.type"] == "job_failed"
