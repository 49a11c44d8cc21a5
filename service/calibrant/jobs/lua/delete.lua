local job = args.job
local fields = read_hash(key('job', job))
if not fields.state then return 1 end
if is_active(fields.state) or fields.webhook_state == 'pending' then return 0 end
for _, index in ipairs(cjson.decode(fields.indexes)) do redis.call('ZREM', key('jobs', index), job) end
redis.call('ZREM', key('jobs', 'state', fields.state), job)
redis.call('HDEL', key('names'), job)
redis.call('ZREM', key('ended'), job)
redis.call('ZREM', key('due', 'webhooks'), job)
if fields.idempotency then redis.call('DEL', key('idempotency', fields.idempotency)) end
redis.call('DEL', key('job', job), key('spec', job), key('progress', job), key('events', job))
return 1
