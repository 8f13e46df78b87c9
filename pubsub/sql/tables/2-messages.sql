-- Version 2's changes to the tables of messages and groups.

-- Timers.
ALTER TABLE {p}outbox ADD COLUMN timer {bytes};
ALTER TABLE {p}delayed ADD COLUMN timer {bytes};
ALTER TABLE {p}delayed ADD COLUMN uuid_digest {bytes};
CREATE INDEX {i}delayed_uuids ON {p}delayed (uuid_digest) WHERE uuid_digest IS NOT NULL;

-- What shows that the database has gone back in time, or that its clock has jumped.
ALTER TABLE {p}groups ADD COLUMN clock double precision NOT NULL DEFAULT 0;
ALTER TABLE {p}members ADD COLUMN stamp bigint NOT NULL DEFAULT 0;
ALTER TABLE {p}members ADD COLUMN lease double precision NOT NULL DEFAULT 0;
ALTER TABLE {p}members ADD COLUMN booted double precision NOT NULL DEFAULT 0;

-- Held messages that need no row in `pending`.
ALTER TABLE {p}members ADD COLUMN runs {bytes};
ALTER TABLE {p}members ADD COLUMN runs_start bigint;
ALTER TABLE {p}members ADD COLUMN runs_size bigint NOT NULL DEFAULT 0;
