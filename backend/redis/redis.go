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
)

var errClosed = fmt.Errorf("redis: store is %w", backend.ErrClosed)

// Options configures a [Store].
type Options struct {
	// MinReplicas, if positive, makes a call fail unless that many replicas have
	// the record that it answers with. It narrows the loss in a failover and does
	// not rule it out: Redis may promote a replica that was not among them.
	MinReplicas int
}

// A Store is a [backend.Store] on Redis. Each call takes one round trip.
type Store struct {
	client      goredis.UniversalClient
	owned       bool // Close closes the client
	minReplicas int
	closed      atomic.Bool
}

// New returns a store on the caller's client, which it never closes. The client
// may resend commands, route reads to replicas and ignore contexts. It must not
// be a Ring, which moves keys to another server when one is down.
func New(client goredis.UniversalClient, opts Options) *Store {
	return &Store{client: client, minReplicas: opts.MinReplicas}
}

// Name implements [backend.Namer].
func (s *Store) Name() string { return "redis" }

// Create implements [backend.Store].
func (s *Store) Create(ctx context.Context, key string, value []byte, ttl time.Duration) ([]byte, error) {
	if err := args.CheckWrite(ctx, key, ttl, value); err != nil {
		return nil, err
	}
	// With GET, a resent SET tells the winner that it won. SETNX would say no.
	previous, err := bytesOf(s.sendReplicated(ctx, key, "set", key, string(value), "nx", "get", "px", millis(ttl)))
	if errors.Is(err, backend.ErrFull) {
		// A full Redis refuses the SET even if it would write nothing.
		if current, getErr := s.Get(ctx, key); getErr == nil && current != nil {
			return current, nil
		}
	}
	if err == nil && previous == nil {
		return value, nil
	}
	return previous, err
}

// Swap implements [backend.Store].
func (s *Store) Swap(ctx context.Context, key string, old, value []byte, ttl time.Duration) ([]byte, error) {
	if err := args.CheckWrite(ctx, key, ttl, old, value); err != nil {
		return nil, err
	}
	reply, err := s.sendReplicated(ctx, key, "eval", swapScript, 1, key, string(old), string(value), millis(ttl))
	if _, swapped := reply.(int64); swapped {
		return value, nil
	}
	return bytesOf(reply, err)
}

// Delete implements [backend.Store].
func (s *Store) Delete(ctx context.Context, key string, old []byte) ([]byte, error) {
	if err := args.Check(ctx, key, old); err != nil {
		return nil, err
	}
	// It waits for no replica: a record that comes back lets no duplicate through.
	return bytesOf(s.send(ctx, "eval", deleteScript, 1, key, string(old)))
}

// Get implements [backend.Store].
func (s *Store) Get(ctx context.Context, key string) ([]byte, error) {
	if err := args.Check(ctx, key); err != nil {
		return nil, err
	}
	return bytesOf(s.sendReplicated(ctx, key, "eval", getScript, 1, key))
}

// Fence implements [backend.Store].
func (s *Store) Fence(ctx context.Context, key string, old []byte) (uint64, error) {
	if err := args.Check(ctx, key, old); err != nil {
		return 0, err
	}
	reply, err := s.sendReplicated(ctx, key, "eval", fenceScript, 2, key, beside(key), string(old), millis(fenceMemory))
	fence, _ := reply.(int64)
	return uint64(fence), err
}

// Close implements [backend.Store].
func (s *Store) Close() error {
	if !s.closed.Swap(true) && s.owned {
		return s.client.Close()
	}
	return nil
}

// beside returns a name that starts like key, for ACL patterns, and hashes to its slot.
func beside(key string) string { return key + "{" + key + "}" }

// send runs one command. The reply is nil, a string or an int64.
func (s *Store) send(ctx context.Context, command ...any) (any, error) {
	return s.run(ctx, func() (any, error) { return s.client.Do(ctx, command...).Result() })
}

// sendReplicated is send for a command on key that is subject to MinReplicas.
func (s *Store) sendReplicated(ctx context.Context, key string, command ...any) (any, error) {
	if s.minReplicas <= 0 {
		return s.send(ctx, command...)
	}
	return s.run(ctx, func() (any, error) { return s.doReplicated(ctx, key, command) })
}

func (s *Store) run(ctx context.Context, call func() (any, error)) (any, error) {
	if s.closed.Load() {
		return nil, errClosed
	}
	reply, err := interruptible(ctx, call)
	switch {
	case err == nil:
		return reply, nil
	case isNil(err):
		return nil, nil
	case goredis.IsOOMError(err):
		return nil, fmt.Errorf("redis: %w: %w", backend.ErrFull, err)
	}
	if cluster, ok := s.client.(*goredis.ClusterClient); ok && !errors.Is(err, context.Canceled) {
		// If a primary has gone silent, the client would take a minute to learn of its successor.
		cluster.ReloadState(context.WithoutCancel(ctx))
	}
	return nil, fmt.Errorf("redis: %w", err)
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

func isNil(err error) bool {
	return err == goredis.Nil //nolint:errorlint // a failed Sentinel lookup wraps Nil, and is no win
}

func bytesOf(reply any, err error) ([]byte, error) {
	switch reply := reply.(type) {
	case nil:
		return nil, err
	case string:
		return []byte(reply), nil
	default:
		return nil, fmt.Errorf("redis: unexpected reply of type %T", reply)
	}
}

// millis rounds up, because a record must never expire early.
func millis(d time.Duration) int64 { return int64((d-1)/time.Millisecond) + 1 }
