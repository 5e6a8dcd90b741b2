package redis

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync/atomic"

	goredis "github.com/redis/go-redis/v9"

	"github.com/dedup/dedup/backend/storekit"
)

// A cluster is the client of a Redis Cluster.
type cluster struct {
	*goredis.ClusterClient
	knowsLayout atomic.Bool // the client has loaded the cluster's layout, so a look-up no longer blocks
}

// addrOf returns the address of the primary that holds key.
func (c *cluster) addrOf(ctx context.Context, key string) (string, error) {
	primary, err := c.nodeOf(ctx, nameOf(key))
	if err != nil {
		c.ReloadState(context.WithoutCancel(ctx))
		if !c.knowsLayout.Load() {
			return "", fmt.Errorf("redis: %w", explainFirstContact(err))
		}
		return "", fmt.Errorf("redis: %w", explain(err))
	}
	return primary.Options().Addr, nil
}

func (c *cluster) nodeOf(ctx context.Context, name string) (*goredis.Client, error) {
	if c.knowsLayout.Load() {
		return c.MasterForKey(ctx, name)
	}
	primary, err := interruptible(ctx, func() (*goredis.Client, error) { return c.MasterForKey(ctx, name) })
	if err == nil {
		c.knowsLayout.Store(true)
	}
	return primary, err
}

// drawsPerPrimary is how many keys KeyOnEachPrimary draws for each primary that it has found. If the primaries have
// equal shares of the slots, it misses one with a chance of e^-64. Asking for the layout would cost a round trip.
const drawsPerPrimary = 64

// KeyOnEachPrimary picks a key for each primary from those that newKey returns, which must be random. A Guard's
// Ready writes them. A cluster's primary that has under a tenth of an equal share of the slots can be missed.
func (s *Store) KeyOnEachPrimary(ctx context.Context, newKey func() string) ([]string, error) {
	if s.cluster == nil {
		return []string{newKey()}, nil
	}
	byAddr := map[string]string{}
	for draws := 0; draws == 0 || draws < drawsPerPrimary*len(byAddr); draws++ {
		key := newKey()
		addr, err := s.cluster.addrOf(ctx, key)
		if err != nil {
			return nil, err
		}
		byAddr[addr] = key
	}
	return slices.Collect(maps.Values(byAddr)), nil
}

type sendFunc = func(context.Context, []*storekit.Op) error

// reloadingOnFailure wraps send so that the client reloads the cluster's layout after a batch that fails or hangs.
// Otherwise, if a primary has gone silent, the client would take a minute to learn of its successor.
func (c *cluster) reloadingOnFailure(send sendFunc) sendFunc {
	return func(ctx context.Context, ops []*storekit.Op) error {
		reload := func() { c.ReloadState(context.WithoutCancel(ctx)) }
		stop := context.AfterFunc(ctx, reload)
		err := send(ctx, ops)
		hasReloaded := !stop()
		hasFailed := err != nil || slices.ContainsFunc(ops, func(op *storekit.Op) bool { return op.Err != nil })
		if hasFailed && !hasReloaded {
			reload()
		}
		return err
	}
}

// interruptible runs call on another goroutine, and returns as soon as ctx ends, which go-redis does not do during a read.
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
