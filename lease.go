package dedup

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/dedup/dedup/internal/attempt"
)

// A lease is one call's hold on a key, behind a Lock or a Do.
//
// Its stored value carries a horizon: the time, counted from began on this
// process's monotonic clock, before which the record does not expire. The
// horizon is the value's generation, and only grows. So a renewal that arrives
// late finds another value and does nothing, and any value that comes back with
// this lease's nonce says how long it is good for, even if the reply to the
// write that made it was lost.
type lease struct {
	g           *Guard
	key         string // as stored
	owner       nonce
	fingerprint fingerprint
	began       time.Time // before the first attempt to claim
	ttl         time.Duration
	maxRun      time.Duration

	strays atomic.Bool // a Create failed, and may yet land

	mu      sync.Mutex
	horizon time.Duration // of the value last seen in the store
	assured time.Duration // the furthest one seen; replies can come out of order
	over    bool          // released, or known to be lost
	fence   uint64        // 0 until asked for
	keepers []*keeper
}

var errTooSlow = errors.New("the store answered after most of the lease had passed")

func (g *Guard) newLease(storedKey string, c callConfig) *lease {
	return &lease{
		g:           g,
		key:         storedKey,
		owner:       newNonce(),
		fingerprint: c.fingerprint,
		began:       time.Now(),
		ttl:         c.ttl,
		maxRun:      c.maxRun,
		horizon:     c.ttl,
	}
}

func (l *lease) value(horizon time.Duration) []byte {
	return workRecord{tag: tagClaim, owner: l.owner, horizon: horizon, fingerprint: l.fingerprint}.encode()
}

// lastSeen returns the horizon of the value that is thought to stand.
func (l *lease) lastSeen() time.Duration {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.horizon
}

// horizonIn returns the horizon of a write that is sent from now on with ttl.
func (l *lease) horizonIn(ttl time.Duration) time.Duration {
	return time.Since(l.began).Truncate(time.Millisecond) + ttl
}

// left returns for how long the key is sure to stay this lease's.
func (l *lease) left() time.Duration {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.assured - time.Since(l.began)
}

// adopt reports whether current is this lease's claim, and takes its horizon if so.
func (l *lease) adopt(current []byte) bool {
	r, err := decodeWork(current)
	if err != nil || r.tag != tagClaim || r.owner != l.owner {
		return false
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.horizon, l.assured = r.horizon, max(l.assured, r.horizon)
	return true
}

// tryExtend moves the horizon to goal or beyond, by writing ttl.
func (l *lease) tryExtend(ctx context.Context, goal, ttl time.Duration) (held bool, err error) {
	ctx = attempt.Urgent(ctx)
	for {
		var current []byte
		if old, next := l.lastSeen(), l.horizonIn(ttl); next > old {
			current, err = l.g.store.Swap(ctx, l.key, l.value(old), l.value(next), ttl)
		} else {
			current, err = l.g.store.Get(ctx, l.key) // to write would shrink the lease
		}
		if err != nil || !l.adopt(current) {
			return false, err
		}
		if l.lastSeen() < goal {
			continue // an earlier write of ours got there first
		}
		if l.left() < ttl/3 {
			return false, errTooSlow
		}
		return true, nil
	}
}

// end marks the lease as over, and returns the keepers to stop.
func (l *lease) end() []*keeper {
	l.mu.Lock()
	defer l.mu.Unlock()
	keepers := l.keepers
	l.over, l.keepers = true, nil
	return keepers
}

func (l *lease) isOver() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.over
}

// lost is called when the store shows that the claim is gone.
func (l *lease) lost() error {
	for _, k := range l.end() {
		k.lose(ErrLeaseLost)
		k.stop()
	}
	return ErrLeaseLost
}
