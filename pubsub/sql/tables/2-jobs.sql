-- Version 2's changes to the tables of jobs.

-- Jobs that were submitted in a user's transaction, until their queue admits them.
CREATE TABLE {p}job_inbox (
    seq {id},
    queue {bytes} NOT NULL,
    id {bytes} NOT NULL,
    submitted_at double precision NOT NULL DEFAULT ({now}),
    size bigint NOT NULL,
    summary {bytes} NOT NULL,
    submission {bytes} NOT NULL
);
CREATE INDEX {i}job_inbox_order ON {p}job_inbox (queue, seq);

-- In the set "ready", the digests of a job's entry and request, so that one statement reads all.

ALTER TABLE {p}job_sets ADD COLUMN entry {bytes};
ALTER TABLE {p}job_sets ADD COLUMN request {bytes};
