package dedup

import (
	"cmp"
	"context"
	"crypto/rand"
	"sync"
	"time"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/internal/dispatch"
	"github.com/dedup/dedup/internal/lease"
	"github.com/dedup/dedup/internal/record"
)

// Ready reports whether a new call would be taken now, and is meant for a readiness check or an alert. Unlike
// [Guard.Ping], it gives an [ErrUnavailable] on a store that answers reads and takes no new key, such as a full
// one. It needs both stores of a move, and each primary of a Redis Cluster.
//
// It writes a small record under a key of its own, and deletes it. If that fails halfway, the record
// expires after 10 s. Calls that overlap share one such probe, and its answer.
func (g *Guard) Ready(ctx context.Context) error {
	return g.call(ctx, OpReady, func() error {
		if err := ctx.Err(); err != nil {
			return err
		}
		p := g.joinProbe(ctx)
		select {
		case <-p.done:
			return p.err
		case <-ctx.Done():
			return ctx.Err()
		}
	})
}

// readiness is what a Guard keeps for Ready.
type readiness struct {
	stores []backend.Store // in the order of the client's

	mu      sync.Mutex
	running *probe // or nil
}

// A probe is one test of whether the stores take a new key.
type probe struct {
	done chan struct{} // closed once err is set
	err  error
}

// joinProbe returns the probe that is running, or starts one. With a probe each, a burst of
// callers could overload the store's queue, and so fail each other and real calls.
func (g *Guard) joinProbe(ctx context.Context) *probe {
	r := &g.readiness
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.running == nil {
		r.running = &probe{done: make(chan struct{})}
		// The probe outlives a caller who leaves, since others wait for it, and it has a record to delete.
		go g.runProbe(context.WithoutCancel(ctx), r.running)
	}
	return r.running
}

func (g *Guard) runProbe(ctx context.Context, p *probe) {
	p.err = g.client.Admit(func() error { return g.probeStores(ctx) })
	g.readiness.mu.Lock()
	defer g.readiness.mu.Unlock()
	g.readiness.running = nil
	close(p.done)
}

func (g *Guard) probeStores(ctx context.Context) error {
	for i, sender := range g.client.Stores() {
		store := g.readiness.stores[i]
		keys, err := g.probeKeys(ctx, store, sender)
		if err != nil {
			return err
		}
		write := createAndDelete
		if keepsHistory(store) {
			write = swapNothing
		}
		errs := make([]error, len(keys))
		var writes sync.WaitGroup
		for n, key := range keys[1:] {
			writes.Go(func() { errs[n+1] = write(ctx, sender, key) })
		}
		errs[0] = write(ctx, sender, keys[0])
		writes.Wait()
		if err := cmp.Or(errs...); err != nil {
			return err
		}
	}
	return nil
}

// A shardedStore spreads its keys over servers, each of which can be full by itself.
type shardedStore interface {
	KeyOnEachPrimary(ctx context.Context, newKey func() string) ([]string, error)
}

// probeKeys returns an unused key for each of a store's servers, and at least one.
func (g *Guard) probeKeys(ctx context.Context, store backend.Store, sender *lease.Store) (keys []string, err error) {
	newKey := func() string { return g.storedKey(record.KindProbe, rand.Text()) }
	sharded, ok := store.(shardedStore)
	if !ok {
		return []string{newKey()}, nil
	}
	lookUp, cancel := context.WithTimeout(ctx, g.config.Timeout)
	defer cancel()
	err = sender.Retry(ctx, func(lease.Attempt) (err error) {
		keys, err = sharded.KeyOnEachPrimary(lookUp, newKey)
		return err
	})
	return keys, err
}

const probeTTL = 10 * time.Second

// probeValue is no claim, which Redis's store would remember for a restoration, in room that real records need.
var probeValue = []byte("probe")

// createAndDelete is admitted or refused as a claim is.
func createAndDelete(ctx context.Context, store *lease.Store, key string) error {
	_, _, err := store.Send(ctx, dispatch.Op{Kind: dispatch.Create, Key: key, Value: probeValue, TTL: probeTTL}, dispatch.New)
	if err != nil {
		return err
	}
	_, err = store.Continue(ctx, dispatch.Op{Kind: dispatch.Delete, Key: key, Old: probeValue})
	return err
}

// keepsHistory reports whether even a deleted record takes room. In etcd it counts against
// the quota until a compaction, so a fleet's probes would fill the store that they watch.
func keepsHistory(store backend.Store) bool {
	namer, ok := store.(backend.Namer)
	return ok && namer.Name() == "etcd"
}

// swapNothing swaps a record that is not there, which changes nothing. etcd still puts it to its members,
// and checks its quota and the user's rights. With this TTL it needs no lease.
func swapNothing(ctx context.Context, store *lease.Store, key string) error {
	_, _, err := store.Send(ctx, dispatch.Op{Kind: dispatch.Swap, Key: key, Old: probeValue, Value: probeValue, TTL: backend.Forever}, dispatch.New)
	return err
}
