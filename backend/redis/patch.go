package redis

import (
	"context"

	goredis "github.com/redis/go-redis/v9"

	"github.com/dedup/dedup/backend/storekit"
	"github.com/dedup/dedup/internal/patch"
	"github.com/dedup/dedup/internal/record"
)

// This file sends the operations that have a [storekit.Patch]. Their script reads the head and the end of the value, and
// overwrites those. Redis cannot shorten a string, so for a value that shrinks the script puts the whole together and sets it.
//
// It does the same when a task is closed. Redis doubles the room of a string that grows, and would keep that for the whole retention.
//
// And it does so if the user may not run GETRANGE, SETRANGE or PEXPIRE. That costs the server a copy of the value, and the client nothing.
//
// On Redis 6 the prelude reads the whole value too. Hundreds of such copies at once would keep renewals waiting for seconds,
// and the store cannot foresee all of them. So it sets PatchRewrites, and each patch is paced as if it made a copy.

// patchFrom is the size from which a patch costs less than a Swap, whose script is shorter and can be shared.
const patchFrom = 2 << 10

// The scripts take the old head, the new head or nothing for a Delete, the TTL, and the offset from which the value changes.
// Three arguments follow for each edit: how many bytes to keep before it, how many to remove, and what to insert.
const (
	// compareHead needs the variable current, which has the whole value if that has been read.
	compareHead = `local key, old, head, ttl, from = KEYS[1], unpack(ARGV, 1, 4)
local function read(first, last)
local part = not current and redis.pcall('GETRANGE', key, first, last)
if type(part) == 'string' then return part end
current = current or call('GET', key)
return (current or ''):sub(first + 1, last < 0 and last or last + 1)
end
local found = read(0, #old - 1)
if found ~= old then return head ~= '' and found == head and head or call('GET', key) end
`
	// makeEdits leaves the new end of the value in tail.
	makeEdits = `local rest, parts, at = read(from, -1), {}, 1
for i = 5, #ARGV - 2, 3 do
parts[#parts+1] = rest:sub(at, at + ARGV[i] - 1) .. ARGV[i+2]
at = at + ARGV[i] + ARGV[i+1]
end
local tail = table.concat(parts) .. rest:sub(at)
local function may(...) return type(redis.pcall(...)) == 'number' end
`
	// writeTail needs the variable inPlace, which says that the key may be edited, and already has the TTL that it should. A script that
	// fails is not rolled back, so the first SETRANGE is the only one that may be refused. For the variable full, see prelude.
	writeTail = `if inPlace and #tail >= #rest and may('SETRANGE', key, from, tail) then
call('SETRANGE', key, 0, head)
return 1
end
local value = head .. read(#head, from - 1) .. tail
if full then call('DEL', key) end
if ttl == '' then call('SET', key, value) else call('SET', key, value, 'PX', ttl) end
return 1`

	// Without an index, an empty TTL is that of an open task, whose key has none already (see mayChangeList).
	patchWithoutIndex = compareHead + `if head == '' then call('DEL', key) return false end
` + makeEdits + `local inPlace = ttl == '' or may('PEXPIRE', key, ttl)
` + writeTail

	patchScript      = header + "local call, current, full = redis.call\n" + patchWithoutIndex
	plainPatchScript = prelude + "local call = redis.call\n" + patchWithoutIndex

	// indexedPatchScript also takes the keys and the last argument of indexedScript.
	indexedPatchScript = indexedPrelude + defineFailureOf + `local index, set, current, full = KEYS[2], KEYS[3]
expire(KEYS[1], index)
` + compareHead + `local kind = head == '' and 'd'
` + updateIndexAndSet + makeEdits + `if isIndexed then ttl = '' end
local inPlace = not set and (ttl == '' and may('PERSIST', key) or ttl ~= '' and may('PEXPIRE', key, ttl))
` + writeTail
)

func (s *Store) patchCommand(ctx context.Context, r route, op *storekit.Op) *goredis.Cmd {
	args := append(make([]any, 0, 11+3*len(op.Patch.Edits)), "eval")
	switch {
	case mayChangeList(op):
		args = append(args, indexedPatchScript, 3, nameOf(op.Key), s.indexOf(op.Key), setOf(op.Key))
	case r.isIndexed(op):
		args = append(args, indexedPatchScript, 2, nameOf(op.Key), s.indexOf(op.Key))
	default:
		args = append(args, r.dialect.patch, 1, nameOf(op.Key))
	}
	args = append(args, op.Old, op.Value, ttlOf(op))
	args = appendEdits(args, op.Patch)
	if r.isIndexed(op) {
		args = append(args, r.writesIndex)
	}
	return goredis.NewCmd(ctx, args...)
}

func appendEdits(args []any, p *storekit.Patch) []any {
	if len(p.Edits) == 0 {
		old, _ := patch.Values(p)
		return append(args, old.Size())
	}
	at := p.Edits[0].Offset
	args = append(args, at)
	for _, edit := range p.Edits {
		args = append(args, edit.Offset-at, edit.Remove, edit.Insert)
		at = edit.Offset + edit.Remove
	}
	return args
}

// oldOf returns the whole of the value that op names.
func oldOf(op *storekit.Op) []byte {
	if op.Patch == nil {
		return op.Old
	}
	old, _ := patch.Values(op.Patch)
	return old.Join()
}

// changeOf returns as much of a write's two values as tells what kind of write it is: all of a task, and at least the head of any other.
// To join a task's pieces takes time, but the question is asked only while the server lacks its replica or is being restored.
func changeOf(op *storekit.Op) (old, value []byte) {
	if op.Patch == nil || !record.IsTask(op.Value) {
		return op.Old, op.Value
	}
	from, to := patch.Values(op.Patch)
	return from.Join(), to.Join()
}
