-- Take the ended jobs that are due for a chore, or only one of them. They fall due again unless the taker
-- reports back.
local jobs = {}
if not args.only then
  jobs = redis.call('ZRANGEBYSCORE', key('due', args.chore), '-inf', now, 'LIMIT', 0, args.limit)
elseif (tonumber(redis.call('ZSCORE', key('due', args.chore), args.only)) or math.huge) <= now then
  jobs = {args.only}
end
for _, job in ipairs(jobs) do redis.call('ZADD', key('due', args.chore), now + args.seconds, job) end
return jobs
