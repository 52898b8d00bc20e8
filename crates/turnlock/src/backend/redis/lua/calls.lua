-- The calls. Each is safe to repeat.

-- Above the whole queue even if the counter was lost, so that nothing is ever put ahead of an entry.
local function next_ticket()
  local tail = size > 0 and score_at(queue, '-1') or 0
  if tail >= TICKET_LIMIT then
    -- No ticket fits behind these, so they get new ones in the same order.
    local corrupt = call('ZRANGE', queue, digits(TICKET_LIMIT), '+inf', 'BYSCORE')
    tail = #corrupt < size and score_at(queue, -#corrupt - 1) or 0
    for _, id in ipairs(corrupt) do
      tail = tonumber(take_ticket(tail))
      call('ZADD', queue, digits(tail), id)
    end
  end
  return take_ticket(tail)
end

local function renew(id)
  call('ZADD', leases, digits(now + lease), id)
  cover(size == 1 and now + lease or nil)
end

local function remove(id, seats)
  local rank = id and size > 0 and call('ZRANK', queue, id)
  if not rank then return end
  if size == 1 then return vacate() end
  seats = seats or room(id)
  local expires_last = call('ZRANK', leases, id) == size - 1
  drop(id)
  if expires_last then cover() end
  wake_after(rank, seats)
end

local function id_with(ticket)
  return call('ZRANGE', queue, ticket, ticket, 'BYSCORE', 'LIMIT', '0', '1')[1]
end

-- Like `flaw`, for an entry that may not exist. `ticket` is empty until its owner knows it. An add that lands
-- late can bring an id back with another ticket, and that is not the owner's entry.
local function ailment(id, ticket)
  local score = tonumber(call('ZSCORE', queue, id) or '')
  if not score or (ticket ~= '' and score ~= tonumber(ticket)) then return 'gone' end
  return flaw(id)
end

local calls = {}

function calls.read(id, depth)
  open(1)
  local rank = call('ZRANK', queue, id)
  return rank and not flaw(id) and view(rank, depth)
end

function calls.add(id, depth, record)
  open(1)
  local rank = size > 0 and call('ZRANK', queue, id)
  if not rank then
    call('ZADD', queue, next_ticket(), id)
    call('HSET', entries, id, record, id .. ':channel', own_channel)
    if obstacle then call('HSET', entries, 'unclaimed', '1') end
    rank, size, claimed, soonest = size, size + 1, not obstacle, math.min(soonest, now + lease)
  elseif flaw(id) then
    return false
  end
  renew(id)
  return view(rank, depth)
end

-- Answers 1 if the entry was still its owner's, and 0 if it had gone.
function calls.remove(id, ticket)
  open(1)
  local gone = ailment(id, ticket) == 'gone'
  remove(id)
  return gone and 0 or 1
end

-- Takes an id and a ticket for each lock, and answers with the index and the flaw of each unsound one.
function calls.heartbeat(...)
  local given, unsound = {...}, {}
  for i = 1, #given / 2 do
    local id, ticket = given[2 * i - 1], given[2 * i]
    open(4 * i - 3)
    local found = ailment(id, ticket)
    if found ~= 'gone' then renew(id) end
    if found then unsound[#unsound + 1] = {i - 1, found} end
  end
  return unsound
end

-- The time, the obstacle, and the ticket, record and brokenness of each entry up to a rank.
function calls.inspect(last)
  open(1)
  local rows, found = call('ZRANGE', queue, '0', last, 'WITHSCORES'), {}
  for i = 1, #rows, 2 do
    local fields = call('HMGET', entries, rows[i], rows[i] .. ':mark')
    found[#found + 1] = {rows[i + 1], fields[1] or '', fields[2] and 1 or 0}
  end
  return {digits(micros), obstacle or '', found}
end

function calls.mark_broken(ticket)
  open(1)
  local id = id_with(ticket)
  if not id or flaw(id) then return end
  call('HSET', entries, id .. ':mark', 'broken')
  tell(id)
end

function calls.evict(ticket)
  open(1)
  local id = id_with(ticket)
  if id then tell(id) end
  -- Clients may have found it unreadable, and so exclusive, however its record starts.
  remove(id, 1)
end

local answer = calls[ARGV[1]](unpack(ARGV, 4))
for key, at in pairs(expiries) do call('PEXPIREAT', key, at) end
return {answer or false, own_messages}
