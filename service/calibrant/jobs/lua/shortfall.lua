-- How many more tokens each queue needs. A woken worker drains the queue, so one a worker is enough.
local rows = {}
for _, queue in ipairs(redis.call('SMEMBERS', key('queues'))) do
  local ready = redis.call('ZCARD', key('ready', queue))
  if ready > 0 then
    local missing = math.min(ready, live_workers(queue)) - redis.call('LLEN', key('tokens', queue))
    if missing > 0 then table.insert(rows, {queue, missing}) end
  end
end
return rows
