-- Act on whatever has fallen due: expired leases, pauses between attempts and deadlines.
local GRACE_SECONDS = 600

local function due(set)
  return ipairs(redis.call('ZRANGEBYSCORE', key(set), '-inf', now, 'LIMIT', 0, 500))
end

local function overdue(task)
  local message = 'the deadline passed during ' .. task.label
  if task.state == 'ready' then message = 'the deadline passed while waiting for ' .. task.needs end
  if task.last_error then message = message .. ', after this: ' .. task.last_error end
  return {code = 'deadline_exceeded', message = message}
end

-- If only optional tasks are late, such as one target's build, they fail alone and the job gets a little
-- longer to publish the rest.
local function expire_job(job)
  local published, publishing, extended =
    unpack(redis.call('HMGET', key('job', job), 'published', 'publishing', 'extended'))
  redis.call('ZADD', key('deadlines'), now + GRACE_SECONDS, job)
  if published then return end
  if publishing and not extended then return redis.call('HSET', key('job', job), 'extended', 1) end
  local tasks = {}
  for i, name in ipairs(redis.call('SMEMBERS', key('tasks', job))) do
    tasks[i] = read_task(name)
    if publishing and tasks[i].state == 'running' then return end
    if extended or not (tasks[i].optional and tasks[i].position) then
      return end_job(job, 'failed', overdue(tasks[i]))
    end
  end
  redis.call('HSET', key('job', job), 'extended', 1)
  for _, task in ipairs(tasks) do fail_task(task, overdue(task)) end
end

-- Task format 2 had queues of its own, named "<queue>@2".
local function migrate(queue)
  local old = queue .. '@2'
  if redis.call('EXISTS', key('ready', old)) + redis.call('HEXISTS', key('running'), old) == 0 then return end
  for _, name in ipairs(redis.call('ZRANGE', key('queue', queue), 0, -1)) do
    local task = read_task(name)
    if not task then
      redis.call('ZREM', key('queue', queue), name)
    elseif task.queue == old then
      task.queue = queue
      redis.call('HSET', key('task', name), 'queue', queue)
      redis.call('HSET', key('progress', task.job), 'needs ' .. queue, task.needs)
      redis.call('HDEL', key('progress', task.job), 'ready ' .. old)
      if task.state == 'ready' then make_ready(task) end
      if task.state == 'running' then redis.call('HINCRBY', key('running'), queue, 1) end
    end
  end
  redis.call('DEL', key('ready', old))
  redis.call('HDEL', key('running'), old)
end

local lost = {}
if args.expire_leases then
  for _, name in due('leases') do
    local task = read_task(name)
    if task then  -- Unless an earlier one has just ended its job.
      table.insert(lost, {task.job, task.id, task.worker})
      local problem = {code = 'worker_lost', message = 'worker ' .. task.worker .. ' stopped answering'}
      retry_task(task, problem, {cause = 'interruptions', limit = args.max_interruptions, pause = 0})
    end
  end
end
for _, name in due('delayed') do
  redis.call('ZREM', key('delayed'), name)
  make_ready(read_task(name))
end
for _, job in due('deadlines') do expire_job(job) end
for _, queue in ipairs(redis.call('SMEMBERS', key('queues'))) do
  migrate(queue)
  if redis.call('EXISTS', key('queue', queue)) == 0 and live_workers(queue) == 0 then
    redis.call('SREM', key('queues'), queue)
    redis.call('DEL', key('tokens', queue), key('servers', queue))
  end
end
return lost
