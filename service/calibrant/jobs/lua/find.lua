-- Walk the smallest of the indexes, newest first, and return the jobs that are in all of them.
local indexes = {}
for i, index in ipairs(args.indexes) do
  indexes[i] = {key = key('jobs', index), size = redis.call('ZCARD', key('jobs', index))}
end
table.sort(indexes, function(a, b) return a.size < b.size end)

local function matches(job)
  for i = 2, #indexes do
    if not redis.call('ZSCORE', indexes[i].key, job) then return false end
  end
  if not args.search or job:find(args.search, 1, true) then return true end
  return (redis.call('HGET', key('job', job), 'name') or ''):lower():find(args.search, 1, true)
end

local found, below = {}, args.before and '(' .. args.before or '+inf'
repeat
  local page = redis.call('ZREVRANGEBYSCORE', indexes[1].key, below, '-inf', 'WITHSCORES', 'LIMIT', 0, 200)
  for i = 1, #page, 2 do
    if matches(page[i]) then
      table.insert(found, {page[i], page[i + 1]})
      if #found == args.limit then return found end
    end
    below = '(' .. page[i + 1]
  end
until #page == 0
return found
