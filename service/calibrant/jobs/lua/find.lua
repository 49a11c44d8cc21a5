-- Walk the smallest of the indexes, newest first, and return the jobs that are in all of them.
local indexes = {}
for i, index in ipairs(args.indexes) do
  indexes[i] = {key = key('jobs', index), size = redis.call('ZCARD', key('jobs', index))}
end
table.sort(indexes, function(a, b) return a.size < b.size end)

local function is_visible(job)
  local name = redis.call('HGET', key('job', job), 'name') or ''
  for _, pattern in ipairs(args.among) do
    if name:find('^' .. pattern:gsub('%p', '%%%0'):gsub('%%%*', '.*') .. '$') then return true end
  end
end

local function matches(job, name)
  if args.search and not (job:find(args.search, 1, true) or name and name:find(args.search, 1, true)) then
    return false
  end
  for i = 2, #indexes do
    if not redis.call('ZSCORE', indexes[i].key, job) then return false end
  end
  return not args.among or is_visible(job)
end

local found, walked, PAGE = {}, indexes[1], 500
local newer = args.before and redis.call('ZCOUNT', walked.key, args.before, '+inf') or 0
for rank = newer, walked.size - 1, PAGE do
  local jobs = redis.call('ZREVRANGE', walked.key, rank, rank + PAGE - 1)
  local names = args.search and redis.call('HMGET', key('names'), unpack(jobs)) or {}
  for i, job in ipairs(jobs) do
    if matches(job, names[i]) then
      table.insert(found, {job, redis.call('ZSCORE', walked.key, job)})
      if #found == args.limit then return found end
    end
  end
end
return found
