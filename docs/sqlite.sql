-- headrace's tables for SQLite, version 2.

CREATE TABLE headrace_version (version integer NOT NULL);

INSERT INTO headrace_version VALUES (1);

CREATE TABLE headrace_topics (
    id integer PRIMARY KEY,
    name blob NOT NULL UNIQUE,
    trimmed bigint NOT NULL DEFAULT 0,
    written bigint NOT NULL DEFAULT 0,
    last_number bigint NOT NULL DEFAULT -1
);

CREATE TABLE headrace_messages (
    topic bigint NOT NULL,
    position bigint NOT NULL,
    published_at double precision NOT NULL DEFAULT ((julianday('now') - 2440587.5) * 86400),
    size bigint NOT NULL,
    uuid blob NOT NULL,
    key blob NOT NULL,
    metadata blob NOT NULL,
    payload blob NOT NULL,
    PRIMARY KEY (topic, position)
);

CREATE TABLE headrace_outbox (
    id integer PRIMARY KEY,
    topic blob NOT NULL,
    due double precision NOT NULL DEFAULT 0,
    published_at double precision NOT NULL DEFAULT ((julianday('now') - 2440587.5) * 86400),
    size bigint NOT NULL,
    uuid blob NOT NULL,
    key blob NOT NULL,
    metadata blob NOT NULL,
    payload blob NOT NULL
);

CREATE INDEX headrace_outbox_order ON headrace_outbox (topic, id);

CREATE TABLE headrace_delayed (
    id integer PRIMARY KEY,
    digest blob NOT NULL UNIQUE,
    topic bigint NOT NULL,
    due double precision NOT NULL,
    size bigint NOT NULL,
    uuid blob NOT NULL,
    key blob NOT NULL,
    metadata blob NOT NULL,
    payload blob NOT NULL
);

CREATE INDEX headrace_delayed_order ON headrace_delayed (topic, due, id);

CREATE TABLE headrace_inbox (
    digest blob PRIMARY KEY,
    expires double precision NOT NULL
) WITHOUT ROWID;

CREATE INDEX headrace_inbox_expires ON headrace_inbox (expires);

CREATE TABLE headrace_groups (
    id integer PRIMARY KEY,
    topic bigint NOT NULL,
    name blob NOT NULL,
    done bigint NOT NULL,
    seen bigint NOT NULL,
    UNIQUE (topic, name)
);

CREATE TABLE headrace_members (
    group_id bigint NOT NULL,
    id bigint NOT NULL,
    expires double precision NOT NULL,
    suspect bigint,
    PRIMARY KEY (group_id, id)
) WITHOUT ROWID;

CREATE TABLE headrace_pending (
    group_id bigint NOT NULL,
    position bigint NOT NULL,
    member bigint,
    turn double precision,
    not_before double precision NOT NULL DEFAULT 0,
    crashes bigint NOT NULL DEFAULT 0,
    attempt bigint NOT NULL DEFAULT 1,
    hopeless bigint,
    error blob,
    lane text,
    PRIMARY KEY (group_id, position)
) WITHOUT ROWID;

CREATE INDEX headrace_pending_lanes ON headrace_pending (lane, position) WHERE lane IS NOT NULL;

CREATE INDEX headrace_pending_turns ON headrace_pending (group_id, turn, position) WHERE turn IS NOT NULL;

CREATE TABLE headrace_job_queues (
    name blob PRIMARY KEY,
    changes bigint NOT NULL,
    state blob NOT NULL
);

CREATE TABLE headrace_jobs (
    digest blob PRIMARY KEY,
    queue blob NOT NULL,
    value blob NOT NULL
);

CREATE TABLE headrace_job_sets (
    name blob NOT NULL,
    sort text NOT NULL,
    id blob NOT NULL,
    PRIMARY KEY (name, sort)
) WITHOUT ROWID;

CREATE TABLE headrace_job_events (
    queue blob NOT NULL,
    change bigint NOT NULL,
    events blob NOT NULL,
    PRIMARY KEY (queue, change)
);

-- From version 1 to version 2.

CREATE TABLE headrace_job_inbox (
    seq integer PRIMARY KEY,
    queue blob NOT NULL,
    id blob NOT NULL,
    submitted_at double precision NOT NULL DEFAULT ((julianday('now') - 2440587.5) * 86400),
    size bigint NOT NULL,
    summary blob NOT NULL,
    submission blob NOT NULL
);

CREATE INDEX headrace_job_inbox_order ON headrace_job_inbox (queue, seq);

ALTER TABLE headrace_job_sets ADD COLUMN entry blob;

ALTER TABLE headrace_job_sets ADD COLUMN request blob;

CREATE VIEW headrace_job_status AS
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
    SELECT queue, CAST(value AS text) AS entry, NULL AS at FROM headrace_jobs
    WHERE substr(value, 1, 1) = CAST('[' AS blob)
    UNION ALL SELECT queue, CAST(summary AS text), submitted_at FROM headrace_job_inbox
);

ALTER TABLE headrace_outbox ADD COLUMN timer blob;

ALTER TABLE headrace_delayed ADD COLUMN timer blob;

ALTER TABLE headrace_delayed ADD COLUMN uuid_digest blob;

CREATE INDEX headrace_delayed_uuids ON headrace_delayed (uuid_digest) WHERE uuid_digest IS NOT NULL;

ALTER TABLE headrace_groups ADD COLUMN clock double precision NOT NULL DEFAULT 0;

ALTER TABLE headrace_members ADD COLUMN stamp bigint NOT NULL DEFAULT 0;

ALTER TABLE headrace_members ADD COLUMN lease double precision NOT NULL DEFAULT 0;

ALTER TABLE headrace_members ADD COLUMN booted double precision NOT NULL DEFAULT 0;

ALTER TABLE headrace_members ADD COLUMN runs blob;

ALTER TABLE headrace_members ADD COLUMN runs_start bigint;

ALTER TABLE headrace_members ADD COLUMN runs_size bigint NOT NULL DEFAULT 0;

CREATE TABLE headrace_records (
    id blob PRIMARY KEY,
    space blob NOT NULL,
    value blob NOT NULL,
    expires double precision NOT NULL
);

CREATE INDEX headrace_records_spaces ON headrace_records (space);

CREATE INDEX headrace_records_expires ON headrace_records (expires);

UPDATE headrace_version SET version = 2;
