package sim

import (
	"bytes"
	"strings"
	"sync"
	"time"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/backend/storekit"
	"github.com/dedup/dedup/internal/patch"
)

// A server keeps the store's contract. It serves requests in the order of their arrival, and
// also those whose callers have given up, so that too many of them delay everyone.
type server struct {
	world     *world
	index     int
	busyUntil time.Duration // only the scheduler's goroutine uses it
	// onWrite, if set, hears of each Create or Swap that has written. It must not block.
	onWrite func(storekit.Op)

	mu        sync.Mutex
	entries   map[string]*entry
	listed    map[string]bool // the set of keys that are in a list
	lastFence uint64
	abandoned int // claims of a Do that expired while the store was healthy
}

// An entry lasts from the Create of a key until its expiry or Delete.
type entry struct {
	value   []byte
	isClaim bool
	life    span    // from the Create to the expiry, on the Guards' clock
	holder  *caller // who was told that this claim is theirs
}

func newServer(w *world, index int) *server {
	return &server{world: w, index: index, entries: map[string]*entry{}, listed: map[string]bool{}}
}

// longestClaim tells claims from results, tokens and states, which are all kept for longer.
const longestClaim = 4 * time.Minute

// A stored key has a letter for its method after the namespace.
func isDoKey(key string) bool    { return strings.HasPrefix(key, "dedup:d:") }
func isMarkKey(key string) bool  { return strings.HasPrefix(key, "dedup:m:") }
func isTokenKey(key string) bool { return strings.HasPrefix(key, "dedup:t:") }

// receive puts a request in line, and calls reply with the answers once it has been served.
func (s *server) receive(r *request, reply func([]storekit.Op)) {
	w := s.world
	// A fifth of a lone operation's cost is for the request, which a batch pays only once.
	perOp := time.Second / time.Duration(w.capacity)
	cost := perOp/4 + perOp*time.Duration(len(r.ops))
	if s.busyUntil = max(w.now(), s.busyUntil) + cost; s.index == w.stalledServer {
		s.busyUntil = w.stall.postpone(s.busyUntil)
	}
	w.schedule(s.busyUntil, r.identity, func() {
		answers := make([]storekit.Op, len(r.ops))
		for i, op := range r.ops {
			wrote := s.apply(&op)
			answers[i] = op
			if wrote && op.Kind != storekit.Delete && s.onWrite != nil {
				s.onWrite(op)
			}
			if w.isTraced {
				w.note("request %x: operation %d wrote=%t found=%t fence=%d", r.identity, i, wrote, op.Current != nil, op.Fence)
			}
		}
		reply(answers)
	})
}

func (s *server) apply(op *storekit.Op) (wrote bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case op.Kind == listKind:
		op.Current = s.page(op.Key, string(op.Old))
		return false
	case op.Patch != nil:
		return s.applyPatch(op)
	default:
		return s.applyWhole(op)
	}
}

// applyPatch compares only the head, as a real store does. It gives op its whole values, for onWrite. It needs the lock.
func (s *server) applyPatch(op *storekit.Op) (wrote bool) {
	head := op.Value
	if e := s.live(op.Key); e != nil && bytes.HasPrefix(e.value, op.Old) {
		s.world.count(patchedWrites)
		if from, _ := patch.Values(op.Patch); !from.Equal(e.value) {
			s.world.fail(stepsKept, "a patch for %q has matched another value than the one that it was made for", op.Key)
			return false
		}
		op.Old = e.value
		if op.Kind == storekit.Swap {
			op.Value = op.Patch.Apply(bytes.Clone(e.value))
		}
	}
	wrote = s.applyWhole(op)
	if op.Kind == storekit.Swap && bytes.HasPrefix(op.Current, head) {
		op.Current = head
	}
	return wrote
}

// applyWhole needs the lock.
func (s *server) applyWhole(op *storekit.Op) (wrote bool) {
	now := s.world.now()
	e := s.live(op.Key)
	matches := e != nil && bytes.Equal(e.value, op.Old)
	switch {
	case op.Kind == storekit.Create && e == nil:
		e, wrote = &entry{life: span{start: now}}, true
		s.entries[op.Key] = e
	case op.Kind == storekit.Swap && matches:
		wrote = true
	case op.Kind == storekit.Delete && matches:
		delete(s.entries, op.Key)
		delete(s.listed, op.Key)
		return true
	case op.Kind == storekit.Fence && matches:
		s.lastFence++
		op.Fence = s.lastFence
	}
	if wrote {
		e.value, e.isClaim = op.Value, op.TTL < longestClaim
		if op.TTL == backend.Forever {
			e.life.end = backend.Forever
			s.listed[op.Key] = true
		} else {
			e.life.end = now + time.Duration(float64(op.TTL)/s.world.clockRate)
			delete(s.listed, op.Key)
		}
	}
	if e != nil && op.Kind != storekit.Fence {
		op.Current = bytes.Clone(e.value)
	}
	return wrote
}

// live returns the key's entry unless it has expired. It needs the lock.
func (s *server) live(key string) *entry {
	e := s.entries[key]
	if e == nil || s.world.now() < e.life.end {
		return e
	}
	if e.isClaim && isDoKey(key) && isHealthy(e.life) {
		s.abandoned++
	}
	delete(s.entries, key)
	return nil
}

// inspect shows the checks a key's live entry, or nil, at no cost to the server.
func (s *server) inspect(key string, look func(*entry)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	look(s.live(key))
}

// countAbandoned returns how many claims of a Do were left to expire on a healthy store.
func (s *server) countAbandoned() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	for key := range s.entries {
		s.live(key)
	}
	return s.abandoned
}
