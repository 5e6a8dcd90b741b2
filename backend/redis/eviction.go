package redis

import (
	"context"
	"strconv"
	"strings"
	"sync"

	goredis "github.com/redis/go-redis/v9"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/backend/storekit"
)

// An eviction is what a server may drop when it is full.
type eviction byte

const (
	// evictsNothing also stands for a server that does not show its policy, and for one whose user accepts the loss.
	evictsNothing eviction = iota
	// evictsVolatile drops only keys that have a TTL. So a record gets none, and
	// its expiry goes into an index: a sorted set that each store sweeps.
	evictsVolatile
	// evictsAnything leaves no safe place for a record.
	evictsAnything
)

func evictionOf(server info, opts Options) eviction {
	policy := server["maxmemory_policy"]
	switch {
	// A service that does not show its maxmemory has one all the same.
	case opts.AllowEviction || server["maxmemory"] == "0" || policy == "" || policy == "noeviction":
		return evictsNothing
	case strings.HasPrefix(policy, "volatile-"):
		return evictsVolatile
	default:
		return evictsAnything
	}
}

// An evictionError refuses a new key. It wraps ErrFull because, as on a full server, a retry does not help and replays go on.
type evictionError struct{}

func (evictionError) Error() string {
	return "the server has a maxmemory and an allkeys-* policy, so it may evict any record, and a duplicate would then run; " +
		"set maxmemory-policy to noeviction or volatile-lru, or accept that with allow_eviction=true (Options.AllowEviction)"
}

func (evictionError) Unwrap() error { return backend.ErrFull }

// These scripts have no header, and so run on every version. They trust the index only for a key without a TTL:
// a key that has one was written later, by a process that does not use the index.
const (
	clock = `local call = redis.call
local time = call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
`
	expire = clock + `local function expire(key, index)
local expiry = call('ZSCORE', index, key)
if not expiry or tonumber(expiry) >= now then return end
call('ZREM', index, key)
if call('PTTL', key) == -1 then call('DEL', key) end
end
`
	// indexedPrelude does the job of prelude, for an index in KEYS[2]. Its ZADD and ZREM change nothing. The ZADD
	// finds out whether the server is a replica or is full, and the ZREM lets the script write on a full server.
	indexedPrelude = `local tried = redis.pcall('ZADD', KEYS[2], 'XX', 0, '')
local refusal = type(tried) == 'table' and {err = tried.err:gsub('^@.-: %-', '')}
if refusal and not refusal.err:find('^OOM ') then return refusal end
if refusal then redis.call('ZREM', KEYS[2], '') end
` + expire

	defineFailureOf = `local function failureOf(...)
local reply = redis.pcall(...)
return type(reply) == 'table' and reply
end
`
	// updateIndexAndSet comes before a write whose record has matched, and ends a Delete. See indexedScript for its variables.
	updateIndexAndSet = `local isIndexed = kind ~= 'd' and ttl ~= '' and ARGV[#ARGV] == '1'
if not isIndexed then call('ZREM', index, key) end
if set then
local failure = kind == 'c' and (failureOf('SREM', set, '') or failureOf('SISMEMBER', set, ''))
failure = failure or failureOf(ttl == '' and 'SADD' or 'SREM', set, key)
if failure then return failure end
end
if kind == 'd' then call('DEL', key) return false end
if isIndexed then call('ZADD', index, now + ttl, key) end
`

	// For each operation, indexedScript takes two keys: the record's and its index. It takes four arguments: a letter for the
	// kind, the old value, the new value and the TTL. One last argument says whether to write to the index, or only to read it.
	//
	// An operation that may change a list has a capital letter, and its set as a third key. Such an operation uses this script
	// on any server. A record in a list has no TTL, so an entry that was left in the index would make a sweeper delete it.
	//
	// A script that fails is not rolled back, so the set is written before the record. A Create first tries the commands that
	// its record will need later, so that a user who lacks one is refused before the work begins.
	indexedScript = indexedPrelude + defineFailureOf + `local function apply(key, index, set, kind, old, value, ttl)
expire(key, index)
local current = redis.pcall('GET', key)
if kind == 'g' or current ~= (kind ~= 'c' and old) then return current end
if kind == 'c' and refusal then return refusal end
` + updateIndexAndSet + `if isIndexed or ttl == '' then call('SET', key, value) else call('SET', key, value, 'PX', ttl) end
return 1
end
local answers, k, withSet = {}, 1, {C = 'c', S = 's', D = 'd'}
for i = 1, (#ARGV - 1) / 4 do
local kind = ARGV[4*i-3]
local set = withSet[kind] and KEYS[k+2]
answers[i] = apply(KEYS[k], KEYS[k+1], set, withSet[kind] or kind, unpack(ARGV, 4*i-2, 4*i))
k = k + (set and 3 or 2)
end
if #ARGV == 5 then return answers[1] end
return answers`

	indexedFenceScript = indexedPrelude + `expire(KEYS[1], KEYS[2])
if call('GET', KEYS[1]) ~= ARGV[1] then return 0 end
` + nextFence + saveFence
)

var (
	kindLetters        = map[storekit.Kind]string{storekit.Create: "c", storekit.Swap: "s", storekit.Delete: "d", storekit.Get: "g"}
	kindLettersWithSet = map[storekit.Kind]string{storekit.Create: "C", storekit.Swap: "S", storekit.Delete: "D"}
)

// indexedCommand returns one script for ops. A Fence must be the only one of them.
func (s *Store) indexedCommand(ctx context.Context, r route, ops ...*storekit.Op) *goredis.Cmd {
	if op := ops[0]; op.Kind == storekit.Fence {
		return goredis.NewCmd(ctx, "eval", indexedFenceScript, 3, nameOf(op.Key), s.indexOf(op.Key), siblingOf(op.Key), op.Old, millis(fenceMemory))
	}
	const keysBegin = 3
	args := append(make([]any, 0, 4+7*len(ops)), "eval", indexedScript, nil)
	for _, op := range ops {
		args = append(args, nameOf(op.Key), s.indexOf(op.Key))
		if mayChangeList(op) {
			args = append(args, setOf(op.Key))
		}
	}
	args[keysBegin-1] = len(args) - keysBegin
	for _, op := range ops {
		letters := kindLetters
		if mayChangeList(op) {
			letters = kindLettersWithSet
		}
		args = append(args, letters[op.Kind], op.Old, op.Value, ttlOf(op))
	}
	return goredis.NewCmd(ctx, append(args, r.writesIndex)...)
}

// indexOf returns the name of a key's index. A sharded server has an index for each slot, and any other server only that of
// slot 0. So a store that has not yet noticed the shards gets CROSSSLOT, and never writes to a wrong index.
func (s *Store) indexOf(key string) string {
	if !s.sharded.Load() {
		return indexName(prefixOf(key), 0)
	}
	return indexName(prefixOf(key), slotOfRecord(key))
}

func indexName(prefix string, slot int) string {
	const tagOfSlot0 = "3560" // so that only a process on a sharded server has to compute slotTags
	if slot == 0 {
		return prefix + "expiries{" + tagOfSlot0 + "}"
	}
	return prefix + "expiries{" + strconv.Itoa(int(slotTags()[slot])) + "}"
}

// slotTags has, for each slot, the least positive number that hashes to it.
var slotTags = sync.OnceValue(func() *[slots]uint32 {
	tags := new([slots]uint32)
	for number, found := uint32(1), 0; found < slots; number++ {
		if slot := slotOf(strconv.Itoa(int(number))); tags[slot] == 0 {
			tags[slot] = number
			found++
		}
	}
	return tags
})
