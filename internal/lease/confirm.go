package lease

import (
	"context"

	"github.com/dedup/dedup/internal/dispatch"
)

// Err returns an [ErrLost] unless work may begin now. It reads the clock itself, since a process
// that wakes from a pause may run on for a moment before its keeper does.
func (l *Lease) Err() error {
	switch {
	case l.client.Err() != nil:
		return errClosing
	case l.isGivenUp():
		return errMaxRun
	case l.isOver() || l.left() <= Margin(l.terms.TTL):
		return ErrLost
	case l.previous != nil:
		return l.previous.Err()
	default:
		return nil
	}
}

// Confirm asks the store whether the claim stands, and returns [ErrLost] if not. Unlike Err, it relies on no clock.
func (l *Lease) Confirm(ctx context.Context) error {
	if l.previous != nil {
		if err := l.previous.Confirm(ctx); err != nil {
			return err
		}
	}
	var held bool
	err := l.client.Retry(ctx, func(a Attempt) error {
		reply := a.Begun().Do(dispatch.Op{Kind: dispatch.Get, Key: l.key})
		held = reply.Err == nil && l.adopt(reply.Current)
		return reply.Err
	})
	if err == nil && !held {
		return l.lost()
	}
	return err
}
