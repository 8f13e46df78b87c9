-- Adding an entry in Watermill's format. Returns its id, or an error as a table.

local function add_entry(stream, uuid, metadata, payload, key)
  if key == '' then
    return redis.pcall('XADD', stream, '*', '_watermill_message_uuid', uuid,
      'metadata', metadata, 'payload', payload)
  end
  return redis.pcall('XADD', stream, '*', '_watermill_message_uuid', uuid,
    'metadata', metadata, 'payload', payload, 'key', key)
end
