local task = held_task()
if not task then return 0 end
redis.call('ZADD', key('leases'), now + args.lease_seconds, task.name)
redis.call('HSET', key('progress', task.job), 'running ' .. task.stage .. ' ' .. task.id,
  args.progress * task.weight)
for _, line in ipairs(args.lines) do
  emit(task.job, {kind = 'log', stage = task.stage, task = task.id, message = line})
end
if args.activity then
  local field, step = 'activity ' .. task.stage .. ' ' .. task.id, cjson.decode(args.activity).step
  if step and step ~= cjson.decode(redis.call('HGET', key('progress', task.job), field) or '{}').step then
    emit(task.job, {kind = 'stage', stage = step, task = task.id, message = step})
  end
  redis.call('HSET', key('progress', task.job), field, args.activity)
end
return 1
