package dedup

import (
	"context"
	"time"
)

// A Lock is a key that [Guard.Acquire] won. It expires by itself, and is safe
// for concurrent use.
type Lock struct {
	lease *lease
}

// Acquire takes the key for a window, 2 s by default. The first caller gets a
// Lock, and all others in the window get [ErrDuplicate]. It accepts [TTL] and [MaxRun].
//
// Let the lock expire after a success: `defer lock.Release` ends the window
// early, and lets the second click of a double click through. And ErrDuplicate
// does not say that the first caller succeeded, so to decide whether a message
// may be acknowledged, use [Guard.Once].
func (g *Guard) Acquire(ctx context.Context, key string, opts ...CallOption) (*Lock, error) {
	var lock *Lock
	err := g.call(ctx, OpAcquire, func() error {
		if err := checkKey("key", key); err != nil {
			return err
		}
		c, err := g.callConfig("Acquire", g.config.lockTTL, opts, optTTL, optMaxRun)
		if err != nil {
			return err
		}
		l := g.newLease(g.storedKey(kindLock, key), c)
		other, err := l.claim(ctx)
		if err != nil {
			return err
		}
		if other == nil {
			lock = &Lock{l}
			return nil
		}
		if _, err := decodeWork(other); err != nil {
			return err
		}
		return ErrDuplicate
	})
	return lock, err
}

// Release frees the key before its window is over, so that a request that failed
// can be sent again. It ends KeepAlive, and returns nil also if the lock was gone
// already. If ctx has ended, the release goes on in the background.
func (l *Lock) Release(ctx context.Context) error {
	for _, k := range l.lease.end() {
		k.stop()
	}
	return l.lease.g.call(ctx, OpRelease, func() error { return l.lease.release(ctx) })
}

// Extend makes the lock last for at least ttl from now. It never shortens the
// lock, and returns [ErrLeaseLost] if it has expired or was released.
func (l *Lock) Extend(ctx context.Context, ttl time.Duration) error {
	g := l.lease.g
	return g.call(ctx, OpExtend, func() error {
		if err := setDuration(&ttl, "TTL", ttl); err != nil {
			return err
		}
		if l.lease.isOver() {
			return ErrLeaseLost
		}
		goal, held := l.lease.horizonIn(ttl), false
		err := g.retry(ctx, min(g.patience(), l.lease.ttl/3), func(ctx context.Context) (err error) {
			held, err = l.lease.tryExtend(ctx, goal, ttl)
			return err
		})
		if err == nil && !held {
			return l.lease.lost()
		}
		return err
	})
}

// KeepAlive renews the lock until stop or Release is called, or [MaxRun] has
// passed since Acquire. It does not release: after stop the lock lasts for up to
// one more TTL. Always call stop.
//
// held ends with ctx, though renewal does not, and when renewal ends. It also
// ends, with the cause [ErrLeaseLost], before the lock can pass to someone else.
// [Fence] works on it.
func (l *Lock) KeepAlive(ctx context.Context) (held context.Context, stop func()) {
	held, k := l.lease.keepAlive(ctx)
	return held, k.stop
}
