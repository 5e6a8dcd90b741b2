package dedupredis

import "github.com/redis/go-redis/v9"

// This file has the Lua scripts. Since Redis 7, XCLAIM and XAUTOCLAIM drop a pending entry that is
// no longer in the stream, and with it the only evidence of the loss. So each claim follows a
// check that the entry exists, and a script keeps a trim from coming between the two.
//
// Plain reads are scripts too, since a Cluster client may send those to a replica that lags.

// prelude starts each script. A script takes the stream as its only key, and its own arguments from the fourth on.
const prelude = `
local stream, group, me, deadAfter = KEYS[1], ARGV[1], ARGV[2], tonumber(ARGV[3])
local probe = redis.pcall('XPENDING', stream, group, 'IDLE', 0, '-', '+', 1)

-- A replica that has not yet synced has no data, so its word on the group or an entry means nothing. It refuses this write.
if probe.err then
	local write = redis.pcall('XACK', stream, group, '0-0')
	if type(write) == 'table' then probe = write end
end

-- pending returns the entry's owner, idle time and count of deliveries, or nothing if it is not pending.
local function pending(id)
	local row = redis.call('XPENDING', stream, group, id, id, 1)[1]
	if row then return row[2], row[3], row[4] end
end

-- fieldsOf returns nothing for an entry that has been trimmed or deleted.
local bytesRead = 0
local function fieldsOf(id)
	local entry = redis.call('XRANGE', stream, id, id)[1]
	if not entry then return nil end
	for _, text in ipairs(entry[2]) do bytesRead = bytesRead + #text end
	return entry[2]
end

-- eachID visits the ids in the arguments until visit returns true, and returns how many it has
-- visited. The server does nothing else meanwhile, so it stops early if the entries are large.
local function eachID(visit)
	for i = 5, #ARGV do
		if visit(ARGV[i]) or bytesRead > 1048576 then return i - 4 end
	end
	return #ARGV - 4
end

local function consumers()
	local all = {}
	for i, row in ipairs(redis.call('XINFO', 'CONSUMERS', stream, group)) do
		all[i] = {}
		for j = 1, #row, 2 do all[i][row[j]] = row[j + 1] end
	end
	return all
end
`

// needsGroup returns the probe's error, since before Redis 7 one that is raised loses its code, such as NOGROUP.
const needsGroup = "if probe.err then return probe end"

// joinScript tries the commands that are needed later, on an id that no entry can have. A missing
// permission then shows at the start, and not when a dead consumer's entries depend on it.
var joinScript = redis.NewScript(prelude + needsGroup + `
fieldsOf('0-0')
consumers()
redis.call('XACK', stream, group, '0-0')
redis.call('XCLAIM', stream, group, me, 0, '0-0', 'JUSTID')
return {}
`)

// listScript returns a page of the pending list's ids, and the length of the whole list.
// It takes the least idle time, the range, the count and maybe an owner.
var listScript = redis.NewScript(prelude + needsGroup + `
local ids = {}
for i, row in ipairs(redis.call('XPENDING', stream, group, 'IDLE', unpack(ARGV, 4))) do ids[i] = row[1] end
return {ids, redis.call('XPENDING', stream, group)[1]}
`)

// The next three scripts take the most entries that they may bring, and then ids. Each returns how
// many ids it has visited, those that are trimmed, and the entries that it has taken. It is
// harmless to run one twice, as the client does after a lost reply.

// takeScript takes the entries that are idle, or ours already.
var takeScript = redis.NewScript(prelude + needsGroup + `
local alive
local function isAlive(name)
	if not alive then
		alive = {}
		for _, c in ipairs(consumers()) do alive[c.name] = c.idle < deadAfter end
	end
	return alive[name]
end

local trimmed, taken = {}, {}
local visited = eachID(function(id)
	local owner, idle, deliveries = pending(id)
	if not owner or owner ~= me and idle < deadAfter then return end
	local fields = fieldsOf(id)
	if fields then
		redis.call('XCLAIM', stream, group, me, 0, id, 'RETRYCOUNT', deliveries + 1, 'JUSTID')
		taken[#taken + 1] = {id, fields, deliveries + 1}
	elseif owner == me or not isAlive(owner) then
		-- A trimmed entry can have no heartbeat, so it looks idle also while its owner is handling it.
		trimmed[#trimmed + 1] = id
	end
	return #taken == tonumber(ARGV[4])
end)
return {visited, trimmed, taken}
`)

// heartbeatScript resets the idle time of the entries that are still ours.
var heartbeatScript = redis.NewScript(prelude + needsGroup + `
local visited = eachID(function(id)
	if pending(id) == me and fieldsOf(id) then redis.call('XCLAIM', stream, group, me, 0, id, 'JUSTID') end
end)
-- A read of our own history beyond its end brings nothing, and shows that we are alive even if all that we hold is trimmed.
redis.call('XREADGROUP', 'GROUP', group, me, 'COUNT', 1, 'STREAMS', stream, '18446744073709551615-0')
return {visited, {}, {}}
`)

// handBackScript makes our entries look idle since 1970, so that any consumer takes them over.
// It also runs without the group, since we have the last copies if the whole stream is gone.
var handBackScript = redis.NewScript(prelude + `
if probe.err and probe.err:sub(1, 7) ~= 'NOGROUP' then return probe end
local trimmed = {}
local visited = eachID(function(id)
	if not fieldsOf(id) then
		trimmed[#trimmed + 1] = id
	elseif not probe.err and pending(id) == me then
		redis.call('XCLAIM', stream, group, me, 0, id, 'TIME', 1, 'JUSTID')
	end
end)
return {visited, trimmed, {}}
`)

// XGROUP DELCONSUMER drops the consumer's pending entries, so the last two scripts check that it has none.

// removeDeadScript takes the most consumers to remove, and the prefix of their names.
// It returns the server's refusal if it cannot remove them, and else "".
var removeDeadScript = redis.NewScript(prelude + needsGroup + `
local left, namePrefix = tonumber(ARGV[4]), ARGV[5]
for _, c in ipairs(consumers()) do
	if left > 0 and c.pending == 0 and c.idle >= deadAfter and c.name ~= me and c.name:sub(1, #namePrefix) == namePrefix then
		local reply = redis.pcall('XGROUP', 'DELCONSUMER', stream, group, c.name)
		if type(reply) == 'table' then return reply.err end
		left = left - 1
	end
end
return ''
`)

// removeSelfScript ignores a refusal, since a name that stays behind does no harm.
var removeSelfScript = redis.NewScript(prelude + needsGroup + `
if #redis.call('XPENDING', stream, group, '-', '+', 1, me) == 0 then
	redis.pcall('XGROUP', 'DELCONSUMER', stream, group, me)
end
return {}
`)
