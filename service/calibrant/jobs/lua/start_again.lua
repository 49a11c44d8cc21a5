-- Drop all that has been done of a job, and go on from another step. With a limit, the job can fail instead.
local task = held_task()
if not task then return 0 end
if args.limit and redis.call('HINCRBY', key('job', task.job), 'restarts', 1) >= args.limit then
  end_job(task.job, 'failed', args.problem)
  return 1
end
remove_tasks(task.job)
redis.call('DEL', key('progress', task.job))
if args.step.stage == 'publish' then
  redis.call('HSET', key('job', task.job), 'publishing', 1, 'published', 1)
else
  redis.call('HDEL', key('job', task.job), 'publishing')
end
emit(task.job, {kind = 'retry', stage = task.stage, task = task.id, code = args.code, message = args.message})
start_steps(task.job, {args.step})
return 1
