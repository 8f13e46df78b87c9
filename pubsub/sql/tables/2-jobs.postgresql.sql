-- The view `job_status` on Postgres, with a row for each job.
-- A job's entry is a JSON array, and nothing else in `jobs` begins with "[".

CREATE VIEW {p}job_status AS
SELECT
    CASE WHEN position(decode('00', 'hex') IN queue) = 0 THEN convert_from(queue, 'UTF8') END AS queue,
    entry ->> 0 AS id,
    entry ->> 3 AS state,
    nullif(entry ->> 6, '') AS owner,
    nullif(entry ->> 7, '') AS key,
    CAST(entry ->> 5 AS integer) AS priority,
    CAST(entry ->> 20 AS integer) AS attempts,
    nullif(entry ->> 23, '') AS stage,
    nullif(entry ->> 24, '') AS error,
    nullif(entry ->> 32, '') AS worker,
    to_timestamp(coalesce(
        at, CAST(coalesce(nullif(entry ->> 30, '0'), entry ->> 2) AS double precision) / 1000
    )) AS submitted_at,
    to_timestamp(CAST(nullif(entry ->> 13, '0') AS double precision) / 1000) AS due_at,
    to_timestamp(CAST(nullif(entry ->> 19, '0') AS double precision) / 1000) AS started_at,
    to_timestamp(CAST(nullif(entry ->> 31, '0') AS double precision) / 1000) AS ended_at
FROM (
    SELECT queue, at, CAST(replace(convert_from(value, 'UTF8'), '\u0000', '\u0020') AS jsonb) AS entry
    FROM (
        SELECT queue, value, NULL AS at FROM {p}jobs WHERE substr(value, 1, 1) = '['
        UNION ALL SELECT queue, summary, submitted_at FROM {p}job_inbox
    ) AS stored
    OFFSET 0
) AS entries;
