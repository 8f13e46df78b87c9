-- Acks entries that have no lane. Arguments: their ids.
--#include _member

return redis.call('XACK', stream, group, unpack(args))
