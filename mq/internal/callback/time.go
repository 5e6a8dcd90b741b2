package callback

import (
	"context"
	"time"
)

const (
	// deadLetterTimeout limits one call of Config.DeadLetter.
	deadLetterTimeout = 30 * time.Second

	// DeadLetterGrace is how long that call may take once shutdown has come. With the adapters'
	// own waits it must fit into the 30 s that Kubernetes gives a process to stop.
	DeadLetterGrace = 5 * time.Second
)

// DeadLetter makes one call of Config.DeadLetter within its limits. running ends at shutdown.
func DeadLetter(running context.Context, call func(context.Context) error) error {
	ctx, release := Outlive(running, DeadLetterGrace)
	defer release()
	ctx, cancel := context.WithTimeout(ctx, deadLetterTimeout)
	defer cancel()
	return Recovered(func() error { return call(ctx) })
}

// Outlive returns a context that ends a while after ctx does.
func Outlive(ctx context.Context, while time.Duration) (context.Context, context.CancelFunc) {
	longer, cancel := context.WithCancel(context.WithoutCancel(ctx))
	unwatch := context.AfterFunc(ctx, func() {
		Sleep(longer, while)
		cancel()
	})
	return longer, func() {
		unwatch()
		cancel()
	}
}

// Sleep reports false if ctx has ended.
func Sleep(ctx context.Context, d time.Duration) bool {
	// A timer that is due at once is needless, and two of those can crash Go's race detector under testing/synctest.
	if d <= 0 {
		return ctx.Err() == nil
	}
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}
