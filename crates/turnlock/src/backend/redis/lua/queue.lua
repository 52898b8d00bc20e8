-- One lock's keys, and the reading of them. The script is this file, wake.lua, upkeep.lua and calls.lua.
--
--   main     string      CLAIM while the queue has entries, unless somebody else has the key
--   queue    sorted set  id -> ticket
--   leases   sorted set  id -> deadline, in Unix milliseconds
--   entries  hash        id -> record, id:channel -> where its owner listens, id:mark -> broken or gone,
--                        unclaimed -> 1 while the queue waits for the main key

local CLAIM = 'turnlock:1'

local call = redis.call
local clock = call('TIME')
local micros = clock[1] * 1000000 + clock[2]
local now = math.floor(micros / 1000)
local lease = tonumber(ARGV[2])
-- No lease is longer than a day, so a later deadline is corrupt.
local horizon = now + 86400000

-- The lock that `open` was last given.
local main, queue, leases, entries
local size     -- how many entries it has
local claimed  -- whether the main key is this queue's
local obstacle -- 'foreign' or 'unreadable' if the main key is somebody else's
local soonest  -- no entry expires before this

-- Lua's own formatting would round a ticket.
local function digits(number)
  return string.format('%.0f', number)
end

-- Like `call`, but nil for a key of another type.
local function try(...)
  local answer = redis.pcall(...)
  if type(answer) ~= 'table' then return answer end
  if not string.find(answer.err, 'WRONGTYPE', 1, true) then error(answer) end
  return nil
end

local function id_at(rank)
  return call('ZRANGE', queue, rank, rank)[1]
end

local function score_at(key, rank)
  return tonumber(call('ZRANGE', key, rank, rank, 'WITHSCORES')[2])
end

-- 'broken' or 'gone' if the entry's owner must give it up.
local function flaw(id)
  local fields = call('HMGET', entries, id, id .. ':mark')
  return not fields[1] and 'gone' or fields[2]
end

-- An entry's ticket, its rank, the milliseconds until anything can expire, the obstacle, and the tickets
-- and records of the nearest `depth` entries ahead.
local function view(rank, depth)
  local rows = call('ZRANGE', queue, math.max(rank - depth, 0), rank, 'WITHSCORES')
  local ticket = table.remove(rows)
  table.remove(rows)
  for i = 1, #rows, 2 do
    rows[i], rows[i + 1] = rows[i + 1], call('HGET', entries, rows[i]) or ''
  end
  return {ticket, rank, math.min(soonest, horizon) - now, obstacle or '', rows}
end

