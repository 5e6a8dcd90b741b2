package callback

import (
	"context"
	"errors"
	"fmt"
	"sync"
)

// A Failure ends an adapter's context when one of its streams cannot go on, and keeps the cause.
type Failure struct {
	stop context.CancelFunc

	mu    sync.Mutex
	cause error
}

// UntilFailure returns a context that ends with ctx, or at the first call of Fail. Call Stop when it is no longer needed.
func UntilFailure(ctx context.Context) (context.Context, *Failure) {
	ctx, stop := context.WithCancel(ctx)
	return ctx, &Failure{stop: stop}
}

// Fail is for mq.Broker's field of that name. It keeps the first error.
func (f *Failure) Fail(err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.cause == nil {
		f.cause = err
	}
	f.stop()
}

// Stop ends the context with no cause.
func (f *Failure) Stop() { f.stop() }

// Join adds the cause, if there is one, to the adapter's own error.
func (f *Failure) Join(adapter string, err error) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.cause == nil {
		return err
	}
	return errors.Join(err, fmt.Errorf("%s: %w", adapter, f.cause))
}
