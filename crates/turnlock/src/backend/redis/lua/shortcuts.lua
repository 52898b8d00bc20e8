-- Shortcuts for taking a free lock, and for a release with nobody or an exclusive waiter next. They do what
-- calls.lua would. Lua builds every function of a script anew on each run, which for the rest of it costs as
-- much as the work.

do
  local main, queue, leases, entries = unpack(KEYS, 1, 4)
  local name, id = ARGV[1], ARGV[4]

  if name == 'add' and call('EXISTS', main, queue, leases, entries) == 0 then
    local ticket, deadline = take_ticket(0), digits(now + lease)
    call('SET', main, CLAIM, 'PXAT', deadline)
    call('ZADD', queue, ticket, id)
    call('ZADD', leases, deadline, id)
    call('HSET', entries, id, ARGV[6], id .. ':channel', own_channel)
    call('PEXPIREAT', queue, deadline)
    call('PEXPIREAT', leases, deadline)
    call('PEXPIREAT', entries, deadline)
    return {{ticket, 0, lease, '', {}}, own_messages}
  end

  local front = name == 'remove' and try('ZRANGE', queue, '0', '1', 'WITHSCORES') or {}
  if front[1] and front[1] == id and tonumber(front[2]) == tonumber(ARGV[5]) and try('GET', main) == CLAIM then
    local heir = front[3] or ''
    local fields = try('HMGET', entries, 'unclaimed', id .. ':mark', heir .. ':mark', id, heir, heir .. ':channel')
    local unclaimed, mark, heirs_mark, record, heirs_record, channel = unpack(fields or {})
    local sound = record and not unclaimed and not mark

    if sound and not front[3] then
      call('DEL', main, queue, leases, entries)
      return {1, own_messages}
    end

    if sound and channel and not heirs_mark and string.find(heirs_record or '', '^{"v":1,"mode":"exclusive"') then
      local soonest = tonumber((try('ZRANGE', leases, '0', '0', 'WITHSCORES') or {})[2] or now)
      -- The keys expire with the last lease, so that one's removal has more to do.
      if soonest > now and soonest <= horizon and call('ZRANGE', leases, '-1', '-1')[1] ~= id then
        call('ZREM', queue, id)
        call('ZREM', leases, id)
        call('HDEL', entries, id, id .. ':channel')
        post(channel, heir, {front[4], 0, soonest - now, '', {}})
        return {1, own_messages}
      end
    end
  end
end

