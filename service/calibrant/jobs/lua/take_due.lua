-- Take the ended jobs that are due for a chore. They fall due again unless the taker reports back.
local jobs = redis.call('ZRANGEBYSCORE', key('due', args.chore), '-inf', now, 'LIMIT', 0, args.limit)
for _, job in ipairs(jobs) do redis.call('ZADD', key('due', args.chore), now + args.seconds, job) end
return jobs
