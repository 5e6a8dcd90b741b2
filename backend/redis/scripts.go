package redis

import "time"

// The scripts go out whole with EVAL. They are short, and so a restart, a
// failover or SCRIPT FLUSH costs no extra round trip.
//
// The header of each declares a script that may write, which a replica refuses
// and a client sends to the primary. That is why Get is a script.
//
// allow-oom lets work that is already running renew its lease and record its
// result on a full server. Only Create, which admits new work, is refused there.
const (
	header = "#!lua flags=allow-oom\n"

	getScript = header + `return redis.call('GET', KEYS[1])`

	// These two answer 1 if they wrote, to spare sending the value back.
	swapScript = header + `local current = redis.call('GET', KEYS[1])
if current ~= ARGV[1] then return current end
redis.call('SET', KEYS[1], ARGV[2], 'PX', ARGV[3])
return 1`

	// One script for a batch's swaps costs the server far less than one for each.
	// With pcall, a key of the wrong type fails its own swap and no other.
	swapManyScript = header + `local answers, call = {}, redis.pcall
for i, key in ipairs(KEYS) do
local answer = call('GET', key)
if answer == ARGV[3*i-2] then
answer = call('SET', key, ARGV[3*i-1], 'PX', ARGV[3*i])
if answer.ok then answer = 1 end
end
answers[i] = answer
end
return answers`

	deleteScript = header + `local current = redis.call('GET', KEYS[1])
if current ~= ARGV[1] then return current end
redis.call('DEL', KEYS[1])
return false`

	markScript = header + `return redis.call('SET', KEYS[1], '', 'PX', 1)`

	// The clock keeps fences rising when the counter is lost, and the counter
	// when the clock steps back. Lua's tostring would round the number.
	fenceScript = header + `if redis.call('GET', KEYS[1]) ~= ARGV[1] then return 0 end
local now = redis.call('TIME')
local fence = math.max((redis.call('GET', KEYS[2]) or 0) + 1, now[1] * 1e6 + now[2])
redis.call('SET', KEYS[2], string.format('%.0f', fence), 'PX', ARGV[2])
return fence`
)

// fenceMemory is how long a fence counter is kept, and so the largest backward
// step of the server's clock that fences survive.
const fenceMemory = time.Hour
