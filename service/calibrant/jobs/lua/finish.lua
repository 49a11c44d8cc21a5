local task = held_task()
if not task then return 0 end
local job = task.job
remove_task(task)
tally(job, 'done', task.stage, task.weight)
count('tasks ' .. task.stage .. ' succeeded')
for worker in pairs(cjson.decode(task.failures or '{}')) do
  if worker ~= task.worker then  -- So the task was not at fault.
    redis.call('SADD', key('outdone', worker), task.stage)
    redis.call('EXPIRE', key('outdone', worker), 600)
  end
end

if task.position then
  join(task, args.result)
  return 1
end
redis.call('DEL', key('results', job))
if task.stage == 'publish' then redis.call('HSET', key('job', job), 'published', 1) end
if args.ending then
  if args.promotion then redis.call('HSET', key('job', job), 'promotion', args.promotion) end
  end_job(job, args.ending.state, args.ending.error)
elseif #args.parallel > 0 then
  redis.call('HSET', key('job', job), 'pending', #args.parallel, 'follower', cjson.encode(args.follower))
  start_steps(job, args.parallel, true)
else
  start_steps(job, {args.follower})
end
return 1
