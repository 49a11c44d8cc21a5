local job = args.job
if redis.call('EXISTS', key('job', job)) == 1 then return {'created', job} end  -- The reply was lost.

-- Keys were once stored without their owner. Such a key is its job's submitter's. If the job does not say who
-- that was, it is from before any token had a boundary.
local function job_of_ownerless_key()
  local earlier = redis.call('GET', key('idempotency', args.ownerless_key))
  if not earlier then return nil end
  local owner = redis.call('HGET', key('job', earlier), 'submitted_by')
  if owner == args.submitted_by or not (owner or args.has_boundary) then return earlier end
end

if args.idempotency then
  local earlier = redis.call('GET', key('idempotency', args.idempotency)) or job_of_ownerless_key()
  if earlier then
    local same = redis.call('HGET', key('job', earlier), 'fingerprint') == args.fingerprint
    return {same and 'repeated' or 'conflict', earlier}
  end
end
if redis.call('ZCARD', key('deadlines')) >= args.max_active then return {'full', job} end

local number = redis.call('INCR', key('sequence'))
local deadline = now + args.deadline_seconds
redis.call('HSET', key('job', job), 'number', number, 'created', now, 'deadline', deadline,
  'fingerprint', args.fingerprint, 'indexes', cjson.encode(args.indexes), unpack(args.fields))
redis.call('SET', key('spec', job), args.spec)
if args.lower_name then redis.call('HSET', key('names'), job, args.lower_name) end
if args.idempotency then
  redis.call('SET', key('idempotency', args.idempotency), job)
  redis.call('HSET', key('job', job), 'idempotency', args.idempotency)
end
for _, index in ipairs(args.indexes) do redis.call('ZADD', key('jobs', index), number, job) end
redis.call('ZADD', key('deadlines'), deadline, job)
count('submitted')
set_state(job, 'queued')
start_steps(job, {args.step})
return {'created', job}
