package dispatch

import (
	"time"

	"github.com/dedup/dedup/internal/patch"
)

// A Kind names a method of [backend.Store].
type Kind byte

// The methods of a store.
const (
	Create Kind = iota + 1
	Swap
	Delete
	Get
	Fence
)

// An Op is one call of a store's method: first its arguments, and then its answer.
type Op struct {
	Kind       Kind
	Key        string
	Old, Value []byte
	TTL        time.Duration
	// Patch, if set, makes Old and Value only the heads of their values. Package storekit explains it.
	Patch *patch.Patch
	// LatestOld, if set, replaces the Old of a bulk write just before the write is sent, since a renewal
	// may have changed the record while the write was queued. It is called under the shard's lock.
	LatestOld func() []byte
	// rewritten is how many bytes the server writes again for a patch, although they are not sent.
	rewritten int

	Current []byte
	Fence   uint64
	Err     error
}

// Replace returns the write that puts value in the place of old, which is nil for a key that has no record.
func Replace(key string, old, value []byte, ttl time.Duration) Op {
	if old == nil {
		return Op{Kind: Create, Key: key, Value: value, TTL: ttl}
	}
	return Op{Kind: Swap, Key: key, Old: old, Value: value, TTL: ttl}
}

// WantsPatch reports whether a write over a value of that size should be made by [Queue.Patch]. No other write may be.
func (q *Queue) WantsPatch(oldSize int) bool {
	return q.config.PatchFrom > 0 && oldSize >= q.config.PatchFrom
}

// Patch returns the Swap from one value to another, which still needs its TTL, or the Delete if to is nil.
func (q *Queue) Patch(key string, from, to patch.Pieces) Op {
	op := Op{Kind: Delete, Key: key, Old: from.Head(), Patch: patch.Between(from, to)}
	if to != nil {
		op.Kind, op.Value = Swap, to.Head()
	}
	// A full batch of smaller values is written promptly, and they gain much by sharing its commit.
	if q.config.PatchRewrites && from.Size() >= largeValue {
		op.rewritten = from.Size()
	}
	return op
}

// size returns how many bytes of values op sends, or makes the server write again.
func (op *Op) size() int {
	size := len(op.Old) + len(op.Value) + op.rewritten
	if op.Patch != nil {
		for _, edit := range op.Patch.Edits {
			size += len(edit.Insert)
		}
	}
	return size
}
