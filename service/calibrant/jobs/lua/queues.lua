local rows = {}
for i, queue in ipairs(redis.call('SMEMBERS', key('queues'))) do
  rows[i] = {
    queue, redis.call('ZCARD', key('queue', queue)), tonumber(redis.call('HGET', key('running'), queue)) or 0,
    live_workers(queue),
  }
end
return rows
