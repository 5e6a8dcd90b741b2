package memory

import (
	"container/heap"
	"math"
	"slices"
	"sync"
	"time"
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
	records map[string]*record
	queue   expiryQueue
	timer   *time.Timer
	sweepAt time.Duration // in the past while the timer is not armed
}

type record struct {
	key, value string
	expires    time.Duration
	index      int // in the shard's queue
}

func (r *record) equals(value []byte) bool { return r != nil && r.value == string(value) }

func (r *record) bytes() []byte {
	if r == nil {
		return nil
	}
	return []byte(r.value)
}

func expiry(now, ttl time.Duration) time.Duration { return now + min(ttl, never-now) }

func (s *shard) insert(key, value string, now, ttl time.Duration) {
	if s.records == nil {
		s.records = map[string]*record{}
	}
	r := &record{key: key, value: value, expires: expiry(now, ttl)}
	s.records[key] = r
	heap.Push(&s.queue, r)
	s.arm(now)
}

func (s *shard) update(r *record, value string, now, ttl time.Duration) {
	r.value, r.expires = value, expiry(now, ttl)
	heap.Fix(&s.queue, r.index)
	s.arm(now)
}

func (s *shard) remove(r *record) {
	delete(s.records, r.key)
	heap.Remove(&s.queue, r.index)
	s.table.size.Add(-1)
	// Neither a map nor a slice gives memory back by itself.
	if cap(s.queue) > 64 && len(s.queue) < cap(s.queue)/4 {
		s.queue = slices.Clone(s.queue)
		s.records = make(map[string]*record, len(s.queue))
		for _, r := range s.queue {
			s.records[r.key] = r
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
	s.records, s.queue, s.sweepAt = nil, nil, 0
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
