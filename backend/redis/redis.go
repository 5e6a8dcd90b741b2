// Package redis is a store on Redis 7.0 or later: standalone, Cluster or Sentinel.
//
// Redis can lose acknowledged writes, and then a duplicate runs: in a failover,
// because replication is asynchronous; in a restart, unless it has
// appendfsync always; and under any maxmemory-policy but noeviction.
//
// Importing the package registers these URLs, each also with rediss for TLS:
//
//	redis://[user:password@]host[:6379][/db]
//	redis+cluster://[user:password@]host[:6379][,host...]
//	redis+sentinel://[user:password@]host[:26379][,host...]/master[/db]
package redis

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	goredis "github.com/redis/go-redis/v9"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/backend/internal/args"
	"github.com/dedup/dedup/backend/internal/batch"
	"github.com/dedup/dedup/internal/attempt"
)

var errClosed = fmt.Errorf("redis: store is %w", backend.ErrClosed)

// Options configures a [Store].
type Options struct {
	// MinReplicas, if positive, makes a call fail unless that many replicas have
	// the record that it answers with. It narrows the loss in a failover and does
	// not rule it out: Redis may promote a replica that was not among them.
	MinReplicas int

	// DisableBatching gives each call a round trip of its own. By default concurrent calls
	// share one, and a script of many keys, which a proxy that shards them may misroute.
	DisableBatching bool
}

// A Store is a [backend.Store] on Redis. Each call takes one round trip, which it may share.
type Store struct {
	tracking
	client      goredis.UniversalClient
	cluster     *goredis.ClusterClient // the same client, or nil
	owned       bool                   // Close closes the client
	minReplicas int
	lanes       *lanes // nil without batching
	closed      atomic.Bool
}

type tracking = attempt.Tracking

// New returns a store on the caller's client, which it never closes. The client
// may resend commands, route reads to replicas and ignore contexts. It must not
// be a Ring, which moves keys to another server when one is down.
func New(client goredis.UniversalClient, opts Options) *Store {
	s := &Store{client: client, minReplicas: opts.MinReplicas}
	s.cluster, _ = client.(*goredis.ClusterClient)
	if !opts.DisableBatching {
		s.lanes, s.tracking = newLanes(s), attempt.Track(s)
	}
	return s
}

// Name implements [backend.Namer].
func (s *Store) Name() string { return "redis" }

// Create implements [backend.Store].
func (s *Store) Create(ctx context.Context, key string, value []byte, ttl time.Duration) ([]byte, error) {
	if err := args.CheckWrite(ctx, key, ttl, value); err != nil {
		return nil, err
	}
	current, err := s.do(ctx, batch.Op{Kind: batch.Create, Key: key, Value: value, TTL: ttl})
	if errors.Is(err, backend.ErrFull) {
		// A full Redis refuses the SET even if it would write nothing.
		if current, getErr := s.Get(ctx, key); getErr == nil && current != nil {
			return current, nil
		}
	}
	return current, err
}

// Swap implements [backend.Store].
func (s *Store) Swap(ctx context.Context, key string, old, value []byte, ttl time.Duration) ([]byte, error) {
	if err := args.CheckWrite(ctx, key, ttl, old, value); err != nil {
		return nil, err
	}
	return s.do(ctx, batch.Op{Kind: batch.Swap, Key: key, Old: old, Value: value, TTL: ttl})
}

// Delete implements [backend.Store].
func (s *Store) Delete(ctx context.Context, key string, old []byte) ([]byte, error) {
	if err := args.Check(ctx, key, old); err != nil {
		return nil, err
	}
	return s.do(ctx, batch.Op{Kind: batch.Delete, Key: key, Old: old})
}

// Get implements [backend.Store].
func (s *Store) Get(ctx context.Context, key string) ([]byte, error) {
	if err := args.Check(ctx, key); err != nil {
		return nil, err
	}
	return s.do(ctx, batch.Op{Kind: batch.Get, Key: key})
}

// Fence implements [backend.Store].
func (s *Store) Fence(ctx context.Context, key string, old []byte) (uint64, error) {
	if err := args.Check(ctx, key, old); err != nil {
		return 0, err
	}
	if s.closed.Load() {
		return 0, errClosed
	}
	command := goredis.NewCmd(ctx, "eval", fenceScript, 2, key, beside(key), string(old), millis(fenceMemory))
	fence, err := interruptible(ctx, func() (uint64, error) {
		if err := s.roundTrip(ctx, key, s.minReplicas, command); err != nil {
			return 0, err
		}
		return command.Uint64()
	})
	return fence, s.explain(ctx, err)
}

// Close implements [backend.Store].
func (s *Store) Close() error {
	if s.closed.Swap(true) {
		return nil
	}
	if s.lanes != nil {
		s.lanes.close()
	}
	if s.owned {
		return s.client.Close()
	}
	return nil
}

// beside returns a name that starts like key, for ACL patterns, and hashes to its slot.
func beside(key string) string { return key + "{" + key + "}" }

func (s *Store) do(ctx context.Context, op batch.Op) (current []byte, err error) {
	switch {
	case s.closed.Load():
		return nil, errClosed
	case s.lanes == nil || attempt.IsUrgent(ctx):
		current, err = s.doAlone(ctx, op)
	default:
		current, err = s.lanes.do(ctx, op)
	}
	return current, s.explain(ctx, err)
}

func (s *Store) doAlone(ctx context.Context, op batch.Op) ([]byte, error) {
	call := &batch.Call{Op: op.Clone()}
	return interruptible(ctx, func() ([]byte, error) {
		s.send(ctx, []*batch.Call{call})
		return call.Result(op)
	})
}

func (s *Store) explain(ctx context.Context, err error) error {
	switch {
	case err == nil:
		return nil
	case goredis.IsOOMError(err):
		return fmt.Errorf("redis: %w: %w", backend.ErrFull, err)
	case s.cluster != nil && !errors.Is(err, context.Canceled):
		// If a primary has gone silent, the client would take a minute to learn of its successor.
		s.cluster.ReloadState(context.WithoutCancel(ctx))
	}
	return fmt.Errorf("redis: %w", err)
}

// interruptible returns when ctx ends, which go-redis does not do during a read.
func interruptible[T any](ctx context.Context, call func() (T, error)) (T, error) {
	if ctx.Done() == nil {
		return call()
	}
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

// millis rounds up, because a record must never expire early.
func millis(d time.Duration) int64 { return int64((d-1)/time.Millisecond) + 1 }
