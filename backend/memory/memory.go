// Package memory is a store that serves one process only. A second process, or
// this one after a restart, knows nothing of its records, so behind a load
// balancer it stops no duplicate that reaches another instance.
//
// Importing it registers the URL memory://[?max_entries=N]. Each Open makes a
// new, empty store.
package memory

import (
	"bytes"
	"context"
	"fmt"
	"hash/maphash"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/backend/internal/compare"
	"github.com/dedup/dedup/backend/storekit"
	"github.com/dedup/dedup/internal/redact"
)

const (
	defaultMaxEntries = 2_000_000
	// patchFrom is the size from which to copy a value costs more than to make a patch.
	patchFrom = 1 << 10
)

func init() { backend.Register("memory", open, "max_entries") }

func open(_ context.Context, u *backend.URL) (backend.Store, error) {
	if len(u.Hosts) > 0 || u.Path != "" || u.Username != "" || u.Password != "" {
		return nil, fmt.Errorf("%w: memory:// takes no user, host or path", backend.ErrInvalid)
	}
	var opts Options
	if text, ok := u.Params["max_entries"]; ok {
		var err error
		opts.MaxEntries, err = strconv.Atoi(text)
		if err != nil || opts.MaxEntries <= 0 {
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
//
// It has the methods of a [storekit.Store].
type Store struct {
	*kit
	table *table
}

// The alias keeps the embedded field unexported.
type kit = storekit.Store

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

// List implements [backend.Lister]. It gives all keys in one page.
func (s *Store) List(ctx context.Context, list, _ string) (keys []string, next string, err error) {
	// The read fails if ctx has ended, the store is closed, or the list's name is not valid.
	if _, err := s.Get(ctx, list+"/0"); err != nil {
		return nil, "", err
	}
	for i := range s.table.shards {
		keys = s.table.shards[i].appendListed(keys, list)
	}
	return keys, "", nil
}

func (t *table) client() *Store {
	t.clients.Add(1)
	s := &Store{table: t}
	s.kit = storekit.New(storekit.Config{Name: "memory", Send: t.send, InProcess: true, PatchFrom: patchFrom, Close: t.closeClient, Outer: s})
	return s
}

func (t *table) closeClient() error {
	remaining := t.clients.Add(-1)
	if remaining == 0 {
		t.dropAll()
	}
	return nil
}

func (t *table) send(_ context.Context, ops []*storekit.Op) error {
	for _, op := range ops {
		t.apply(op)
		if op.Err != nil {
			// Expired records in other shards may be all that is in the way.
			t.dropExpired()
			t.apply(op)
		}
	}
	return nil
}

// apply fails only if there is no room.
func (t *table) apply(op *storekit.Op) {
	hash := maphash.String(t.seed, op.Key)
	sh, r, now := t.lock(op.Key, hash)
	defer sh.mu.Unlock()
	op.Err = nil
	switch {
	case op.Kind == storekit.Create && r == nil:
		hasRoom := t.reserve()
		if !hasRoom {
			op.Err = fmt.Errorf("%w at %d live records", backend.ErrFull, t.limit)
			return
		}
		sh.insert(op.Key, hash, bytes.Clone(op.Value), now, op.TTL)
		op.Current = op.Value
	case r == nil:
		op.Current = nil
	case !compare.Matches(op, r.value):
		op.Current = bytes.Clone(compare.AnswerOf(op, r.value))
	case op.Kind == storekit.Swap:
		sh.update(r, r.swapped(op), now, op.TTL)
		op.Current = op.Value
	case op.Kind == storekit.Delete:
		sh.remove(r)
	case op.Kind == storekit.Fence:
		op.Fence = t.fence.Add(1)
	}
}

const shardCount = 64

// A table is the storage that the clients of a Store share. Its times are
// offsets from epoch, so that a step of the wall clock changes no expiry.
type table struct {
	epoch  time.Time
	seed   maphash.Seed
	limit  int64
	shards [shardCount]shard

	size    atomic.Int64 // records in all shards, expired ones included
	fence   atomic.Uint64
	clients atomic.Int64
}

func newTable(limit int) *table {
	t := &table{epoch: time.Now(), seed: maphash.MakeSeed(), limit: int64(limit)}
	// Fences start at the time, so that they go on rising after a restart. The system that checks them may outlive this process.
	t.fence.Store(uint64(t.epoch.UnixMicro()))
	for i := range t.shards {
		t.shards[i].table = t
	}
	return t
}

func (t *table) now() time.Duration { return time.Since(t.epoch) }

// lock locks the key's shard, and returns it with the live record, if any.
func (t *table) lock(key string, hash uint64) (sh *shard, r *record, now time.Duration) {
	sh = &t.shards[hash%shardCount]
	sh.mu.Lock()
	now = t.now()
	r = sh.find(key, hash)
	if r != nil && r.expires <= now {
		sh.remove(r)
		r = nil
	}
	return sh, r, now
}

// reserve counts one more record, and reports false instead if the table is full.
func (t *table) reserve() bool {
	for {
		size := t.size.Load()
		if size >= t.limit {
			return false
		}
		swapped := t.size.CompareAndSwap(size, size+1)
		if swapped {
			return true
		}
	}
}

func (t *table) dropExpired() {
	for i := range t.shards {
		t.shards[i].sweep()
	}
}

func (t *table) dropAll() {
	for i := range t.shards {
		t.shards[i].clear()
	}
}
