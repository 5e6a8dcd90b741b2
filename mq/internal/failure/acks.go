package failure

import (
	"context"
	"sync/atomic"
)

// A handler that hangs returns no error that could carry its acks, so package mq asks for them through its context.

type acksKey struct{}

type acksSource = atomic.Pointer[func() []int]

// WatchAcks returns the context for a batch's handler, and a function that lists the indexes which it has acknowledged so far.
func WatchAcks(ctx context.Context) (_ context.Context, soFar func() []int) {
	source := new(acksSource)
	return context.WithValue(ctx, acksKey{}, source), func() []int {
		if list := source.Load(); list != nil {
			return (*list)()
		}
		return nil
	}
}

// ShowAcks answers the [WatchAcks] of ctx, if there is one and nothing has answered it.
func ShowAcks(ctx context.Context, list func() []int) {
	if source, isWatched := ctx.Value(acksKey{}).(*acksSource); isWatched {
		source.CompareAndSwap(nil, &list)
	}
}
