package dedup

import (
	"context"
	"errors"
	"sync"
	"time"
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

// claim takes the key, or returns the record that is in the way.
func (l *lease) claim(ctx context.Context) (other []byte, err error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	// The write does not end with ctx. If it did, it could still be on its way
	// when the release below is sent, and be overtaken.
	writing, cancel := context.WithCancel(l.g.life.detach(ctx))
	var (
		standing []byte
		writeErr error
		written  = make(chan struct{})
	)
	write := func() {
		defer close(written)
		defer cancel()
		writeErr = l.g.retry(writing, l.g.patience(), func(attempt context.Context) (err error) {
			if err := ctx.Err(); err != nil {
				return callerGone{err}
			}
			standing, err = l.tryClaim(attempt)
			return err
		})
	}
	if ctx.Done() == nil {
		write()
	} else {
		l.g.life.spawn(write)
	}

	select {
	case <-written:
		if writeErr == nil {
			return standing, nil
		}
		err = writeErr
	case <-ctx.Done():
	}
	released := l.g.life.background(l.g.life.releases, func() {
		<-written
		if writeErr != nil || standing == nil {
			_ = l.delete(l.g.life.detach(ctx)) // best effort: the claim also expires
		}
	})
	if !released {
		cancel()
	}
	if ctx.Err() != nil {
		return nil, ctx.Err()
	}
	return nil, err
}

func (l *lease) tryClaim(ctx context.Context) (other []byte, err error) {
	current, err := l.g.store.Create(ctx, l.key, l.value(l.horizonIn(l.ttl)), l.ttl)
	if err != nil {
		return nil, err
	}
	if current == nil {
		return nil, errors.New("the store broke its contract: Create left no record")
	}
	if !l.adopt(current) {
		return current, nil
	}
	if l.left() >= l.ttl/3 {
		return nil, nil
	}
	// The win is so old that the key may be someone else's by now.
	held, err := l.tryExtend(ctx, l.horizonIn(l.ttl), l.ttl)
	if err == nil && !held {
		err = errTooSlow
	}
	return nil, err
}

// tryExtend moves the horizon to goal or beyond, by writing ttl.
func (l *lease) tryExtend(ctx context.Context, goal, ttl time.Duration) (held bool, err error) {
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

// delete removes the claim, and nobody else's.
func (l *lease) delete(ctx context.Context) error {
	return l.g.retry(ctx, l.g.patience(), func(ctx context.Context) error {
		for {
			current, err := l.g.store.Delete(ctx, l.key, l.value(l.lastSeen()))
			if err != nil || !l.adopt(current) {
				return err
			}
		}
	})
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
