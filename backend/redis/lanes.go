package redis

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"

	goredis "github.com/redis/go-redis/v9"

	"github.com/dedup/dedup/backend/internal/batch"
	"github.com/dedup/dedup/internal/attempt"
)

// maxBatch keeps one batch's script from holding up the server for long.
const maxBatch = 256

// lanes gives each primary a batcher of its own, so that a slow shard holds up no other.
type lanes struct {
	config  batch.Config
	only    *batch.Batcher // nil on a cluster
	cluster *goredis.ClusterClient
	routed  atomic.Bool // the client knows the cluster's layout, and no longer blocks for it

	mu     sync.Mutex
	byAddr map[string]*batch.Batcher // nil after close
}

func newLanes(s *Store) *lanes {
	l := &lanes{config: batch.Config{Send: s.send, MaxCalls: maxBatch}, cluster: s.cluster, byAddr: map[string]*batch.Batcher{}}
	if client, ok := s.client.(*goredis.Client); ok {
		o := client.Options() // with a negative timeout it sets no deadline at all
		l.config.Punctual = o.ContextTimeoutEnabled && o.ReadTimeout >= 0 && o.WriteTimeout >= 0
	}
	if l.cluster == nil {
		l.only = batch.New(l.config)
		l.byAddr[""] = l.only
	}
	return l
}

func (l *lanes) do(ctx context.Context, op batch.Op) ([]byte, error) {
	if l.only != nil {
		return l.only.Do(ctx, op)
	}
	lane, err := l.find(ctx, op.Key)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", attempt.ErrNotSent, err)
	}
	return lane.Do(ctx, op)
}

func (l *lanes) find(ctx context.Context, key string) (_ *batch.Batcher, err error) {
	var primary *goredis.Client
	if l.routed.Load() {
		primary, err = l.cluster.MasterForKey(ctx, key)
	} else if primary, err = interruptible(ctx, func() (*goredis.Client, error) { return l.cluster.MasterForKey(ctx, key) }); err == nil {
		l.routed.Store(true)
	}
	if err != nil {
		return nil, err
	}

	l.mu.Lock()
	defer l.mu.Unlock()
	if l.byAddr == nil {
		return nil, errClosed
	}
	addr := primary.Options().Addr
	if l.byAddr[addr] == nil {
		l.byAddr[addr] = batch.New(l.config)
	}
	return l.byAddr[addr], nil
}

func (l *lanes) close() {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, lane := range l.byAddr {
		lane.Close()
	}
	l.byAddr = nil
}
