package redis

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	goredis "github.com/redis/go-redis/v9"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/backend/storekit"
	"github.com/dedup/dedup/internal/recent"
)

const (
	// maxBatch keeps one batch's script from blocking the server for long.
	maxBatch = 256
	// maxBatches is how many connections the store uses on each primary.
	maxBatches = 10
	// maxUnbatched limits the calls that wait for a connection inside the client.
	maxUnbatched = 1024

	defaultRestoreBytes = 32 << 20
)

// Options configures a [Store]. The zero value is the safe one.
type Options struct {
	// MinReplicas says how many replicas must have a record before a call answers with it.
	//
	// By default one must, if the primary has had one in the last 30 s, and running work goes on
	// without. A positive number holds at all times and for all calls. A negative one waits for none.
	MinReplicas int

	// RestoreBytes limits the recent writes that the store keeps in memory, to make them again on a
	// server that has lost them. The default is 32 MiB. With a negative number the store keeps
	// none, and after a restart does not wait for other processes to restore theirs.
	RestoreBytes int

	// AllowEviction accepts that a full server drops records, and that their duplicates then run.
	AllowEviction bool

	// DisableBatching gives each call a round trip of its own. By default concurrent calls
	// share one, and a script of many keys, which a proxy that shards them may misroute.
	DisableBatching bool
}

// A Store is a [backend.Store] and a [backend.Lister] on Redis. Each call takes one round trip, which it may share.
//
// It has the methods of a [storekit.Store].
type Store struct {
	*kit
	opts    Options
	client  goredis.UniversalClient
	cluster *cluster // nil unless the client is a cluster's
	only    *primary // nil on a cluster, which has one for each node
	// sharded is set if a script may name only keys of one slot. Behind a proxy, only a CROSSSLOT error reveals that.
	sharded atomic.Bool

	primaries  *table[*goredis.Client, *primary]
	namespaces *table[string, *namespace]
	prunedAt   *table[string, *atomic.Pointer[time.Time]] // for each list

	recent       *recent.Log   // nil if nothing is restored
	incarnations atomic.Uint64 // how many the store has seen
	// handover is read-locked from the check that a batch's server is still the current one until the batch's
	// writes are in recent. A restoration takes the lock first, and so misses no write that the old server answered.
	handover  sync.RWMutex
	listeners *listeners
	// hasPausedAtOpen says that Open has already waited for the server's startupPause. It never changes afterwards.
	hasPausedAtOpen bool

	background context.Context // ends at Close
}

// The alias keeps the embedded field unexported.
type kit = storekit.Store

// New returns a store on the caller's client, which it never closes. The client
// may resend commands, route reads to replicas and ignore contexts. It must not
// be a Ring, which moves keys to another server when one is down.
//
// New does not reach the server. One that runs no scripts fails every call, and one that may evict
// any key refuses every claim. The store adds a hook that counts the client's new connections, and
// from its first call asks each primary for INFO twice a second, until it or the client is closed.
func New(client goredis.UniversalClient, opts Options) *Store {
	return newStore(client, opts, func() error { return nil })
}

func newStore(client goredis.UniversalClient, opts Options, closeClient func() error) *Store {
	background, stop := context.WithCancel(context.Background())
	s := &Store{
		opts: opts, client: client, background: background,
		primaries: new(table[*goredis.Client, *primary]), namespaces: new(table[string, *namespace]), listeners: new(listeners),
		prunedAt: new(table[string, *atomic.Pointer[time.Time]]),
	}
	if opts.RestoreBytes >= 0 {
		s.recent = recent.NewLog(cmp.Or(opts.RestoreBytes, defaultRestoreBytes))
	}
	config := storekit.Config{
		Name: "redis", Send: s.send, MaxBatch: maxBatch, MaxInFlight: maxBatches,
		PatchFrom: patchFrom, PatchRewrites: true, Outer: s,
	}
	config.Close = func() error {
		stop()
		return closeClient()
	}
	if opts.DisableBatching {
		config.MaxBatch = 1
		config.MaxInFlight = maxUnbatched
	}
	if client, ok := client.(*goredis.Client); ok {
		o := client.Options() // with a negative timeout, the client sets no deadline at all
		config.HonorsDeadline = o.ContextTimeoutEnabled && o.ReadTimeout >= 0 && o.WriteTimeout >= 0
	}
	if clusterClient, ok := client.(*goredis.ClusterClient); ok {
		s.cluster = &cluster{ClusterClient: clusterClient}
		config.Shard = s.cluster.addrOf
		config.Send = s.cluster.reloadingOnFailure(s.send)
	} else {
		s.only = newPrimary(s, client)
	}
	s.kit = storekit.New(config)
	return s
}

// errStop ends a task of [Store.repeat].
var errStop = errors.New("stop")

// repeat runs task after a delay, and again after each delay that task returns, until task returns errStop
// or the store or its client is closed. Between runs there is no goroutine.
func (s *Store) repeat(delay time.Duration, task func(context.Context) (time.Duration, error)) {
	time.AfterFunc(delay, func() {
		if s.background.Err() != nil {
			return
		}
		next, err := task(s.background)
		if !errors.Is(err, errStop) && !errors.Is(err, goredis.ErrClosed) {
			s.repeat(next, task)
		}
	})
}

// millis rounds up, because a record must never expire early. It rounds Forever down, since
// miniredis turns the result into a Duration again, which would overflow.
func millis(d time.Duration) int64 {
	return min(int64((d-1)/time.Millisecond)+1, backend.Forever.Milliseconds())
}

// A table is a map that only grows, and is safe for concurrent use.
type table[K comparable, V any] struct {
	mu      sync.RWMutex
	entries map[K]V
}

func (t *table[K, V]) get(key K) (value V, ok bool) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	value, ok = t.entries[key]
	return value, ok
}

func (t *table[K, V]) getOrAdd(key K, create func() V) V {
	if value, ok := t.get(key); ok {
		return value
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.entries == nil {
		t.entries = map[K]V{}
	}
	if _, ok := t.entries[key]; !ok {
		t.entries[key] = create()
	}
	return t.entries[key]
}

func (t *table[K, V]) values() []V {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return slices.Collect(maps.Values(t.entries))
}
