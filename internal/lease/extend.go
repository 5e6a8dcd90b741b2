package lease

import (
	"context"
	"errors"
	"time"

	"github.com/dedup/dedup/internal/dispatch"
)

var errTooSlow = errors.New("the store answered after most of the lease had passed")

// Extend makes the lease last for at least ttl from now, or returns [ErrLost].
func (l *Lease) Extend(ctx context.Context, ttl time.Duration) error {
	if l.isOver() {
		return ErrLost
	}
	if l.previous != nil {
		if err := l.previous.Extend(ctx, ttl); err != nil {
			return err
		}
	}
	goal, held := l.horizonIn(ttl), false
	err := l.client.newAttempt(ctx, l.client.patienceFor(l.terms.TTL)).retry(func(a Attempt) (err error) {
		held, err = l.tryExtend(a, goal, ttl)
		return err
	})
	switch {
	case err != nil:
		return err
	case !held:
		return l.lost()
	case l.previous != nil && l.previous.left() < leastUseful(ttl): // it has aged while the new store was asked (invariant 5)
		return Unavailable(errTooSlow)
	}
	return nil
}

// tryExtend moves the horizon to goal or beyond, by writing ttl.
func (l *Lease) tryExtend(a Attempt, goal, ttl time.Duration) (held bool, err error) {
	a = a.dueBy(l.safeUntil())
	for {
		reply := a.Do(l.extension(ttl))
		switch {
		case reply.Err != nil:
			l.propose(0)
			return false, reply.Err
		case !l.adopt(reply.Current):
			return false, nil
		case l.lastHorizon() < goal:
			// An earlier write of ours got there first, and made this one miss.
		case l.left() < leastUseful(ttl):
			return false, errTooSlow
		default:
			return true, nil
		}
	}
}

// extension returns the call that makes the claim last for ttl, or a read where that would shrink it (invariant 3).
func (l *Lease) extension(ttl time.Duration) dispatch.Op {
	old, next := l.lastHorizon(), l.horizonIn(ttl)
	if next <= old {
		return dispatch.Op{Kind: dispatch.Get, Key: l.key}
	}
	l.propose(next)
	return dispatch.Op{Kind: dispatch.Swap, Key: l.key, Old: l.claimUntil(old), Value: l.claimUntil(next), TTL: ttl + l.driftAllowance(ttl)}
}

func (l *Lease) renew(a Attempt, ttl time.Duration) (held bool, err error) {
	return l.tryExtend(a, l.horizonIn(ttl), ttl)
}

// driftAllowance is added to the TTL of a long extension while work runs. Clocks drift apart
// over the whole extension, and the keeper's margin covers only the lease's own TTL (invariant 4).
func (l *Lease) driftAllowance(ttl time.Duration) time.Duration {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.keepers) == 0 {
		return 0
	}
	return Margin(max(ttl-l.terms.TTL, 0))
}
