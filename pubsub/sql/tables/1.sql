-- Version 1 of the tables. It is released, so it never changes.

CREATE TABLE {p}version (version integer NOT NULL);
INSERT INTO {p}version VALUES (1);

CREATE TABLE {p}topics (
    id {id},
    name {bytes} NOT NULL UNIQUE,
    trimmed bigint NOT NULL DEFAULT 0,
    written bigint NOT NULL DEFAULT 0,
    last_number bigint NOT NULL DEFAULT -1
);

CREATE TABLE {p}messages (
    topic bigint NOT NULL,
    position bigint NOT NULL,
    published_at double precision NOT NULL DEFAULT ({now}),
    size bigint NOT NULL,
    uuid {bytes} NOT NULL,
    key {bytes} NOT NULL,
    metadata {bytes} NOT NULL,
    payload {bytes} NOT NULL,
    PRIMARY KEY (topic, position)
);

CREATE TABLE {p}outbox (
    id {id},
    topic {bytes} NOT NULL,
    due double precision NOT NULL DEFAULT 0,
    published_at double precision NOT NULL DEFAULT ({now}),
    size bigint NOT NULL,
    uuid {bytes} NOT NULL,
    key {bytes} NOT NULL,
    metadata {bytes} NOT NULL,
    payload {bytes} NOT NULL
);
CREATE INDEX {i}outbox_order ON {p}outbox (topic, id);

CREATE TABLE {p}delayed (
    id {id},
    digest {bytes} NOT NULL UNIQUE,
    topic bigint NOT NULL,
    due double precision NOT NULL,
    size bigint NOT NULL,
    uuid {bytes} NOT NULL,
    key {bytes} NOT NULL,
    metadata {bytes} NOT NULL,
    payload {bytes} NOT NULL
);
CREATE INDEX {i}delayed_order ON {p}delayed (topic, due, id);

CREATE TABLE {p}inbox (
    digest {bytes} PRIMARY KEY,
    expires double precision NOT NULL
){compact};
CREATE INDEX {i}inbox_expires ON {p}inbox (expires);

CREATE TABLE {p}groups (
    id {id},
    topic bigint NOT NULL,
    name {bytes} NOT NULL,
    done bigint NOT NULL,
    seen bigint NOT NULL,
    UNIQUE (topic, name)
);

CREATE TABLE {p}members (
    group_id bigint NOT NULL,
    id bigint NOT NULL,
    expires double precision NOT NULL,
    suspect bigint,
    PRIMARY KEY (group_id, id)
){compact};

CREATE TABLE {p}pending (
    group_id bigint NOT NULL,
    position bigint NOT NULL,
    member bigint,
    turn double precision,
    not_before double precision NOT NULL DEFAULT 0,
    crashes bigint NOT NULL DEFAULT 0,
    attempt bigint NOT NULL DEFAULT 1,
    hopeless bigint,
    error {bytes},
    lane {ascii},
    PRIMARY KEY (group_id, position)
){compact};
CREATE INDEX {i}pending_lanes ON {p}pending (lane, position) WHERE lane IS NOT NULL;
CREATE INDEX {i}pending_turns ON {p}pending (group_id, turn, position) WHERE turn IS NOT NULL;

CREATE TABLE {p}job_queues (
    name {bytes} PRIMARY KEY,
    changes bigint NOT NULL,
    state {bytes} NOT NULL
);

CREATE TABLE {p}jobs (
    digest {bytes} PRIMARY KEY,
    queue {bytes} NOT NULL,
    value {bytes} NOT NULL
);

CREATE TABLE {p}job_sets (
    name {bytes} NOT NULL,
    sort {ascii} NOT NULL,
    id {bytes} NOT NULL,
    PRIMARY KEY (name, sort)
){compact};

CREATE TABLE {p}job_events (
    queue {bytes} NOT NULL,
    change bigint NOT NULL,
    events {bytes} NOT NULL,
    PRIMARY KEY (queue, change)
);
