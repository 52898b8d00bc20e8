-- What every call does first: drop the dead, mend what was changed by hand, and claim the main key.

local function drop(id)
  size = size - call('ZREM', queue, id)
  call('ZREM', leases, id)
  call('HDEL', entries, id, id .. ':channel', id .. ':mark')
end

-- When each key is to expire. That is set last: on Redis 7.0, PEXPIREAT deletes a key at once if its time
-- has come since the script began.
local expiries = {}

-- Makes every key end with the last lease: none goes under a living client, and none outlasts the dead.
local function cover(deadline)
  local at = digits(math.min(deadline or score_at(leases, '-1'), horizon))
  if claimed then call('SET', main, CLAIM, 'PXAT', at) end
  expiries[queue], expiries[leases], expiries[entries] = at, at, at
end

local function vacate()
  if claimed then call('DEL', main, queue, leases, entries) else call('DEL', queue, leases, entries) end
  size, claimed = 0, false
end

-- Counts with a helper key, which is worthless if it has another type.
local function count(command, key, ...)
  local answer = try(command, key, ...)
  if not answer then call('DEL', key) end
  return answer or 0
end

-- An entry without a lease would never expire. Its owner may be alive, so it gets the longest there was.
local function match_leases()
  local deadline = digits(math.max(call('PEXPIRETIME', queue), now + lease))
  for _, id in ipairs(call('ZDIFF', '2', queue, leases)) do call('ZADD', leases, deadline, id) end
  for _, id in ipairs(call('ZDIFF', '2', leases, queue)) do
    tell(id)
    drop(id)
  end
end

-- Another library may have had the lock meanwhile, so the holders have lost it. Their entries stay until
-- they let go, but are no longer renewed.
local function lose_claim()
  each_in_front(0, function(id)
    call('HSET', entries, id .. ':mark', 'gone')
    tell(id)
  end)
  call('HSET', entries, 'unclaimed', '1')
  claimed = false
end

-- Selects the lock whose four keys start at KEYS[first].
local function open(first)
  main, queue, leases, entries = unpack(KEYS, first, first + 3)
  local value = try('GET', main)
  size = count('ZCARD', queue)
  claimed = size > 0 and count('HEXISTS', entries, 'unclaimed') == 0
  local changed = claimed and value ~= CLAIM
  if changed then lose_claim() end

  -- A claim whose queue is lost, or is of a newer format, may still have a holder.
  obstacle = nil
  if not claimed and value ~= false then
    obstacle = string.find(value or '', '^turnlock:') and 'unreadable' or 'foreign'
  end

  soonest = horizon
  if size > 0 then
    if count('ZCARD', leases) ~= size then
      match_leases()
      changed = true
    end
    soonest = score_at(leases, '0')
    if soonest <= now then
      for _, id in ipairs(call('ZRANGE', leases, '-inf', digits(now), 'BYSCORE')) do drop(id) end
      match_leases()
      soonest = score_at(leases, '0') or horizon
      changed = true
    end
  end
  if size == 0 then return vacate() end

  if not claimed and not obstacle then
    call('HDEL', entries, 'unclaimed')
    claimed, changed = true, true
  end
  if changed then
    cover()
    wake_front()
  end
end

