package memory

import (
	"bytes"
	"container/heap"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/backend/storekit"
)

const (
	// sweepDelay lets one sweep free a second's worth of records.
	sweepDelay = time.Second
	never      = math.MaxInt64 - sweepDelay
)

// A shard holds its records by key and by expiry. It sweeps on a timer that is
// armed only while it has records, so an idle store runs no goroutine.
type shard struct {
	table *table

	mu      sync.Mutex
	records map[uint64]*record // by the hash of the key, so that the map grows without reading any key
	queue   expiryQueue
	listed  map[string]bool // the set of keys that are in lists
	timer   *time.Timer
	sweepAt time.Duration // in the past while the timer is not armed
}

type record struct {
	key      string
	value    []byte // the record's own, so that a patch can change it in place
	hash     uint64
	sameHash *record // the next record whose key has this hash
	expires  time.Duration
	index    int // in the shard's queue
}

// swapped returns the value that a Swap gives r. It may use the memory of the old one.
func (r *record) swapped(op *storekit.Op) []byte {
	if op.Patch == nil {
		return bytes.Clone(op.Value)
	}
	value := op.Patch.Apply(r.value)
	if len(value) < cap(value)/2 {
		return bytes.Clone(value) // A closed task would otherwise keep the memory of its steps.
	}
	return value
}

func expiry(now, ttl time.Duration) time.Duration { return now + min(ttl, never-now) }

func (s *shard) find(key string, hash uint64) *record {
	r := s.records[hash]
	for r != nil && r.key != key {
		r = r.sameHash
	}
	return r
}

func (s *shard) link(r *record) {
	r.sameHash = s.records[r.hash]
	s.records[r.hash] = r
}

func (s *shard) unlink(r *record) {
	other := s.records[r.hash]
	delete(s.records, r.hash)
	for other != nil {
		next := other.sameHash
		if other != r {
			s.link(other)
		}
		other = next
	}
}

func (s *shard) insert(key string, hash uint64, value []byte, now, ttl time.Duration) {
	if s.records == nil {
		s.records = map[uint64]*record{}
	}
	r := &record{key: key, hash: hash, value: value, expires: expiry(now, ttl)}
	s.link(r)
	heap.Push(&s.queue, r)
	s.setListed(key, ttl == backend.Forever)
	s.arm(now)
}

func (s *shard) update(r *record, value []byte, now, ttl time.Duration) {
	r.value = value
	r.expires = expiry(now, ttl)
	heap.Fix(&s.queue, r.index)
	s.setListed(r.key, ttl == backend.Forever)
	s.arm(now)
}

func (s *shard) setListed(key string, isListed bool) {
	switch {
	case isListed && s.listed == nil:
		s.listed = map[string]bool{key: true}
	case isListed:
		s.listed[key] = true
	case len(s.listed) > 0:
		delete(s.listed, key)
		if len(s.listed) == 0 {
			s.listed = nil // A map never shrinks, and to range over it takes as long as when it was full.
		}
	}
}

// appendListed appends the shard's keys that are in list.
func (s *shard) appendListed(keys []string, list string) []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	for key := range s.listed {
		if in, ok := backend.ListOf(key); ok && in == list {
			keys = append(keys, key)
		}
	}
	return keys
}

func (s *shard) remove(r *record) {
	s.unlink(r)
	heap.Remove(&s.queue, r.index)
	s.setListed(r.key, false)
	s.table.size.Add(-1)
	// Neither a map nor a slice gives memory back by itself.
	if cap(s.queue) > 64 && len(s.queue) < cap(s.queue)/4 {
		s.queue = slices.Clone(s.queue)
		s.records = make(map[uint64]*record, len(s.queue))
		for _, r := range s.queue {
			s.link(r)
		}
	}
}

// arm makes sure that a sweep follows the next expiry.
func (s *shard) arm(now time.Duration) {
	at := s.queue[0].expires + sweepDelay
	if s.sweepAt > now && s.sweepAt <= at {
		return
	}
	s.sweepAt = at
	if s.timer == nil {
		s.timer = time.AfterFunc(at-now, s.sweep)
	} else {
		s.timer.Reset(at - now)
	}
}

func (s *shard) sweep() {
	s.mu.Lock()
	defer s.mu.Unlock()
	now := s.table.now()
	for len(s.queue) > 0 && s.queue[0].expires <= now {
		s.remove(s.queue[0])
	}
	if len(s.queue) > 0 {
		s.arm(now)
	}
}

func (s *shard) clear() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.timer != nil {
		s.timer.Stop()
	}
	s.table.size.Add(-int64(len(s.queue)))
	s.records, s.queue, s.listed, s.sweepAt = nil, nil, nil, 0
}

// An expiryQueue is a heap with the record that expires first on top.
type expiryQueue []*record

func (q expiryQueue) Len() int           { return len(q) }
func (q expiryQueue) Less(i, j int) bool { return q[i].expires < q[j].expires }

func (q expiryQueue) Swap(i, j int) {
	q[i], q[j] = q[j], q[i]
	q[i].index, q[j].index = i, j
}

func (q *expiryQueue) Push(x any) {
	r := x.(*record)
	r.index = len(*q)
	*q = append(*q, r)
}

func (q *expiryQueue) Pop() any {
	last := len(*q) - 1
	r := (*q)[last]
	(*q)[last] = nil
	*q = (*q)[:last]
	return r
}
