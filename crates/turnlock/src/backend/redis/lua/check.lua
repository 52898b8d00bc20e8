#!lua flags=no-writes
-- Answers with the commands that this account may not run, and with `INFO memory` if it may run that.
-- Redis does not undo a script that fails halfway, so a missing right has to show before the first lock.
-- KEYS[1] is a key under the prefix. Nothing is run on it.

local key = KEYS[1]

-- The check raises an error for a command that was renamed away.
local function allowed(command)
  local known, answer = pcall(redis.acl_check_cmd, unpack(command))
  return known and answer
end

local missing = {}
for _, command in ipairs({
  {'time'}, {'publish', ARGV[1], ''},
  {'get', key}, {'set', key, ''}, {'del', key}, {'exists', key}, {'pexpireat', key, '0'}, {'pexpiretime', key},
  {'hget', key, ''}, {'hmget', key, ''}, {'hexists', key, ''}, {'hset', key, '', ''}, {'hdel', key, ''},
  {'zadd', key, '0', ''}, {'zrem', key, ''}, {'zcard', key}, {'zrank', key, ''}, {'zscore', key, ''},
  {'zrange', key, '0', '0'}, {'zdiff', '1', key},
}) do
  if not allowed(command) then missing[#missing + 1] = '+' .. command[1] end
end
return {missing, allowed({'info', 'memory'}) and redis.call('INFO', 'memory') or ''}
