local task = held_task()
if not task then return 0 end
redis.call('ZADD', key('leases'), now + args.lease_seconds, task.name)
redis.call('HSET', key('progress', task.job), 'running ' .. task.stage .. ' ' .. task.id,
  args.progress * task.weight)
for _, line in ipairs(args.lines) do
  emit(task.job, {kind = 'log', stage = task.stage, task = task.id, message = line})
end
return 1
