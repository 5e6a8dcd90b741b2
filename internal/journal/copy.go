package journal

import (
	"time"

	"github.com/dedup/dedup/internal/dispatch"
	"github.com/dedup/dedup/internal/lease"
	"github.com/dedup/dedup/internal/patch"
)

// This file makes the operation for one write to one store: a patch if the store wants that, and otherwise both values whole.

// A version is one value of the record.
type version struct {
	pieces patch.Pieces // nil if no patch can name the value
	joined []byte       // nil until a store needs it
}

// versionOf returns the version for a stored value. It is cut like the given pieces if they make it up, and otherwise only after the head.
func versionOf(value []byte, like patch.Pieces) version {
	if like.Equal(value) {
		return version{like, value}
	}
	headSize := len(like.Head())
	if len(value) < headSize {
		return version{joined: value} // This is the attempt's late Create, whose fingerprint lacks the host of the one that it took over.
	}
	return version{patch.Pieces{value[:headSize], value[headSize:]}, value}
}

func (v *version) whole() []byte {
	if v.joined == nil {
		v.joined = v.pieces.Join()
	}
	return v.joined
}

// A storedCopy is the journal in one store.
type storedCopy struct {
	store    *lease.Store
	key      string
	standing version // what was last seen there
}

// swapTo returns the write that puts next in the place of what stands (invariant 1). If it succeeds, its answer is its Value.
func (c *storedCopy) swapTo(next *version, ttl time.Duration) dispatch.Op {
	if !c.wantsPatch() {
		return dispatch.Replace(c.key, c.standing.whole(), next.whole(), ttl)
	}
	op := c.store.Patch(c.key, c.standing.pieces, next.pieces)
	op.TTL = ttl
	return op
}

// deletion returns the write that deletes what stands.
func (c *storedCopy) deletion() dispatch.Op {
	if !c.wantsPatch() {
		return dispatch.Op{Kind: dispatch.Delete, Key: c.key, Old: c.standing.whole()}
	}
	return c.store.Patch(c.key, c.standing.pieces, nil)
}

func (c *storedCopy) wantsPatch() bool { return c.store.WantsPatch(c.standing.pieces.Size()) }
