-- Telling waiters that their turn may have come. This only picks whom to tell: each client decides from
-- the queue whether it holds, so a message too many is harmless and one too few is a delay.

-- Further back, a message would be large, so it only says to read the queue.
local DEEPEST_PUSHED_VIEW = 16

-- Sends an entry's owner its view, given its rank, or else word to read the queue.
local function tell(id, rank)
  local channel = call('HGET', entries, id .. ':channel')
  if not channel then return end
  post(channel, id, rank and rank <= DEEPEST_PUSHED_VIEW and not flaw(id) and view(rank, rank))
end

-- How many entries like this one can hold together.
local function room(id)
  local record = call('HGET', entries, id) or ''
  if string.find(record, '^{"v":1,"mode":"shared"') then return math.huge end
  return math.max(tonumber(string.match(record, '^{"v":1,"mode":"permit","permits":(%d+)') or 1), 1)
end

-- Visits the entries that can hold together with the head, from a rank on.
local function each_in_front(from, visit)
  local head = id_at('0')
  if not head then return end
  local seats = room(head)
  for rank = from, math.min(seats, size) - 1 do
    local id = rank == 0 and head or id_at(rank)
    if rank > 0 and room(id) ~= seats then return end
    visit(id, rank)
  end
end

local function wake_front()
  local head = id_at('0')
  if not head then return end
  -- Nobody announces the end of an obstacle, so the head has to learn that it is the one to poll.
  if obstacle then tell(head, 0) else each_in_front(0, tell) end
end

-- Wakes only those that an entry with this rank and this room may have held up.
local function wake_after(rank, seats)
  if rank == 0 and (obstacle or seats == 1) then return wake_front() end
  local head = not obstacle and id_at('0')
  if not head then return end
  local front_seats = room(head)
  if rank >= front_seats or (rank > 1 and room(id_at(rank - 1)) ~= front_seats) then return end
  -- One of the front's own kind frees just its last seat.
  each_in_front(seats == front_seats and seats - 1 or rank, tell)
end

