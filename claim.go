package dedup

import (
	"context"
	"errors"
	"time"
)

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
			if standing != nil {
				l.chaseStrays(ctx)
			}
			return standing, nil
		}
		err = writeErr
	case <-ctx.Done():
	}
	if !l.abandon(ctx, func() bool { <-written; return writeErr != nil || standing == nil }) {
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
		if !permanent(err) {
			l.strays.Store(true)
		}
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

// release frees the key. If ctx ends first, that goes on in the background.
func (l *lease) release(ctx context.Context) error {
	err := l.delete(ctx)
	if err != nil && ctx.Err() != nil {
		l.abandon(ctx, func() bool { return true })
	} else {
		l.chaseStrays(ctx)
	}
	return err
}

func (l *lease) chaseStrays(ctx context.Context) {
	if l.strays.Load() {
		l.abandon(ctx, func() bool { return false })
	}
}

// abandon deletes the claim in the background if mayStand, which may block, says
// so. While a failed Create may still land, it looks again for one more timeout.
// All this is best effort, since a claim also expires.
func (l *lease) abandon(ctx context.Context, mayStand func() bool) (started bool) {
	life := l.g.life
	return life.background(life.releases, func() {
		ctx := life.detach(ctx)
		if mayStand() {
			_ = l.delete(ctx)
		}
		for end := time.Now().Add(l.g.config.timeout); l.strays.Load() && time.Now().Before(end); {
			select {
			case <-time.After(l.g.patience()):
				_ = l.delete(ctx)
			case <-life.closing:
				return
			}
		}
	})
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
