-- Sending a message to an entry's owner.

-- Messages for the caller go back with the answer. Valkey 9.0 and 9.1 garble a message to the connection
-- that publishes it, and every later reply would then be taken for that of another call.
local own_channel, own_messages = ARGV[3], {}

-- A view has the form of a reply, so that the client needs one parser.
local function resp(value)
  if type(value) == 'number' then return ':' .. digits(value) .. '\r\n' end
  if type(value) == 'string' then return '$' .. #value .. '\r\n' .. value .. '\r\n' end
  local parts = {}
  for i, part in ipairs(value) do parts[i] = resp(part) end
  return '*' .. #parts .. '\r\n' .. table.concat(parts)
end

local function post(channel, id, view)
  local message = view and id .. resp(view) or id
  if channel == own_channel then
    own_messages[#own_messages + 1] = message
  else
    -- A channel that this account may not use must not fail a release.
    redis.pcall('PUBLISH', channel, message)
  end
end

