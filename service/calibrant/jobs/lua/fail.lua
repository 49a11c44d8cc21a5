local task = held_task()
if not task then return 0 end
if args.cause then
  retry_task(task, args.problem, args.cause, args.limit, args.pause)
else
  fail_task(task, args.problem)
end
return 1
