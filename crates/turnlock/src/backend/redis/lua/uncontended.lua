-- Shortcuts for taking a free lock and for releasing one that nobody waits for. They do what calls.lua would.
-- Lua builds every function of a script anew on each run, which for the rest of it costs as much as the work.

do
  local main, queue, leases, entries = unpack(KEYS, 1, 4)
  local name, id = ARGV[1], ARGV[3]

  if name == 'add' and call('EXISTS', main, queue, leases, entries) == 0 then
    local ticket, deadline = take_ticket(0), digits(now + lease)
    call('SET', main, CLAIM, 'PXAT', deadline)
    call('ZADD', queue, ticket, id)
    call('ZADD', leases, deadline, id)
    call('HSET', entries, id, ARGV[5], id .. ':channel', ARGV[6])
    call('PEXPIREAT', queue, deadline)
    call('PEXPIREAT', leases, deadline)
    call('PEXPIREAT', entries, deadline)
    return {ticket, 0, lease, '', {}}
  end

  if name == 'remove' then
    local front = try('ZRANGE', queue, '0', '1', 'WITHSCORES') or {}
    if #front == 2 and front[1] == id and tonumber(front[2]) == tonumber(ARGV[4]) and try('GET', main) == CLAIM then
      local marks = try('HMGET', entries, 'unclaimed', id .. ':mark')
      if marks and not marks[1] and not marks[2] then
        call('DEL', main, queue, leases, entries)
        return 1
      end
    end
  end
end

