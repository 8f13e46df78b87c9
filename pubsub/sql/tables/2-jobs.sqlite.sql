-- The view `job_status` on SQLite, with a row for each job.
-- A job's entry is a JSON array, and nothing else in `jobs` begins with "[".

CREATE VIEW {p}job_status AS
SELECT
    CAST(queue AS text) AS queue,
    json_extract(entry, '$[0]') AS id,
    json_extract(entry, '$[3]') AS state,
    nullif(json_extract(entry, '$[6]'), '') AS owner,
    nullif(json_extract(entry, '$[7]'), '') AS key,
    json_extract(entry, '$[5]') AS priority,
    json_extract(entry, '$[20]') AS attempts,
    nullif(json_extract(entry, '$[23]'), '') AS stage,
    nullif(json_extract(entry, '$[24]'), '') AS error,
    nullif(json_extract(entry, '$[32]'), '') AS worker,
    datetime(coalesce(
        at, coalesce(nullif(json_extract(entry, '$[30]'), 0), json_extract(entry, '$[2]')) / 1000
    ), 'unixepoch') AS submitted_at,
    datetime(nullif(json_extract(entry, '$[13]'), 0) / 1000, 'unixepoch') AS due_at,
    datetime(nullif(json_extract(entry, '$[19]'), 0) / 1000, 'unixepoch') AS started_at,
    datetime(nullif(json_extract(entry, '$[31]'), 0) / 1000, 'unixepoch') AS ended_at
FROM (
    SELECT queue, CAST(value AS text) AS entry, NULL AS at FROM {p}jobs
    WHERE substr(value, 1, 1) = CAST('[' AS blob)
    UNION ALL SELECT queue, CAST(summary AS text), submitted_at FROM {p}job_inbox
);
