-- End a job as its manifest says, which the ledger had ended without knowing of it.
local state, published = unpack(redis.call('HMGET', key('job', args.job), 'state', 'published'))
if not state or is_active(state) or published then return 0 end
redis.call('HSET', key('job', args.job), 'published', 1)
redis.call('HDEL', key('job', args.job), 'error')
if redis.call('HEXISTS', key('job', args.job), 'webhook_state') == 1 then
  redis.call('HSET', key('job', args.job), 'webhook_state', 'pending', 'webhook_attempts', 0)
end
end_job(args.job, args.state, args.error)
return 1
