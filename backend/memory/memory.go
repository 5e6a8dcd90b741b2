// Package memory is a store that serves one process only. A second process, or
// this one after a restart, knows nothing of its records, so behind a load
// balancer it stops no duplicate that reaches another instance.
//
// Importing it registers the URL memory://[?max_entries=N]. Each Open makes a
// new, empty store.
package memory

import (
	"context"
	"fmt"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/backend/internal/args"
	"github.com/dedup/dedup/internal/attempt"
	"github.com/dedup/dedup/internal/redact"
)

const defaultMaxEntries = 2_000_000

var errClosed = fmt.Errorf("memory: store is %w", backend.ErrClosed)

func init() { backend.Register("memory", open, "max_entries") }

func open(_ context.Context, u *backend.URL) (backend.Store, error) {
	if len(u.Hosts) > 0 || u.Path != "" || u.Username != "" || u.Password != "" {
		return nil, fmt.Errorf("%w: memory:// takes no user, host or path", backend.ErrInvalid)
	}
	var opts Options
	if text, ok := u.Params["max_entries"]; ok {
		var err error
		if opts.MaxEntries, err = strconv.Atoi(text); err != nil || opts.MaxEntries <= 0 {
			return nil, fmt.Errorf("%w: max_entries is %s, and must be a positive number", backend.ErrInvalid, redact.Quote(text))
		}
	}
	return New(opts), nil
}

// Options configures a [Store].
type Options struct {
	// MaxEntries limits the number of live records; 2,000,000 unless positive.
	// At the limit Create fails with [backend.ErrFull]. Nothing is evicted.
	MaxEntries int
}

// A Store is a [backend.Store] in this process's memory. A record is absent from
// the instant it expires, and its memory is freed about a second later.
type Store struct {
	tracking
	table  *table
	closed atomic.Bool
}

type tracking = attempt.Tracking

// New returns an empty store.
func New(opts Options) *Store {
	if opts.MaxEntries <= 0 {
		opts.MaxEntries = defaultMaxEntries
	}
	return newTable(opts.MaxEntries).client()
}

// Share returns another client of the same records, to be closed by itself.
// The records are dropped when the last client is closed.
func (s *Store) Share() *Store { return s.table.client() }

// Name implements [backend.Namer].
func (s *Store) Name() string { return "memory" }

// Create implements [backend.Store].
func (s *Store) Create(ctx context.Context, key string, value []byte, ttl time.Duration) ([]byte, error) {
	if err := s.usable(args.CheckWrite(ctx, key, ttl, value)); err != nil {
		return nil, err
	}
	current, ok := s.table.create(key, value, ttl)
	if !ok {
		// Expired records in other shards may be all that is in the way.
		s.table.dropExpired()
		if current, ok = s.table.create(key, value, ttl); !ok {
			return nil, fmt.Errorf("memory: %w at %d live records", backend.ErrFull, s.table.limit)
		}
	}
	return current, nil
}

// Swap implements [backend.Store].
func (s *Store) Swap(ctx context.Context, key string, old, value []byte, ttl time.Duration) ([]byte, error) {
	if err := s.usable(args.CheckWrite(ctx, key, ttl, old, value)); err != nil {
		return nil, err
	}
	sh, r, now := s.table.lock(key)
	defer sh.mu.Unlock()
	if !r.equals(old) {
		return r.bytes(), nil
	}
	sh.update(r, string(value), now, ttl)
	return value, nil
}

// Delete implements [backend.Store].
func (s *Store) Delete(ctx context.Context, key string, old []byte) ([]byte, error) {
	if err := s.usable(args.Check(ctx, key, old)); err != nil {
		return nil, err
	}
	sh, r, _ := s.table.lock(key)
	defer sh.mu.Unlock()
	if !r.equals(old) {
		return r.bytes(), nil
	}
	sh.remove(r)
	return nil, nil
}

// Get implements [backend.Store].
func (s *Store) Get(ctx context.Context, key string) ([]byte, error) {
	if err := s.usable(args.Check(ctx, key)); err != nil {
		return nil, err
	}
	sh, r, _ := s.table.lock(key)
	defer sh.mu.Unlock()
	return r.bytes(), nil
}

// Fence implements [backend.Store].
func (s *Store) Fence(ctx context.Context, key string, old []byte) (uint64, error) {
	if err := s.usable(args.Check(ctx, key, old)); err != nil {
		return 0, err
	}
	sh, r, _ := s.table.lock(key)
	defer sh.mu.Unlock()
	if !r.equals(old) {
		return 0, nil
	}
	return s.table.fence.Add(1), nil
}

// Close implements [backend.Store].
func (s *Store) Close() error {
	if !s.closed.Swap(true) && s.table.clients.Add(-1) == 0 {
		s.table.dropAll()
	}
	return nil
}

func (s *Store) usable(argsErr error) error {
	if s.closed.Load() {
		return errClosed
	}
	return argsErr
}
