-- Lease the next task of the first queue that has one. The ticket names this attempt: asking again with
-- the same ticket gives the same task.

local store = redis.call('HGET', key('store'), 'identity')
if store and args.store and store ~= args.store then return 'other store' end

-- For a while, a task that failed on this worker is kept for one that has not tried it.
local function is_reserved(name, queue)
  local failures, reserved_until = unpack(redis.call('HMGET', key('task', name), 'failures', 'reserved_until'))
  if not failures or tonumber(reserved_until) < now then return false end
  failures = cjson.decode(failures)
  return failures[args.worker] and has_untried_worker(queue, failures)
end

local function take()
  for _, queue in ipairs(args.queues) do
    for rank = 0, 199 do
      local name, turn = unpack(redis.call('ZRANGE', key('ready', queue), rank, rank, 'WITHSCORES'))
      if not name then break end
      if not is_reserved(name, queue) then
        redis.call('ZREM', key('ready', queue), name)
        if tonumber(turn) > (tonumber(redis.call('HGET', key('turns'), queue)) or 0) then
          redis.call('HSET', key('turns'), queue, turn)
        end
        return name
      end
    end
  end
end

local function start(name)
  redis.call('HINCRBY', key('task', name), 'attempt', 1)
  redis.call('HSET', key('task', name), 'state', 'running', 'ticket', args.ticket, 'worker', args.worker,
    'claimed', now)
  redis.call('SET', key('ticket', args.ticket), name, 'EX', 60)
  local task = read_task(name)
  local job = task.job
  redis.call('HINCRBY', key('running'), task.queue, 1)
  redis.call('HSET', key('progress', job), 'running ' .. task.stage .. ' ' .. task.id, 0)
  tally(job, 'ready', task.queue, -1)
  if redis.call('HSETNX', key('job', job), 'started', now) == 1 then set_state(job, 'running') end
  if task.stage == 'publish' then redis.call('HSET', key('job', job), 'publishing', 1) end
  local steps = redis.call('HGET', key('job', job), 'unannounced')
  if steps then
    redis.call('HDEL', key('job', job), 'unannounced')
    local message = steps == '1' and task.label or task.stage .. ', as ' .. steps .. ' tasks'
    emit(job, {kind = 'stage', stage = task.stage, message = message})
  end
  return task
end

args.task = redis.call('GET', key('ticket', args.ticket))
local task = args.task and held_task()
if not args.task then
  local name = take()
  task = name and start(name)
end
if not task then return nil end
redis.call('ZADD', key('leases'), now + args.lease_seconds, task.name)
local inputs = task.position and {} or redis.call('HGETALL', key('results', task.job))
local calibrators = {}
for i, device in ipairs({'cpu', 'cuda'}) do
  calibrators[i] = task.position and 0 or redis.call('ZCOUNT', key('calibrators', device), now, '+inf')
end
return {task.job, task.id, task.attempt, task.step, task.position and 1 or 0, inputs, calibrators}
