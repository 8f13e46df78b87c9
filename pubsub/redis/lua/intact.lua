-- Tells whether the stream has gone back in time.
-- ARGV: a witness. Returns whether the stream still has the history that led up to it.
--#include _stream _witness

return is_intact(ARGV[1]) and 1 or 0
