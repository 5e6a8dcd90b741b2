package dedup

import (
	"context"
	"errors"
)

// Fence returns a number that is greater than any that an earlier holder of the
// same key got, and stays the same for this holder. ctx must come from [Do],
// [Guard.Once] or [Lock.KeepAlive]; if they are nested, the innermost counts.
//
// Send the number with each write, and have the receiver refuse one that is lower
// than the highest it has seen. That turns away a holder that was paused past its
// lease. It does not keep a successor from repeating work that was already done.
//
// The first call asks the store. A holder that has lost the key gets [ErrLeaseLost].
func Fence(ctx context.Context) (uint64, error) {
	l, ok := ctx.Value(leaseKey{}).(*lease)
	if !ok {
		return 0, invalid("Fence needs a context from Do, Once or KeepAlive")
	}
	var fence uint64
	err := l.g.call(ctx, OpFence, func() (err error) {
		if cause := context.Cause(ctx); errors.Is(cause, ErrLeaseLost) {
			return cause
		}
		fence, err = l.fenceOnce(ctx)
		return err
	})
	return fence, err
}

func (l *lease) fenceOnce(ctx context.Context) (uint64, error) {
	if l.isOver() {
		return 0, ErrLeaseLost
	}
	if fence := l.keepFence(0); fence != 0 {
		return fence, nil
	}
	var fence uint64
	err := l.g.retry(ctx, l.g.patience(), func(ctx context.Context) (err error) {
		for {
			if fence, err = l.g.store.Fence(ctx, l.key, l.value(l.lastSeen())); err != nil || fence != 0 {
				return err
			}
			// A renewal may have changed the value meanwhile.
			if current, err := l.g.store.Get(ctx, l.key); err != nil || !l.adopt(current) {
				return err
			}
		}
	})
	if err != nil {
		return 0, err
	}
	if fence == 0 {
		return 0, l.lost()
	}
	return l.keepFence(fence), nil
}

// keepFence returns the first fence that it was given.
func (l *lease) keepFence(fence uint64) uint64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.fence == 0 {
		l.fence = fence
	}
	return l.fence
}
