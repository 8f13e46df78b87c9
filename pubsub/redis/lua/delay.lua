-- Stores messages until they are due.
-- ARGV: the entries, as MessagePack.
--#include _delays

store_all(cmsgpack.unpack(ARGV[1]))
