-- Lists a member, and makes its group if need be. The last of KEYS is `members`.
-- Arguments: the id to start after, the member's name, and its lease in ms.
-- Returns whether the group is new, its place, and the stream's length.
--#include _member

-- What later steps need is tried now, so that a Redis that lacks it is refused at the start.
if not redis.REDIS_VERSION_NUM then return redis.error_reply('UNFIT it is older than Redis 7') end
if redis.pcall('TIME').err then return redis.error_reply('UNFIT this user may not run TIME') end
local key = KEYS[2]
for command in string.gmatch('DEL EXISTS HDEL HEXISTS HGET HGETALL HLEN HMGET HRANDFIELD HSET '
  .. 'PEXPIRE PTTL UNLINK XACK XADD XCLAIM XPENDING XRANGE XREVRANGE ZADD ZCARD ZCOUNT ZMSCORE '
  .. 'ZRANGE ZREM ZREMRANGEBYSCORE', '%S+') do
  local words, is_valid, is_allowed = {command}, false, false
  repeat  -- Newer versions check the number of arguments too.
    words[#words + 1] = key
    is_valid, is_allowed = pcall(redis.acl_check_cmd, unpack(words))
  until is_valid or #words > 6
  if not is_allowed then return redis.error_reply('NOPERM this user may not run ' .. command) end
end

local after, name, lease = unpack(args)
local is_new = groups()[group] == nil
-- A full Redis refuses only a script's first write, so that is one that needs no memory. This
-- script cannot say allow-oom instead, since Redis 6 would not get as far as naming its version.
redis.call('UNLINK', unpack(KEYS, is_new and 2 or #KEYS - 1, #KEYS - 1))
if is_new then
  redis.call('XGROUP', 'CREATE', stream, group, after, 'MKSTREAM')
  if after == '$' or after == '0-0' then
    local info = stream_info()
    local read = info['entries-added'] - (after == '$' and 0 or info.length)
    redis.call('XGROUP', 'SETID', stream, group, after, 'ENTRIESREAD', read)
  end
end
be_listed(KEYS[#KEYS], name, lease)
return {is_new and 1 or 0, groups()[group]['last-delivered-id'], redis.call('XLEN', stream)}
