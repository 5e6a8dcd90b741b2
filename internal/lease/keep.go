package lease

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/dedup/dedup/backend"
)

var (
	errMaxRun  = fmt.Errorf("%w: the work ran for longer than MaxRun", ErrLost)
	errOverdue = fmt.Errorf("%w: the work ran for longer than MaxRun, and keeps its key only until it returns", ErrLost)
	errClosing = fmt.Errorf("%w: the Guard is %w", ErrLost, backend.ErrClosed)
)

// A holding is what a keeper keeps: a lease, or a [Group] of them.
type holding interface {
	// left returns for how long its keys are sure to stay its own.
	left() time.Duration
	// renew makes it last for ttl from now, and reports false if there is nothing left to renew.
	renew(a Attempt, ttl time.Duration) (held bool, err error)
}

// A Keeper renews a lease while work runs, and cancels the work before the store
// could give the key to someone else.
type Keeper struct {
	held       holding
	lease      *Lease // the one that is held, or the oldest of a group
	caller     leaseContext
	cancelWork context.CancelCauseFunc
	recording  atomic.Bool
	isOverdue  atomic.Bool

	// previous keeps the same keys in the previous store, during a move. Its work's context is
	// this one's caller, so either can cancel the work (invariant 10).
	previous *Keeper
	isQuiet  atomic.Bool // see quiet

	// The client's dormant.mu guards these.
	alarm      *time.Timer
	endRunning context.CancelFunc // nil until it wakes
}

// A leaseContext is a caller's context, with the lease added to its values.
type leaseContext struct {
	context.Context
	lease  *Lease // nil for a group
	keeper *Keeper
}

type (
	contextKey struct{}
	keeperKey  struct{}
)

func (c *leaseContext) Value(key any) any {
	switch key {
	case contextKey{}:
		return c.lease
	case keeperKey{}:
		return c.keeper
	}
	return c.Context.Value(key)
}

// From returns the innermost lease whose work has ctx, or nil.
func From(ctx context.Context) *Lease {
	l, _ := ctx.Value(contextKey{}).(*Lease)
	return l
}

// GivenUpAt returns when MaxRun ends the renewal for the innermost work that has ctx, if it ever does.
func GivenUpAt(ctx context.Context) (at time.Time, ever bool) {
	k, _ := ctx.Value(keeperKey{}).(*Keeper)
	if k == nil || k.lease.terms.KeepsOverdue {
		return time.Time{}, false
	}
	return k.lease.start.Add(k.lease.terms.MaxRun), true
}

// Keep starts a keeper, and returns the context for the work. The keeper runs until
// it is stopped, or the lease is recorded or released.
func (l *Lease) Keep(ctx context.Context) (context.Context, *Keeper) {
	k := &Keeper{held: l, lease: l}
	if l.previous != nil {
		ctx, k.previous = l.previous.Keep(ctx)
	}
	k.caller = leaseContext{ctx, l, k}
	work := k.begin()

	l.mu.Lock()
	over := l.over
	l.keepers = append(l.keepers, k)
	l.mu.Unlock()

	if over {
		k.cancelWork(ErrLost)
		k.stop()
	} else {
		k.check()
	}
	return work, k
}

// begin returns the context for the work.
func (k *Keeper) begin() (work context.Context) {
	work, k.cancelWork = context.WithCancelCause(&k.caller)
	k.lease.client.dormant.add(k, min(k.untilRenewal(), k.lease.untilMaxRun()))
	return work
}

func (k *Keeper) untilRenewal() time.Duration {
	ttl := k.lease.terms.TTL
	return k.held.left() - ttl + renewalInterval(ttl)
}

func (l *Lease) untilMaxRun() time.Duration { return l.terms.MaxRun - time.Since(l.start) }

// isGivenUp reports whether MaxRun has ended the lease's renewal.
func (l *Lease) isGivenUp() bool { return !l.terms.KeepsOverdue && l.untilMaxRun() <= 0 }

// AfterEachRenewal is for a record that must last as long as the lease. upkeep runs on a goroutine
// of its own, so that it cannot delay a renewal. Its context ends when the keeper stops.
func (l *Lease) AfterEachRenewal(upkeep func(context.Context)) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.upkeep = upkeep
}

func (l *Lease) startUpkeep(ctx context.Context) {
	l.mu.Lock()
	upkeep := l.upkeep
	l.mu.Unlock()
	if upkeep != nil {
		l.client.life.spawn(func() { upkeep(ctx) })
	}
}

// wake starts the keeper's goroutines, which end at Stop and not with the caller's context (invariant 6).
func (k *Keeper) wake() {
	life := k.lease.client.life
	running, end := context.WithCancel(life.detach(k.caller.Context))
	k.endRunning = end
	life.spawn(func() { k.watch(running) })
	life.spawn(func() { k.renew(running) })
}

// Finish ends the context of work that has succeeded. Renewal goes on, for the sake of its record.
func (k *Keeper) Finish() {
	for ; k != nil; k = k.previous {
		k.quiet().Store(true)
		k.recording.Store(true)
		k.cancelWork(nil)
	}
}

// Stop ends the work's context, and renewal.
func (k *Keeper) Stop() {
	for ; k != nil; k = k.previous {
		k.stop()
	}
}

// quiet is set once a loss has been reported, or the work has stopped and there is none to report.
// The keepers of a move share it.
func (k *Keeper) quiet() *atomic.Bool { return &cmp.Or(k.previous, k).isQuiet }

func (k *Keeper) stop() {
	k.quiet().Store(true)
	k.cancelWork(nil)
	l := k.lease
	l.client.dormant.stop(k)

	l.mu.Lock()
	defer l.mu.Unlock()
	l.keepers = slices.DeleteFunc(l.keepers, func(other *Keeper) bool { return other == k })
}

// stopKeepers ends the lease on this side. The claim may still stand in the store.
func (l *Lease) stopKeepers() {
	for _, k := range l.end() {
		k.stop()
	}
}

// watch cancels the work in time. It never calls the store (invariant 4).
func (k *Keeper) watch(running context.Context) {
	for wait := k.check(); wait > 0; wait = k.check() {
		select {
		case <-time.After(wait):
		case <-k.lease.client.life.closing:
		case <-running.Done():
			k.check() // in case it was Close that ended it
			return
		}
	}
}

// check cancels the work if it is time to. It returns when to check again, or 0 if the lease is no longer safe.
func (k *Keeper) check() time.Duration {
	l := k.lease
	safe, allowed := k.held.left()-Margin(l.terms.TTL), l.untilMaxRun()
	switch {
	case l.client.Err() != nil:
		k.cancelWork(errClosing)
	case allowed <= 0 && !l.terms.KeepsOverdue:
		k.lose(errMaxRun)
	case safe <= 0:
		k.lose(ErrLost)
	case allowed <= 0:
		k.cancelOverdue()
		return safe
	default:
		return min(safe, allowed)
	}
	return 0
}

// renew goes on after the work is cancelled. Work that is slow to stop is safer
// with its claim than without.
func (k *Keeper) renew(ctx context.Context) {
	if !k.lease.terms.KeepsOverdue {
		limited, cancel := context.WithTimeout(ctx, k.lease.untilMaxRun())
		defer cancel()
		k.renewUntil(limited)
		if limited.Err() == nil || !k.recording.Load() {
			return
		}
		// MaxRun limits the work, which has ended in time. Its result may still be waiting for the link.
	}
	k.renewUntil(ctx)
}

// renewUntil returns when ctx ends, or the lease is lost.
func (k *Keeper) renewUntil(ctx context.Context) {
	l, c := k.lease, k.lease.client
	var pause time.Duration
	// Pauses are short enough that a store which comes back late still gets a try before the margin.
	pauses := backoff{limit: min(Margin(l.terms.TTL), maxPause)}
	for sleep(ctx, max(pause, k.untilRenewal())) {
		headStart := k.headStart()
		if headStart > 0 && !sleep(ctx, headStart) {
			return
		}
		ttl := l.terms.TTL
		if k.recording.Load() {
			// Each renewal makes the Swap of a slow record miss, so this one lasts until that has had its time.
			ttl += c.config.Timeout
		}
		held, err := k.held.renew(c.newAttempt(ctx, min(renewalInterval(l.terms.TTL), c.config.Timeout)), ttl)
		switch {
		case err != nil:
			pause = pauses.next()
		case held:
			pause, pauses.last = 0, 0
			l.startUpkeep(ctx)
		case ctx.Err() == nil:
			l.Lose()
			return
		}
	}
}

// cancelOverdue cancels work that has reached MaxRun and keeps its lease. That lease can still be lost.
func (k *Keeper) cancelOverdue() {
	if k.previous != nil {
		return // that keeper started first, and cancels this one's work too
	}
	// As in lose, these come first.
	wasOverdue := k.isOverdue.Swap(true)
	wasQuiet := k.quiet().Load()
	k.cancelWork(errOverdue)
	if wasOverdue || wasQuiet {
		return
	}
	config := &k.lease.client.config
	config.Logger.WarnContext(k.caller.Context, "dedup: work ran for too long and was cancelled; it keeps its key until it returns", "key", k.lease.key, "limit", k.lease.terms.MaxRun)
	config.OnOverdue(k.caller.Context, k.lease.start, errOverdue)
}

func (k *Keeper) lose(cause error) {
	// This comes first because the work, once cancelled, may stop the keeper at any moment.
	wasQuiet := k.quiet().Swap(true)
	k.cancelWork(cause)
	if wasQuiet {
		return
	}
	config := &k.lease.client.config
	config.Logger.WarnContext(k.caller.Context, "dedup: running work lost its lease, and was cancelled", "key", k.lease.key, "error", cause)
	config.OnLost(k.caller.Context, k.lease.start, cause)
}
