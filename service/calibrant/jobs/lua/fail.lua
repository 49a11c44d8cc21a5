local task = held_task()
if not task then return 0 end
if args.published then redis.call('HSET', key('job', task.job), 'published', 1) end
if args.retry then
  retry_task(task, args.problem, args.retry)
else
  fail_task(task, args.problem)
end
return 1
