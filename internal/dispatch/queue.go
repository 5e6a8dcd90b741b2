package dispatch

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/dedup/dedup/backend"
)

// Config describes a store to a [Queue]. Package storekit explains the fields.
type Config struct {
	Name           string
	Send           func(ctx context.Context, ops []*Op)
	MaxBatch       int
	MaxInFlight    int
	BatchCost      time.Duration
	HonorsDeadline bool
	PatchFrom      int
	PatchRewrites  bool
	Shard          func(ctx context.Context, key string) (string, error)

	// Apply is for a store that never waits. If it is set, nothing is queued: Apply answers each call on its caller's goroutine.
	Apply func(ctx context.Context, op Op) (current []byte, fence uint64, err error)
}

// A Queue takes the calls to one store. It runs no goroutine while it is idle.
type Queue struct {
	config    Config
	only      *shard // the one shard of a store without Config.Shard, and otherwise nil
	closed    atomic.Bool
	errClosed error
	senders   sync.WaitGroup

	mu     sync.Mutex
	shards map[string]*shard
}

// NewQueue returns an empty queue.
func NewQueue(config Config) *Queue {
	q := &Queue{
		config:    config,
		shards:    map[string]*shard{},
		errClosed: fmt.Errorf("%s: store is %w", config.Name, backend.ErrClosed),
	}
	if config.Shard == nil {
		q.only = newShard(q)
		q.shards[""] = q.only
	}
	return q
}

// MaxBatch returns how many calls can share a round trip.
func (q *Queue) MaxBatch() int { return max(q.config.MaxBatch, 1) }

// Do makes a call, and returns when it is answered, its time is up, or ctx ends.
// The arguments must be valid, and nobody may change their slices afterwards.
func (q *Queue) Do(ctx context.Context, op Op, terms Terms) Reply {
	if q.closed.Load() {
		return Reply{Err: q.errClosed}
	}
	if err := ctx.Err(); err != nil {
		return Reply{Err: err}
	}
	if q.config.Apply != nil {
		current, fence, err := q.config.Apply(ctx, op)
		return Reply{Current: current, Fence: fence, Err: err, SentAt: terms.Asked}
	}
	s, err := q.shardOf(ctx, op.Key, &terms)
	if err != nil {
		return Reply{Err: err}
	}
	return s.do(ctx, &op, &terms)
}

// DoAll is [Queue.Do] for many calls, which are queued together and need no goroutine each.
// Begun calls to one server are sent in one batch, if they are few and small enough for one.
func (q *Queue) DoAll(ctx context.Context, ops []Op, terms Terms) []Reply {
	replies := make([]Reply, len(ops))
	if q.config.Apply != nil || q.closed.Load() || ctx.Err() != nil {
		// In each of these cases Do returns without waiting.
		for i, op := range ops {
			replies[i] = q.Do(ctx, op, terms)
		}
		return replies
	}
	parts := q.splitByShard(ctx, ops, &terms, replies)
	for _, p := range parts {
		p.shard.submitAll(p.calls)
	}
	for _, p := range parts {
		for i, c := range p.calls {
			replies[p.indexes[i]] = p.shard.await(ctx, c)
		}
	}
	return replies
}

// A part holds the calls of a DoAll that go to one shard.
type part struct {
	shard   *shard
	calls   []*call
	indexes []int // of each call's reply
}

// splitByShard makes a call for each op. If an op's shard cannot be found, it puts the error into replies instead.
func (q *Queue) splitByShard(ctx context.Context, ops []Op, terms *Terms, replies []Reply) []*part {
	var parts []*part
	byShard := map[*shard]*part{}
	for i := range ops {
		s, err := q.shardOf(ctx, ops[i].Key, terms)
		if err != nil {
			replies[i].Err = err
			continue
		}
		p := byShard[s]
		if p == nil {
			remaining := len(ops) - i
			p = &part{shard: s, calls: make([]*call, 0, remaining), indexes: make([]int, 0, remaining)}
			byShard[s] = p
			parts = append(parts, p)
		}
		p.calls = append(p.calls, s.newCall(ctx, &ops[i], terms))
		p.indexes = append(p.indexes, i)
	}
	return parts
}

func (q *Queue) shardOf(ctx context.Context, key string, terms *Terms) (*shard, error) {
	if q.only != nil {
		return q.only, nil
	}
	// The store may have to ask a server, so the look-up gets as much time as a call.
	ctx, cancel := context.WithDeadline(ctx, earlier(terms.Deadline, terms.Asked.Add(terms.TryTimeout)))
	defer cancel()
	name, err := q.config.Shard(ctx, key)
	if err != nil {
		return nil, err
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.shards[name] == nil {
		q.shards[name] = newShard(q)
	}
	return q.shards[name], nil
}

// Send gives the store one batch directly, without queueing. It is for tests of how a store answers batches.
func (q *Queue) Send(ctx context.Context, ops []*Op) { q.sendDistinct(ctx, ops) }

// Close fails all calls, and cancels the batches in flight.
func (q *Queue) Close() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.closed.Store(true)
	for _, s := range q.shards {
		s.close()
	}
}

// Wait returns when none of the queue's goroutines is still calling the store. Call it after Close.
func (q *Queue) Wait() { q.senders.Wait() }
