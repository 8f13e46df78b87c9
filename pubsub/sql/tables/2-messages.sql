-- Timers, and what lets a member notice that the database or its clock has gone back in time.

ALTER TABLE {p}outbox ADD COLUMN timer {bytes};
ALTER TABLE {p}delayed ADD COLUMN timer {bytes};
ALTER TABLE {p}groups ADD COLUMN clock double precision NOT NULL DEFAULT 0;
ALTER TABLE {p}members ADD COLUMN stamp bigint NOT NULL DEFAULT 0;
ALTER TABLE {p}members ADD COLUMN lease double precision NOT NULL DEFAULT 0;
