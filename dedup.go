package dedup

import (
	"context"
	"sync"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/internal/lease"
	"github.com/dedup/dedup/internal/record"
)

// A Guard stops duplicates. It is safe for concurrent use, and Guards with the
// same store and namespace act as one, in any number of processes.
//
// A Guard fails closed: when the store cannot say who is first, nobody is, and
// the call returns [ErrUnavailable]. So do new calls that a store has no time for,
// since work that has begun comes first.
type Guard struct {
	config    config
	owned     []backend.Store // those that Open has made
	storeName string
	keyPrefix record.Prefix
	client    *lease.Client

	// suspectTask is held while Resume makes an attempt at a task that may be killing its processes.
	suspectTask sync.Mutex

	readiness readiness

	stopWatching []func() // each ends the reports of one store's losses
}

// New returns a Guard on a store that the caller keeps, and closes after the Guard.
func New(store backend.Store, opts ...Option) (*Guard, error) {
	if store == nil {
		return nil, invalid("the store is nil")
	}
	config, err := newConfig(opts, nil)
	if err != nil {
		return nil, err
	}
	return newGuard(store, config), nil
}

func newGuard(store backend.Store, config config) *Guard {
	g := &Guard{config: config, storeName: "custom", keyPrefix: record.PrefixOf(config.Namespace)}
	g.client = lease.NewClient(store, config.previous, lease.Config{
		Timeout:      config.Timeout,
		Logger:       config.logger,
		OnLost:       g.observeLost,
		OnOverdue:    g.observeOverdue,
		OnLateRecord: g.observeLateRecord,
		OnFence:      g.observeFence,
	})
	if namer, ok := store.(backend.Namer); ok {
		g.storeName = namer.Name()
	}
	if config.previous != nil {
		g.readiness.stores = append(g.readiness.stores, config.previous)
	}
	g.readiness.stores = append(g.readiness.stores, store)
	g.watchLosses(store)
	g.watchLosses(config.previous)
	return g
}

// Ping reports whether the store answers a read, and during a move whether both do. It leaves no record.
// A full store still answers, so for a readiness check use [Guard.Ready].
func (g *Guard) Ping(ctx context.Context) error {
	return g.call(ctx, OpPing, func() error {
		_, err := g.readEach(ctx, g.storedKey(record.KindProbe, ""))
		return err
	})
}

// Close refuses new calls, cancels the contexts of running work, and waits up to
// one timeout for that work to return and its results to be recorded. It then
// closes the store, if [Open] made it, and waits for that for one more timeout, or
// 3 s if that is longer. A store that takes longer still is left behind, and Close
// returns an [ErrUnavailable]. Locks that are held expire by themselves.
//
// Calls after Close return an [ErrUnavailable] that wraps [backend.ErrClosed].
func (g *Guard) Close() error {
	for _, stop := range g.stopWatching {
		stop()
	}
	return g.client.Close(func() error { return closeAll(g.owned) })
}

// call runs the body of a public method, unless the Guard is closed, and reports it.
func (g *Guard) call(ctx context.Context, op Op, body func() error) error {
	start := g.observationStart()
	err := g.client.Admit(body)
	g.observe(ctx, op, outcomeOf(err), start, err)
	return err
}
