-- The start of the script, whose other parts script.rs lists in order.
--
-- ARGV is a call's name, the caller's lease in milliseconds, its channel, then the call's own arguments.
-- The reply is the call's answer, and the messages for the caller. KEYS is four keys for each lock, and
-- for `add` the ticket counter:
--
--   main     string      CLAIM while the queue has entries, unless somebody else has the key
--   queue    sorted set  id -> ticket
--   leases   sorted set  id -> deadline, in Unix milliseconds
--   entries  hash        id -> record, id:channel -> where its owner listens, id:mark -> broken or gone,
--                        unclaimed -> 1 while the queue waits for the main key

local CLAIM = 'turnlock:1'

-- A score counts exactly only up to 2^53. Tickets are far below that unless they are corrupt.
local TICKET_LIMIT = 9e15

local call = redis.call
local clock = call('TIME')
local micros = clock[1] * 1000000 + clock[2]
local now = math.floor(micros / 1000)
local lease = tonumber(ARGV[2])

-- No lease is longer than a day, so a later deadline is corrupt.
local horizon = now + 86400000

-- Lua's own formatting would round a ticket.
local function digits(number)
  return string.format('%.0f', number)
end

-- Like `call`, but nil for a key of another type.
local function try(...)
  local answer = redis.pcall(...)
  if type(answer) ~= 'table' or not answer.err then return answer end
  if not string.find(answer.err, 'WRONGTYPE', 1, true) then error(answer) end
  return nil
end

-- Takes a ticket that is above the counter and above `tail`, and not below the clock.
local function take_ticket(tail)
  local counter = KEYS[5]
  local previous = tonumber(try('GET', counter) or '') or 0
  if previous > tail and previous < TICKET_LIMIT then tail = previous end
  local ticket = digits(math.max(math.floor(tail) + 1, micros))
  call('SET', counter, ticket)
  return ticket
end

