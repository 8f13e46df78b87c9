-- Returns the stream's last id, how many entries it has ever been given, and its groups' names.
--#include _stream

local info, names = stream_info(), {}
for name in pairs(groups()) do names[#names + 1] = name end
return {info['last-generated-id'] or '0-0', info['entries-added'], names}
