-- `Reservation.apply`, of headrace/backend/_reservations.py, which explains the names.
--#include _records

local SLICES, LONGEST_CLAIM, GRACE, SHORTEST_POLL, LONGEST_POLL = 100, 1, 0.25, 0.002, 0.05

local function load_meter(value, now, own_claim)
  local stored = value and cmsgpack.unpack(value) or {now, {}, {}, {}}
  local shift = math.min(now - stored[1], 0)
  local function live(pairs_list, except)
    local kept = {}
    for _, pair in ipairs(pairs_list) do
      if pair[2] + shift > now and pair[1] ~= except then
        kept[#kept + 1] = {pair[1], pair[2] + shift}
      end
    end
    return kept
  end
  return {spent = live(stored[2]), due = live(stored[3]), claims = live(stored[4], own_claim)}
end

local function store_meter(space, key, meter, now)
  local ends = now
  for _, pairs_list in pairs(meter) do
    for _, pair in ipairs(pairs_list) do ends = math.max(ends, pair[2]) end
  end
  local value = cmsgpack.pack({now, meter.spent, meter.due, meter.claims})
  put(space, {key}, {value}, math.ceil(ends * 1000))
end

local function lane_of(meter, use)
  for _, lane in ipairs(meter.due) do
    if lane[1] == use.lane then return lane end
  end
end

local function allowed_at(meter, use, rank, now)
  if not use.limit then return now end
  local start, total, lane, is_outranked = now, use.amount, lane_of(meter, use), false
  for i = #meter.spent, 1, -1 do
    total = total + meter.spent[i][1]
    if total > use.limit then start = meter.spent[i][2] break end
  end
  if lane and use.spacing ~= 0 then start = math.max(start, lane[2] - use.ahead) end
  for _, claim in ipairs(meter.claims) do
    if claim[1] > rank then start, is_outranked = math.max(start, claim[2] - GRACE), true end
  end
  if not is_outranked then return start end
  return start + math.min(math.max(use.period / use.limit, SHORTEST_POLL), LONGEST_POLL)
end

local function spend(meter, use, now)
  local lane = lane_of(meter, use)
  if lane then
    lane[2] = lane[2] + use.spacing
  elseif use.spacing ~= 0 then
    table.insert(meter.due, {use.lane, now + use.spacing})
  end
  local function slice(time) return math.floor(time / (use.period / SLICES)) end
  local spent, amount, ends = meter.spent, use.amount, (use.since or now) + use.lasts
  local index = #spent + 1
  while index > 1 and slice(spent[index - 1][2]) >= slice(ends) do index = index - 1 end
  if spent[index] and slice(spent[index][2]) == slice(ends) then
    local earlier = table.remove(spent, index)
    amount, ends = amount + earlier[1], math.max(ends, earlier[2])
  end
  if amount > 0 then table.insert(spent, index, {amount, ends}) end
end

-- Returns the time and the wait as text, since Redis would cut off a number's fraction, and the key.
local function reserve(space, uses, rank, claim, patience)
  local time = redis.call('TIME')
  local now, meters, wait, refused = time[1] + time[2] / 1e6, {}, 0, nil
  for _, use in ipairs(uses) do
    meters[use.key] = load_meter(get(space, {use.key})[1], now, claim)
  end
  for _, use in ipairs(uses) do
    wait = allowed_at(meters[use.key], use, rank, now) - now
    if wait > 0 then refused = use.key break end
  end
  if not refused then
    for _, use in ipairs(uses) do spend(meters[use.key], use, now) end
  elseif wait <= patience then
    table.insert(meters[refused].claims, {claim, now + math.min(wait, LONGEST_CLAIM) + GRACE})
  end
  for key, meter in pairs(meters) do store_meter(space, key, meter, now) end
  return {string.format('%.17g', now), string.format('%.17g', wait), refused}
end
