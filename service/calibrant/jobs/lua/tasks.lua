-- The life of a task: ready, running, perhaps delayed and ready again, and at last removed.
-- A task's name is "<job>/<id>".

local function read_task(name)
  local task = read_hash(key('task', name))
  return task.name and task or nil
end

-- The fence: only the latest attempt at a running task may speak for it.
local function held_task()
  local task = read_task(args.task)
  if task and task.state == 'running' and task.ticket == args.ticket then return task end
end

local function make_ready(task)
  redis.call('HSET', key('task', task.name), 'state', 'ready')
  redis.call('ZADD', key('ready', task.queue), task.turn, task.name)
  tally(task.job, 'ready', task.queue, 1)
end

local function release(task)
  redis.call('ZREM', key('leases'), task.name)
  redis.call('HDEL', key('progress', task.job), 'running ' .. task.stage .. ' ' .. task.id)
  redis.call('HINCRBY', key('running'), task.queue, -1)
  tally(task.job, 'seconds', task.stage, now - task.claimed)
  count('seconds ' .. task.stage, now - task.claimed)
end

local function remove_task(task)
  if task.state == 'running' then
    release(task)
  elseif task.state == 'ready' then
    redis.call('ZREM', key('ready', task.queue), task.name)
    tally(task.job, 'ready', task.queue, -1)
  end
  redis.call('ZREM', key('delayed'), task.name)
  redis.call('ZREM', key('queue', task.queue), task.name)
  redis.call('SREM', key('tasks', task.job), task.name)
  redis.call('DEL', key('task', task.name))
end

local function remove_tasks(job)
  for _, name in ipairs(redis.call('SMEMBERS', key('tasks', job))) do remove_task(read_task(name)) end
  redis.call('DEL', key('results', job))
  redis.call('HDEL', key('job', job), 'follower', 'pending')
end

local function end_job(job, state, problem)
  remove_tasks(job)
  redis.call('HSET', key('job', job), 'finished', now)
  if problem then redis.call('HSET', key('job', job), 'error', cjson.encode(problem)) end
  redis.call('ZREM', key('deadlines'), job)
  redis.call('ZADD', key('ended'), now, job)
  redis.call('ZADD', key('due', 'sweeps'), now, job)
  if redis.call('HEXISTS', key('job', job), 'webhook_state') == 1 then
    redis.call('ZADD', key('due', 'webhooks'), now, job)
  end
  count('ended ' .. state)
  set_state(job, state, problem and problem.message, problem and problem.code)
end

-- Self-clocked fair queueing: a job's tasks take consecutive turns, after the turn being served or the
-- job's own last, whichever is later. So a newcomer goes ahead of all but one of a huge job's tasks, and a
-- stream of newcomers moves the turn on, instead of keeping it for ever.
local function next_turn(job, queue)
  local present = tonumber(redis.call('HGET', key('turns'), queue)) or 0
  local turn = 1 + math.max(present, tonumber(redis.call('HGET', key('job', job), 'turn ' .. queue)) or 0)
  redis.call('HSET', key('job', job), 'turn ' .. queue, turn)
  return turn
end

local function add_task(job, step, position)
  local number = redis.call('HINCRBY', key('job', job), 'tasks', 1)
  local id = string.format('%04d-%s', number, step.stage)
  local task = {
    name = job .. '/' .. id, job = job, id = id, stage = step.stage, queue = step.queue, step = step.body,
    label = step.label, weight = step.weight, needs = step.needs, optional = step.optional and '1' or nil,
    position = position, turn = next_turn(job, step.queue), attempt = 0, state = 'ready',
  }
  local fields = {}
  for field, value in pairs(task) do
    table.insert(fields, field)
    table.insert(fields, value)
  end
  redis.call('HSET', key('task', task.name), unpack(fields))
  redis.call('SADD', key('tasks', job), task.name)
  redis.call('SADD', key('queues'), task.queue)
  redis.call('ZADD', key('queue', task.queue), now, task.name)
  redis.call('HSETNX', key('progress', job), 'order ' .. task.stage, number)
  redis.call('HSET', key('progress', job), 'needs ' .. task.queue, task.needs)
  tally(job, 'total', task.stage, task.weight)
  make_ready(task)
  return task
end

local fail_task

-- Queue one step, or several parallel ones.
local function start_steps(job, steps, parallel)
  local tasks, told = {}, {}
  redis.call('HSET', key('job', job), 'stage', steps[1].stage, 'unannounced', #steps)
  for position, step in ipairs(steps) do
    tasks[position] = add_task(job, step, parallel and position or nil)
  end
  local only = redis.call('HGET', key('job', job), 'only_queues')
  only = only and cjson.decode(only)
  for _, task in ipairs(tasks) do
    if only and not only[task.queue] then
      if read_task(task.name) then
        fail_task(task, {code = 'no_worker', message = 'no worker here can do this; it needs ' .. task.needs})
      end
    elseif not only and not told[task.queue] then
      told[task.queue] = true
      if live_workers(task.queue) == 0 then
        emit(job, {kind = 'waiting', stage = task.stage, message = 'waiting for ' .. task.needs})
      end
    end
  end
end

-- Keep a parallel task's result. The last of them starts the step that follows.
local function join(task, result)
  local job = task.job
  redis.call('HSET', key('results', job), task.position, result)
  if redis.call('HINCRBY', key('job', job), 'pending', -1) == 0 then
    start_steps(job, {cjson.decode(redis.call('HGET', key('job', job), 'follower'))})
  end
end

function fail_task(task, problem)
  remove_task(task)
  count('tasks ' .. task.stage .. ' failed')
  tally(task.job, 'failed', task.stage, task.weight)
  if task.optional and task.position then
    emit(task.job, {
      kind = 'error', stage = task.stage, task = task.id, code = problem.code,
      message = task.label .. ': ' .. problem.message,
    })
    join(task, cjson.encode({error = problem}))
  else
    end_job(task.job, 'failed', problem)
  end
end

local function has_untried_worker(queue, failures)
  for _, worker in ipairs(redis.call('ZRANGEBYSCORE', key('servers', queue), now, '+inf', 'LIMIT', 0, 100)) do
    if not failures[worker] then return true end
  end
end

-- Note who failed, so that others are given the task first. Returns whether one more opinion is to be had.
local function seek_opinion(task, problem, retry)
  local failures, workers = cjson.decode(task.failures or '{}'), 0
  failures[task.worker] = problem
  for _ in pairs(failures) do workers = workers + 1 end
  redis.call('HSET', key('task', task.name), 'failures', cjson.encode(failures),
    'reserved_until', now + retry.reserved_seconds)
  return workers < retry.opinions and has_untried_worker(task.queue, failures)
end

-- Give a running task another attempt, unless it has failed too often for this cause, on enough workers.
local function retry_task(task, problem, retry)
  local failures = redis.call('HINCRBY', key('task', task.name), retry.cause, 1)
  local published, publishing, only_queues =
    unpack(redis.call('HMGET', key('job', task.job), 'published', 'publishing', 'only_queues'))
  local is_doubtful = retry.opinions and seek_opinion(task, problem, retry)
  -- Someone is waiting for a job with workers of its own, so even an outage ends that.
  local is_patient = (retry.patient or published) and not only_queues
  if failures >= retry.limit * (publishing and 4 or 1) and not is_doubtful and not is_patient then
    if task.attempt ~= '1' then
      problem.message = task.label .. ' gave up after ' .. task.attempt .. ' attempts: ' .. problem.message
    end
    return fail_task(task, problem)
  end
  release(task)
  count('tasks ' .. task.stage .. ' retried')
  emit(task.job, {
    kind = 'retry', stage = task.stage, task = task.id, code = problem.code,
    message = task.label .. ' will be tried again: ' .. problem.message,
  })
  redis.call('HSET', key('task', task.name), 'last_error', problem.message)
  if retry.pause == 0 then return make_ready(task) end
  redis.call('HSET', key('task', task.name), 'state', 'delayed')
  redis.call('ZADD', key('delayed'), now + math.min(60, retry.pause * 2 ^ (failures - 1)), task.name)
end
