-- An identity is "<store>/<task format>". A later format takes over at once, and anything else in time.
local function is_upgrade(before)
  local store, format = before:match('^([^/]*)/?(%d*)$')
  local own_store, own_format = args.identity:match('^([^/]*)/(%d+)$')
  return args.may_upgrade and store == own_store and (tonumber(format) or 0) < tonumber(own_format)
end

local present = read_hash(key('store'))
if present.identity and present.identity ~= args.identity and tonumber(present.held_until) > now
    and not is_upgrade(present.identity) then
  return {present.identity, present.url}
end
redis.call('HSET', key('store'), 'identity', args.identity, 'url', args.url, 'held_until', now + args.seconds)
return {args.identity, args.url}
