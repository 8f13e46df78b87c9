"""Every step of a job's life, as one Lua script that takes many steps a call.

KEYS[1] is the queue's prefix, whose hash tag keeps all its keys in one slot. Then come the keys in
`QUEUE_KEYS`, and those of the steps' jobs. ARGV is keep_for in milliseconds, then five values for
each step: its name, a job id and three arguments. The keys are listed in docs/jobs.md; a change to
them needs a new version in the prefix.

The caller cannot name the tallies and the overdue jobs, which depend on Redis's clock. That is safe
because no key has the prefix as its name: while a slot is migrated, both nodes answer TRYAGAIN to a
command of several keys that lacks one, so the script never sees half a queue.
"""

from headrace.jobs._store import BUCKET_SECONDS, BUCKETS, NEVER_RAN, WORKER_DIED

EVENTS_KEPT = 1000
QUEUE_KEYS = ("queued", "running", "meta", "deadlines", "changes", "interrupts")

STEPS = (
    f"""
local BUCKET, BUCKETS, EVENTS_KEPT = {BUCKET_SECONDS * 1000}, {BUCKETS}, {EVENTS_KEPT}
local WORKER_DIED, NEVER_RAN = '{WORKER_DIED}', '{NEVER_RAN}'
"""
    """
local prefix, keep_for = KEYS[1], ARGV[1]
local queued, running, meta, deadlines = unpack(KEYS, 2, 5)
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local FINAL = {done = true, failed = true, cancelled = true, expired = true}
local events, counts, last_end, recent = {changes = {}, interrupts = {}}, {}, nil, nil

local function tell(channel, job) table.insert(events[channel], job.id) end

local function count(name, amount) counts[name] = (counts[name] or 0) + amount end

local function set(job, ...)
  local fields = {...}
  for i = 1, #fields, 2 do job[fields[i]] = fields[i + 1] end
  redis.call('HSET', job.key, ...)
end

local function move(job, state, ...)
  if job.state == 'running' then redis.call('SREM', running, job.id)
  else redis.call('ZREM', queued, job.id) end
  if job.deadline ~= '' then
    if state == 'queued' then redis.call('ZADD', deadlines, job.deadline, job.id)
    else redis.call('ZREM', deadlines, job.id) end
  end
  if state == 'running' then redis.call('SADD', running, job.id)
  elseif state == 'queued' then redis.call('ZADD', queued, job.number, job.id) end
  set(job, 'state', state, ...)
  tell('changes', job)
end

local function end_as(job, state, interrupt, ...)
  if interrupt and job.state == 'running' then tell('interrupts', job) end
  if job.started and (state == 'done' or state == 'failed') then
    last_end = last_end or tonumber(redis.call('HGET', meta, 'last_end')) or 0
    count('ended', 1)
    count('failed', state == 'failed' and 1 or 0)
    count('attempts', job.attempts)
    count('ran', now - job.started)
    count('busy', now - math.max(job.started, last_end))
    last_end = now
  end
  move(job, state, ...)
  if state == 'done' or state == 'failed' then redis.call('PEXPIRE', job.key, keep_for) end
end

local function add(id, ttl)
  local job = {id = id, key = prefix .. 'job:' .. id}
  set(job, 'state', 'queued', 'attempts', 0, 'submitted', now,
    'number', redis.call('HINCRBY', meta, 'number', 1),
    'deadline', ttl == '' and '' or now + ttl)
  return job
end

local function find(id)
  local job = {id = id, key = prefix .. 'job:' .. id}
  local fields = redis.call('HGETALL', job.key)
  if #fields == 0 then return nil end
  for i = 1, #fields, 2 do job[fields[i]] = fields[i + 1] end
  if job.state == 'queued' and job.deadline ~= '' and tonumber(job.deadline) <= now then
    end_as(job, 'expired')
  end
  return job
end

local function brief(job) return {job.state, tonumber(job.attempts), job.error or ''} end

local function tally()
  if not recent then
    recent = {}
    for age = 0, BUCKETS - 1 do
      local key = prefix .. 'tally:' .. (math.floor(now / BUCKET) - age)
      for _, value in ipairs(redis.call('HGETALL', key)) do table.insert(recent, value) end
    end
  end
  return recent
end

local steps = {}

function steps.create(id, ttl)
  local job = find(id)
  if not job then
    local paused = redis.call('HGET', meta, 'paused')
    if paused then return paused end
    job = add(id, ttl)
    redis.call('PEXPIRE', job.key, keep_for)
  end
  return (not job.sent and job.state == 'queued') and 1 or 0
end

function steps.confirm(id)
  local job = find(id)
  if job and not job.sent and job.state == 'queued' then
    move(job, 'queued', 'sent', 1)
    redis.call('PERSIST', job.key)
  end
end

function steps.claim(id, uuid, run, max_attempts)
  local job = find(id) or add(id, '')
  if job.uuid and job.uuid ~= uuid then return end
  if FINAL[job.state] or job.run == run then
    if not job.uuid then set(job, 'uuid', uuid) end
    if FINAL[job.state] then redis.call('PEXPIRE', job.key, keep_for, 'NX') end
  elseif tonumber(job.attempts) >= tonumber(max_attempts) then
    local reason = job.state == 'running' and WORKER_DIED or job.error or NEVER_RAN
    end_as(job, 'failed', true, 'error', reason, 'uuid', uuid)
  else
    if not job.started then
      count('started', 1)
      count('waited', now - job.submitted)
    end
    if not job.sent then redis.call('PERSIST', job.key) end
    move(job, 'running', 'attempts', job.attempts + 1, 'uuid', uuid, 'run', run, 'started', now,
      'sent', 1, 'deadline', '', 'stage', '')
  end
  return brief(job)
end

function steps.progress(id, run, stage)
  local job = find(id)
  if job and job.state == 'running' and job.run == run then
    set(job, 'stage', stage)
    tell('changes', job)
  end
end

function steps.finish(id, run, outcome, detail)
  local job = find(id)
  if not job then return end
  if FINAL[job.state] then
    redis.call('PEXPIRE', job.key, keep_for, 'NX')
  elseif outcome == 'done' then
    end_as(job, 'done', job.run ~= run, 'result', detail, 'error', '')
  elseif job.run == run and outcome == 'failed' then
    end_as(job, 'failed', false, 'error', detail)
  elseif job.run == run and job.state == 'running' then
    if outcome == 'refund' then move(job, 'queued', 'stage', '', 'attempts', job.attempts - 1)
    else move(job, 'queued', 'stage', '', 'error', detail) end
  end
  return brief(job)
end

function steps.cancel(id)
  local job = find(id)
  if not job then return end
  if FINAL[job.state] then return 0 end
  end_as(job, 'cancelled', true)
  return 1
end

function steps.read(id)
  local job = find(id)
  if not job then return end
  return {brief(job), job.stage or '', job.result or '',
    redis.call('ZCOUNT', queued, '-inf', '(' .. job.number), now - (job.started or now),
    job.deadline ~= '' and job.deadline - now, tally()}
end

function steps.overview()
  return {redis.call('ZCARD', queued), redis.call('SCARD', running),
    redis.call('HGET', meta, 'paused'), tally()}
end

function steps.pause(_, reason)
  if reason == '' then redis.call('HDEL', meta, 'paused')
  else redis.call('HSET', meta, 'paused', reason) end
end

for _, id in ipairs(redis.call('ZRANGEBYSCORE', deadlines, '-inf', now, 'LIMIT', 0, 200)) do
  redis.call('ZREM', deadlines, id)
  find(id)  -- which expires it, so that it no longer counts as ahead of others
end

local replies = {}
for i = 2, #ARGV, 5 do
  table.insert(replies, steps[ARGV[i]](ARGV[i + 1], ARGV[i + 2], ARGV[i + 3], ARGV[i + 4]) or false)
end

if last_end then redis.call('HSET', meta, 'last_end', last_end) end
if next(counts) then
  local key = prefix .. 'tally:' .. math.floor(now / BUCKET)
  for name, amount in pairs(counts) do redis.call('HINCRBY', key, name, amount) end
  redis.call('PEXPIRE', key, BUCKET * BUCKETS)
end
for channel, ids in pairs(events) do
  if #ids > 0 then
    redis.call('XADD', prefix .. channel, 'MAXLEN', '~', EVENTS_KEPT, '*', 'ids', cjson.encode(ids))
    redis.call('PEXPIRE', prefix .. channel, BUCKET * BUCKETS)
  end
end
return replies
"""
)
