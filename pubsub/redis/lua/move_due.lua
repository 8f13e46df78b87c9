-- Returns the id of the entry in `wake`, and if any message is left, the µs until it is due.
--#include _delays

move()
local first = redis.call('ZRANGE', KEYS[2], 0, 0, 'WITHSCORES')[2]
return {(redis.call('XRANGE', KEYS[4], '-', '+')[1] or {'0-0'})[1], first and (first - now) * 1000}
