package dedup

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/dedup/dedup/backend"
)

var (
	errMaxRun  = fmt.Errorf("%w: the work ran for longer than MaxRun", ErrLeaseLost)
	errClosing = fmt.Errorf("%w: the Guard is %w", ErrLeaseLost, backend.ErrClosed)
)

// A keeper renews a lease while work runs, and cancels the work before the store
// could give the key to someone else.
type keeper struct {
	lease      *lease
	cancelWork context.CancelCauseFunc
	running    context.Context // ends at stop, and not with the caller's context
	endRunning context.CancelFunc
	settled    atomic.Bool // a loss has been reported, or the work has stopped
	recording  atomic.Bool
}

type leaseKey struct{}

// keepAlive starts a keeper, and returns the context for the work.
func (l *lease) keepAlive(ctx context.Context) (context.Context, *keeper) {
	k := &keeper{lease: l}
	var work context.Context
	work, k.cancelWork = context.WithCancelCause(context.WithValue(ctx, leaseKey{}, l))
	k.running, k.endRunning = context.WithCancel(l.g.life.detach(ctx))

	l.mu.Lock()
	over := l.over
	l.keepers = append(l.keepers, k)
	l.mu.Unlock()

	if over {
		k.cancelWork(ErrLeaseLost)
		k.stop()
		return work, k
	}
	if k.check() > 0 {
		l.g.life.spawn(k.watch)
	}
	l.g.life.spawn(k.renew)
	return work, k
}

// finish ends the work, but keeps the claim until stop, for the sake of its record.
func (k *keeper) finish() {
	k.settled.Store(true)
	k.recording.Store(true)
	k.cancelWork(nil)
}

func (k *keeper) stop() {
	k.settled.Store(true)
	k.cancelWork(nil)
	k.endRunning()

	l := k.lease
	l.mu.Lock()
	defer l.mu.Unlock()
	l.keepers = slices.DeleteFunc(l.keepers, func(other *keeper) bool { return other == k })
}

// watch never calls the store, so nothing that the store does can delay it.
func (k *keeper) watch() {
	for wait := k.check(); wait > 0; wait = k.check() {
		select {
		case <-time.After(wait):
		case <-k.lease.g.life.closing:
		case <-k.running.Done():
			k.check() // in case it was Close that ended it
			return
		}
	}
}

// check returns for how long the work may go on, or cancels it and returns 0.
func (k *keeper) check() time.Duration {
	l := k.lease
	// The margin is for the work to notice, and for clocks that drift apart.
	safe, allowed := l.left()-l.ttl/10, l.maxRun-time.Since(l.began)
	switch {
	case l.g.life.isClosing():
		k.cancelWork(errClosing)
	case allowed <= 0:
		k.lose(errMaxRun)
	case safe <= 0:
		k.lose(ErrLeaseLost)
	default:
		return min(safe, allowed)
	}
	return 0
}

// renew goes on after the work is cancelled. Work that is slow to stop is safer
// with its claim than without.
func (k *keeper) renew() {
	l := k.lease
	ctx, cancel := context.WithDeadline(k.running, l.began.Add(l.maxRun))
	defer cancel()
	var pause time.Duration
	pauses := backoff{limit: min(l.ttl/10, maxPause)}
	for sleep(ctx, max(pause, l.left()-l.ttl*2/3)) {
		ttl := l.ttl
		if k.recording.Load() {
			// Each renewal makes the Swap of a slow record miss, so this is the last.
			ttl += l.g.config.timeout
		}
		attempt, cancel := context.WithTimeout(ctx, min(l.ttl/3, l.g.config.timeout))
		held, err := l.tryExtend(attempt, l.horizonIn(ttl), ttl)
		cancel()
		switch {
		case err != nil:
			pause = pauses.next()
		case held:
			pause, pauses.last = 0, 0
		case ctx.Err() == nil:
			_ = l.lost() // reported by lose
			return
		}
	}
}

func (k *keeper) lose(cause error) {
	k.cancelWork(cause)
	if k.settled.Swap(true) {
		return
	}
	g := k.lease.g
	g.config.logger.WarnContext(k.running, "dedup: running work lost its lease, and was cancelled", "key", k.lease.key, "error", cause)
	g.observe(k.running, OpRenew, OutcomeLeaseLost, k.lease.began, cause)
}
