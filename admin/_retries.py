"""Retrying failed jobs. A failed job stays failed, so a record says that it has been retried."""

from collections.abc import AsyncIterator, Sequence

from headrace import ArgumentError
from headrace.backend import Change, Store, decode_text, derived_uuid, encode_text
from headrace.jobs import JobQueue, UnknownJob

_KEPT_FOR = 30 * 86400.0
_PAGE = 200


class Retries:
    """The retries that operators have made in one queue.

    Attributes:
        left: Why `retry_all` could not retry a job, for each such job.
    """

    def __init__(self, queue: JobQueue, store: Store) -> None:
        self.left: list[str] = []
        self._queue = queue
        self._store = store
        self._space = f"headrace:retried:v1:{queue.name}"

    async def made(self, job_ids: Sequence[str]) -> dict[str, str]:
        """For each of those jobs that has been retried, the new job's id."""
        keys = {derived_uuid(job_id): job_id for job_id in job_ids}
        found = (await self._store.read_records(self._space, list(keys))).values if keys else {}
        return {keys[key]: decode_text(new_id) for key, new_id in found.items()}

    async def retry(self, job_id: str) -> str:
        """Submit the job again, and return the new job's id."""
        new_id = await self._queue.retry(job_id)
        change = Change(put={derived_uuid(job_id): encode_text(new_id)}, ttl=_KEPT_FOR)
        await self._store.write_records(self._space, change)
        return new_id

    async def outstanding(self, owner: str | None = None) -> list[str]:
        """The ids of the failed jobs that have not been retried, oldest first."""
        failed: list[str] = []
        before = None
        while page := await self._queue.list(owner, "failed", _PAGE, before=before):
            made = await self.made(ids := [job.id for job in page])
            failed += [job_id for job_id in ids if job_id not in made]
            before = ids[-1]
        return failed[::-1]

    async def retry_all(self, owner: str | None = None) -> AsyncIterator[tuple[str, str]]:
        """Retry each outstanding job that can be, giving its id and the new one."""
        for job_id in await self.outstanding(owner):
            try:
                new_id = await self.retry(job_id)
            except (ArgumentError, UnknownJob) as error:
                self.left.append(str(error))
            else:
                yield job_id, new_id
