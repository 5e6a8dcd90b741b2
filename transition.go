package dedup

import (
	"context"
	"crypto/rand"
	"fmt"
	"slices"
	"time"

	"github.com/dedup/dedup/internal/call"
	"github.com/dedup/dedup/internal/dispatch"
	"github.com/dedup/dedup/internal/lease"
	"github.com/dedup/dedup/internal/record"
)

const maxState = 255

var errOvertaken = unknownOutcome(lease.Unavailable(fmt.Errorf("the key took more than %d steps before the store answered", record.TrailLength)))

// Transition moves key from one state to another. Of all who ask for one step,
// one succeeds. The others get [ErrDuplicate] if the state is to, and otherwise
// a [*StateError]. An empty from starts a key. A state has up to 255 bytes.
//
// A state lasts for 90 days from its step, unless the call has a [Retention] or the
// Guard was given one. After that the key has no state again.
func (g *Guard) Transition(ctx context.Context, key, from, to string, opts ...CallOption) error {
	return g.call(ctx, OpTransition, func() error {
		if err := checkKey("key", key); err != nil {
			return err
		}
		if err := checkStep(from, to); err != nil {
			return err
		}
		c, err := call.Apply(call.Settings{Retention: g.config.stateRetention}, "Transition", opts, call.Retention)
		if err != nil {
			return err
		}
		s := step{key: g.storedKey(record.KindState, key), from: from, to: to, retention: c.Retention}
		rand.Read(s.id[:])

		var verdict error
		if g.client.Previous() != nil {
			verdict, err = g.takeInBoth(ctx, &s)
		} else {
			err = g.client.Retry(ctx, func(a lease.Attempt) (err error) {
				verdict, err = s.try(a)
				return err
			})
		}
		switch {
		case err == nil:
			return verdict
		case s.sent:
			return unknownOutcome(err)
		default:
			return err
		}
	})
}

func checkStep(from, to string) error {
	switch {
	case to == "":
		return invalid("the state to go to is empty")
	case len(from) > maxState || len(to) > maxState:
		return invalid("a state has more than %d bytes", maxState)
	case from == to:
		return invalid("a step must change the state, and both are %q", to)
	}
	return nil
}

// A step is one call of Transition.
type step struct {
	key       string // as stored
	from, to  string
	retention time.Duration
	id        record.StepID

	standing []byte // the value last seen in the store
	sent     bool   // a write has gone out
	base     uint64 // how many steps the record had that it was to replace
}

// try returns the call's answer, or the store's failure.
func (s *step) try(a lease.Attempt) (verdict, err error) {
	// Even a first step reads, or it could not tell an old key from one that
	// it started and that others have moved on.
	if !s.sent {
		reply := a.Do(dispatch.Op{Kind: dispatch.Get, Key: s.key})
		if reply.Err != nil {
			return nil, reply.Err
		}
		s.standing = reply.Current
	}
	a = a.Begun() // to refuse the write would waste the read, or leave an earlier write in doubt
	for {
		r, isOver, verdict := s.judge()
		if isOver {
			return verdict, nil
		}
		reply := a.Do(replacing(s.key, s.standing, s.after(r), s.retention))
		if !reply.SentAt.IsZero() {
			s.sent, s.base = true, r.Steps
		}
		if reply.Err != nil {
			return nil, reply.Err
		}
		s.standing = reply.Current
	}
}

// judge returns the call's answer, or else the record that the step is to follow.
func (s *step) judge() (r record.State, isOver bool, verdict error) {
	r, unreadable := record.DecodeStateOrBlank(s.standing)
	switch {
	case unreadable != nil:
		return r, true, unreadable
	// If a reply was lost, others may have gone on from this step before its
	// write was sent again. The trail shows that it was taken, where the
	// state would say that it failed or, in a cycle, have it taken twice.
	case slices.Contains(r.Trail, s.id):
		return r, true, nil
	case s.sent && r.Steps > s.base+record.TrailLength:
		return r, true, errOvertaken
	case r.State == s.to:
		return r, true, ErrDuplicate
	case r.State != s.from:
		return r, true, &StateError{From: s.from, To: s.to, Current: r.State}
	}
	return r, false, nil
}

// after returns the value that follows r by this step.
func (s *step) after(r record.State) []byte {
	trail := append([]record.StepID{s.id}, r.Trail[:min(len(r.Trail), record.TrailLength-1)]...)
	return record.State{Steps: r.Steps + 1, Trail: trail, State: s.to}.Encode()
}

// replacing returns the write that puts value in the place of old, which may be nil.
func replacing(key string, old, value []byte, ttl time.Duration) dispatch.Op {
	if old == nil {
		return dispatch.Op{Kind: dispatch.Create, Key: key, Value: value, TTL: ttl}
	}
	return dispatch.Op{Kind: dispatch.Swap, Key: key, Old: old, Value: value, TTL: ttl}
}
