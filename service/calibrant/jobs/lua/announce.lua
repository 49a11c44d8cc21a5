-- Record a worker as live for a while, or without a record as gone. One that is not able serves no queue.
-- Returns the number of tasks ready for it, and the stages in which another did what it had failed at.
local function enrol(set, is_member)
  redis.call('ZREMRANGEBYSCORE', set, '-inf', now)
  if is_member then
    redis.call('ZADD', set, now + args.seconds, args.worker)
  else
    redis.call('ZREM', set, args.worker)
  end
end

local ready = 0
enrol(key('workers'), args.record)
for _, queue in ipairs(args.queues) do
  redis.call('SADD', key('queues'), queue)
  enrol(key('servers', queue), args.able)
  if queue == 'calibrate' then enrol(key('calibrators', args.device), args.able) end
  ready = ready + redis.call('ZCARD', key('ready', queue))
end
if args.record then
  redis.call('SET', key('worker', args.worker), args.record, 'PX', math.ceil(args.seconds * 1000))
else
  redis.call('DEL', key('worker', args.worker))
end
return {ready, redis.call('SPOP', key('outdone', args.worker), 100)}
