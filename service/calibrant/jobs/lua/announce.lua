-- Record a worker as live for a while, or without a record as gone. Returns the tasks ready for it.
local ready = 0
local sets = {key('workers')}
for _, queue in ipairs(args.queues) do
  redis.call('SADD', key('queues'), queue)
  table.insert(sets, key('servers', queue))
  if queue == 'calibrate' then table.insert(sets, key('calibrators', args.device)) end
  ready = ready + redis.call('ZCARD', key('ready', queue))
end
for _, set in ipairs(sets) do
  redis.call('ZREMRANGEBYSCORE', set, '-inf', now)
  if args.record then
    redis.call('ZADD', set, now + args.seconds, args.worker)
  else
    redis.call('ZREM', set, args.worker)
  end
end
if args.record then
  redis.call('SET', key('worker', args.worker), args.record, 'PX', math.ceil(args.seconds * 1000))
else
  redis.call('DEL', key('worker', args.worker))
end
return ready
