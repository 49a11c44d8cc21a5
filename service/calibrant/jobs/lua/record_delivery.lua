local job = args.job
if redis.call('HGET', key('job', job), 'webhook_state') == 'pending' then
  redis.call('HSET', key('job', job), 'webhook_state', args.state, 'webhook_attempts', args.attempts,
    'webhook_error', args.error or '')
  count('webhooks ' .. (args.state == 'pending' and 'retried' or args.state))
  if args.state == 'pending' then return redis.call('ZADD', key('due', 'webhooks'), now + args.pause, job) end
end
return redis.call('ZREM', key('due', 'webhooks'), job)
