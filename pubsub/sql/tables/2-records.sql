-- The store. An id is the length of the space's name in two bytes, that name, and the key.

CREATE TABLE {p}records (
    id {bytes} PRIMARY KEY,
    space {bytes} NOT NULL,
    value {bytes} NOT NULL,
    expires double precision NOT NULL
);
CREATE INDEX {i}records_spaces ON {p}records (space);
CREATE INDEX {i}records_expires ON {p}records (expires);
