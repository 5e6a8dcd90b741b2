package redis

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"

	goredis "github.com/redis/go-redis/v9"

	"github.com/dedup/dedup/backend/storekit"
)

// A cluster is the client of a Redis Cluster.
type cluster struct {
	*goredis.ClusterClient
	routed atomic.Bool // the client knows the cluster's layout, and no longer blocks for it
}

func (c *cluster) addrOf(ctx context.Context, key string) (addr string, err error) {
	var primary *goredis.Client
	if c.routed.Load() {
		primary, err = c.MasterForKey(ctx, key)
	} else if primary, err = interruptible(ctx, func() (*goredis.Client, error) { return c.MasterForKey(ctx, key) }); err == nil {
		c.routed.Store(true)
	}
	if err != nil {
		c.ReloadState(context.WithoutCancel(ctx))
		return "", fmt.Errorf("redis: %w", explain(err, c.routed.Load()))
	}
	return primary.Options().Addr, nil
}

type sendFunc = func(context.Context, []*storekit.Op) error

// reloading has the client look at the layout again after a batch that fails or hangs.
// If a primary has gone silent, the client would take a minute to learn of its successor.
func (c *cluster) reloading(send sendFunc) sendFunc {
	return func(ctx context.Context, ops []*storekit.Op) error {
		reload := func() { c.ReloadState(context.WithoutCancel(ctx)) }
		stop := context.AfterFunc(ctx, reload)
		err := send(ctx, ops)
		if stop() && (err != nil || slices.ContainsFunc(ops, func(op *storekit.Op) bool { return op.Err != nil })) {
			reload()
		}
		return err
	}
}

// interruptible returns when ctx ends, which go-redis does not do during a read.
func interruptible[T any](ctx context.Context, call func() (T, error)) (T, error) {
	var (
		result T
		err    error
		done   = make(chan struct{})
	)
	go func() {
		defer close(done)
		result, err = call()
	}()
	select {
	case <-done:
		return result, err
	case <-ctx.Done():
		var zero T
		return zero, ctx.Err()
	}
}
