local state, publishing = unpack(redis.call('HMGET', key('job', args.job), 'state', 'publishing'))
if is_active(state) then
  if publishing then return 0 end
  end_job(args.job, 'cancelled')
end
return 1
