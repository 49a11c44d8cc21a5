-- A worker that is stopping returns its task. This is no failure, so it counts against no limit.
local task = held_task()
if not task then return 0 end
release(task)
make_ready(task)
count('tasks ' .. task.stage .. ' handed_back')
emit(task.job, {
  kind = 'retry', stage = task.stage, task = task.id, code = 'handed_back',
  message = task.label .. ' was handed back by worker ' .. task.worker .. ', which is stopping',
})
return 1
