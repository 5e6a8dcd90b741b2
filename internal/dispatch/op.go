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

// WantsPatch reports whether a write over a value of that size should have a Patch. No other write may have one.
func (q *Queue) WantsPatch(oldSize int) bool {
	return q.config.PatchFrom > 0 && oldSize >= q.config.PatchFrom
}

// size returns how many bytes of values op sends.
func (op *Op) size() int {
	size := len(op.Old) + len(op.Value)
	if op.Patch != nil {
		for _, edit := range op.Patch.Edits {
			size += len(edit.Insert)
		}
	}
	return size
}
