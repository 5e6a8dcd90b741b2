package lease

import (
	"cmp"
	"time"

	"github.com/dedup/dedup/internal/dispatch"
)

// A record names the claim that it replaces, and each renewal changes that claim. A record that
// misses is sent again, which for a large one is costly. This file keeps the two out of each other's
// way. Nothing here bears on safety: whichever claim a record names, it is one of this lease's.

// recording returns the call that replaces the claim with done.
func (l *Lease) recording(done []byte, retention time.Duration) dispatch.Op {
	op := dispatch.Op{Kind: dispatch.Swap, Key: l.key, Old: l.standing(), Value: done, TTL: retention}
	if op.IsBulk() {
		op.LatestOld = l.recordLeaves
	}
	return op
}

// recordLeaves is called as a bulk record is sent, and returns the claim that it will probably meet.
// A renewal that is on its way left first and is small, so it nearly always arrives first.
func (l *Lease) recordLeaves() (old []byte) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.recordHasLeft = true
	return l.claimUntil(cmp.Or(l.proposed, l.lastSeen))
}

// propose notes the horizon of a renewal that is about to be sent, or 0 for one that has failed.
func (l *Lease) propose(horizon time.Duration) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.proposed = horizon
}

// headStart returns how long a renewal that is due should wait, so as not to overtake a bulk record.
// The renewal waits until half of the TTL is left, which still leaves it time for a second try.
func (k *Keeper) headStart() time.Duration {
	l := k.lease
	l.mu.Lock()
	hasLeft := l.recordHasLeft
	l.mu.Unlock()
	if !hasLeft {
		return 0
	}
	return k.held.left() - l.terms.TTL/2
}
