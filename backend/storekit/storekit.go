// Package storekit makes a [backend.Store] from one function that answers a batch of operations.
//
// The kit checks arguments, gathers concurrent calls into batches, and returns when a caller's
// context ends. Under overload it serves renewals, records and releases first, keeps the
// server's own queue short, and refuses the claims that cannot be served in time.
//
// A store need not use the kit. A Guard puts the same queue in front of any other store, and
// calls its methods one operation at a time. The kit adds batches, and saves that step.
package storekit

import (
	"cmp"
	"context"
	"sync"
	"time"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/internal/dispatch"
	"github.com/dedup/dedup/internal/patch"
)

// A Kind names a method of [backend.Store], which says what the operation must do.
type Kind byte

// The kinds of operation.
const (
	Create = Kind(dispatch.Create)
	Swap   = Kind(dispatch.Swap)
	Delete = Kind(dispatch.Delete)
	Get    = Kind(dispatch.Get)
	Fence  = Kind(dispatch.Fence)
)

// An Op is one call of a store's method. Its arguments are valid, and must not be changed.
type Op struct {
	Kind  Kind
	Key   string
	Old   []byte        // nil for Create and Get
	Value []byte        // nil but for Create and Swap
	TTL   time.Duration // of Value
	Patch *Patch        // nil unless [Config.PatchFrom] asks for it

	// Current is the answer to all kinds but Fence: the value that stands afterwards, or nil
	// for none. After a write it may be Value itself. The caller keeps the slice.
	Current []byte
	// Fence is the answer to a Fence.
	Fence uint64
	// Err must be set, to nil or to the failure. It holds an error at first, so that an
	// operation which is overlooked fails, and is not taken for an absent record.
	Err error
}

// A Patch spares a Swap or a Delete the bytes of a large value that do not change. The operation's Old and Value
// are then only the heads of the two values: their first bytes, as many of each, which no other value of the key starts with.
//
// The record counts as equal to Old if it starts with Old. A Swap then overwrites that head with Value, makes the patch's
// Edits, and sets the TTL, all atomically. Its answer is Value if the record starts with that afterwards, also if an
// earlier try has made it so. Any other answer is the whole value, as usual.
//
// Edits is a slice of [Edit] in ascending order. They do not overlap, and their offsets are those of the old value.
// For a store that has the old value at hand, the method Apply(old []byte) []byte turns it into the new one, in place.
type Patch = patch.Patch

// An Edit of a [Patch] has the fields Offset, Remove and Insert. It puts the bytes Insert in the place of the Remove bytes that start at Offset.
type Edit = patch.Edit

// Config describes a store. Only Send is required.
type Config struct {
	// Name says what the store is, such as "redis". It is put before errors, and given to telemetry.
	Name string

	// Send answers a batch. Its keys are distinct, its operations may be applied in any order,
	// and each is atomic by itself. An error from Send fails them all; to fail one, set its Err.
	//
	// Send is called concurrently, and must not keep ops after it returns. ctx has a deadline,
	// and ends at Close. It does not end when a caller leaves, and has that caller's values
	// only if the batch has no other. A panic fails the batch, unless the store is InProcess.
	Send func(ctx context.Context, ops []*Op) error

	// MaxBatch limits the operations in a batch; 1 unless positive. The server should answer
	// two full batches within some tens of milliseconds.
	MaxBatch int

	// MaxInFlight limits the calls of Send at a time, for each shard; 10 unless positive, and
	// at least 2. With a pool of connections, it should not exceed the pool's size.
	MaxInFlight int

	// BatchCost is about how long a batch of one call keeps the client and the server busy. The default and the least is 150 µs.
	// The kit keeps one more batch in flight for each BatchCost in a round trip, so a higher cost gives fewer and fuller batches.
	BatchCost time.Duration

	// HonorsDeadline promises that Send returns by its context's deadline. A lone call can
	// then run on its caller's goroutine, which is faster.
	HonorsDeadline bool

	// InProcess promises that Send never waits, as with a map. Each operation then runs
	// on its caller's goroutine and context, and nothing is queued.
	InProcess bool

	// PatchFrom, if positive, says that Send takes a [Patch], and from what size of the old value
	// in bytes that pays. Without it, each write of a step sends all earlier steps twice.
	PatchFrom int

	// PatchRewrites says that the server may write the whole value for a patch, as a database does with a row. The kit then
	// paces the patch of a large value by that size. Otherwise hundreds of them could share a batch, and all would time out.
	PatchRewrites bool

	// Shard, if set, names the server that holds a key. Each server gets a queue and batches
	// of its own, so that a slow one holds up no other. Shard must return when ctx ends.
	Shard func(ctx context.Context, key string) (string, error)

	// Close, if set, frees what the store holds. It is called once, and Send may still be running.
	Close func() error

	// Outer is the store that embeds the kit's, if one does so to add methods such as Audit.
	// A Guard that is given Outer uses the kit's queue directly, and so Outer must not override
	// the kit's methods. It must be a pointer.
	Outer backend.Store
}

// A Store is a [backend.Store] and a [backend.Namer].
type Store struct {
	methods
	name  string
	queue *dispatch.Queue
	close func() error
	once  sync.Once
}

// The alias keeps the embedded field unexported.
type methods = dispatch.Store

// New returns a store that sends its calls through config.Send. It panics if that is nil.
func New(config Config) *Store {
	if config.Send == nil {
		panic("storekit: Config.Send is nil")
	}
	s := &Store{name: cmp.Or(config.Name, "custom"), close: config.Close}
	sender := &sender{name: s.name, send: config.Send}
	queueing := dispatch.Config{
		Name:           s.name,
		Send:           sender.sendBatch,
		MaxBatch:       max(config.MaxBatch, 1),
		MaxInFlight:    cmp.Or(max(config.MaxInFlight, 0), 10),
		BatchCost:      config.BatchCost,
		HonorsDeadline: config.HonorsDeadline,
		PatchFrom:      config.PatchFrom,
		PatchRewrites:  config.PatchRewrites,
		Shard:          config.Shard,
	}
	if config.InProcess {
		queueing.Apply = sender.sendOne
	}
	if config.Outer == nil {
		config.Outer = s
	}
	s.queue = dispatch.NewQueue(queueing)
	s.methods = dispatch.NewStore(s.queue, config.Outer)
	return s
}

// Create implements [backend.Store].
func (s *Store) Create(ctx context.Context, key string, value []byte, ttl time.Duration) ([]byte, error) {
	return s.methods.Create(ctx, key, value, ttl)
}

// Swap implements [backend.Store].
func (s *Store) Swap(ctx context.Context, key string, old, value []byte, ttl time.Duration) ([]byte, error) {
	return s.methods.Swap(ctx, key, old, value, ttl)
}

// Delete implements [backend.Store].
func (s *Store) Delete(ctx context.Context, key string, old []byte) ([]byte, error) {
	return s.methods.Delete(ctx, key, old)
}

// Get implements [backend.Store].
func (s *Store) Get(ctx context.Context, key string) ([]byte, error) {
	return s.methods.Get(ctx, key)
}

// Fence implements [backend.Store].
func (s *Store) Fence(ctx context.Context, key string, old []byte) (uint64, error) {
	return s.methods.Fence(ctx, key, old)
}

// Name implements [backend.Namer].
func (s *Store) Name() string { return s.name }

// Close implements [backend.Store]. It fails the calls that are waiting or in flight.
func (s *Store) Close() (err error) {
	s.once.Do(func() {
		s.queue.Close()
		if s.close != nil {
			err = s.close()
		}
	})
	return err
}
