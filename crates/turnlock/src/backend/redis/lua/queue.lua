-- The lock that a call is about, and the reading of its queue.

-- The lock that `open` was last given.
local main, queue, leases, entries
local size     -- how many entries it has
local claimed  -- whether the main key is this queue's
local obstacle -- 'foreign' or 'unreadable' if the main key is somebody else's
local soonest  -- no entry expires before this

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

