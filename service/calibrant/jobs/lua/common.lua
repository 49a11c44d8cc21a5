-- Put before every script. A script takes one JSON object and runs atomically, on Redis's clock.
-- docs/architecture.md lists the keys.
local args = cjson.decode(ARGV[1])
local clock = redis.call('TIME')
local now = clock[1] + clock[2] / 1e6

local function key(...)
  return 'calibrant:' .. table.concat({...}, ':')
end

local function read_hash(name)
  local flat, fields = redis.call('HGETALL', name), {}
  for i = 1, #flat, 2 do fields[flat[i]] = flat[i + 1] end
  return fields
end

local function count(name, amount)
  redis.call('HINCRBYFLOAT', key('counters'), name, amount or 1)
end

local function live_workers(queue)
  return redis.call('ZCOUNT', key('servers', queue), now, '+inf')
end

local function is_active(state)
  return state == 'queued' or state == 'running'
end

local function emit(job, event)
  local number = redis.call('HINCRBY', key('job', job), 'events', 1)
  event.time = now
  redis.call('XADD', key('events', job), 'MAXLEN', '~', 2000, number .. '-0', 'event', cjson.encode(event))
end

local function set_state(job, state, message, code)
  local before, number = unpack(redis.call('HMGET', key('job', job), 'state', 'number'))
  if before then redis.call('ZREM', key('jobs', 'state', before), job) end
  redis.call('ZADD', key('jobs', 'state', state), number, job)
  redis.call('HSET', key('job', job), 'state', state)
  emit(job, {kind = 'state', state = state, message = message or state, code = code})
end

local function tally(job, measure, subject, amount)
  redis.call('HINCRBYFLOAT', key('progress', job), measure .. ' ' .. subject, amount)
end
