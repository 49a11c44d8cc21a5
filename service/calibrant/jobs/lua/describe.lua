-- Jobs as they are stored, as one JSON text, which is far quicker to parse than nested replies.
local jobs, served = {}, {}
for i, job in ipairs(args.jobs) do
  jobs[i] = {fields = read_hash(key('job', job)), progress = read_hash(key('progress', job))}
  if args.specs then jobs[i].spec = redis.call('GET', key('spec', job)) or nil end
end
for _, queue in ipairs(redis.call('SMEMBERS', key('queues'))) do
  if live_workers(queue) > 0 then served[queue] = true end
end
return cjson.encode({jobs = jobs, served = served})
