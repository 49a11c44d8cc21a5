local present = read_hash(key('store'))
if present.identity and present.identity ~= args.identity and tonumber(present.held_until) > now then
  return {present.identity, present.url}
end
redis.call('HSET', key('store'), 'identity', args.identity, 'url', args.url, 'held_until', now + args.seconds)
return {args.identity, args.url}
