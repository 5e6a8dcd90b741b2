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
		settings, err := call.Apply(call.Settings{Retention: g.config.stateRetention}, "Transition", opts, call.Retention, call.OwnerOf)
		if err != nil {
			return err
		}
		t := transition{key: g.storedKey(record.KindState, key), from: from, to: to, retention: settings.Retention}
		rand.Read(t.id[:])
		if settings.OwnerOf != "" {
			t.ownedKey = g.keyPrefix.CallKeys(settings.OwnerOf).Record
		}

		answer, storeErr := g.take(ctx, &t)
		switch {
		case storeErr == nil:
			return answer
		case t.sent:
			return unknownOutcome(storeErr)
		default:
			return storeErr
		}
	})
}

// take returns the transition's answer, which is nil if it has won, or else a store's failure.
func (g *Guard) take(ctx context.Context, t *transition) (answer, storeErr error) {
	if g.client.IsMoving() {
		answer, storeErr = g.lookAtOwned(ctx, t)
		if answer != nil || storeErr != nil {
			return answer, storeErr
		}
		return g.takeInBoth(ctx, t)
	}
	storeErr = g.client.Stores()[0].Retry(ctx, func(a lease.Attempt) (err error) {
		answer, err = t.try(a)
		return err
	})
	return answer, storeErr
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

// A transition is one call of Transition, which takes one step.
//
// A state's record counts the steps that the key has taken, and has a trail: the random ids of the latest
// ones. So a call whose reply was lost can find its own step, also after others have gone on from there.
type transition struct {
	key       string // as stored
	from, to  string
	retention time.Duration
	id        record.StepID
	ownedKey  string // as stored, or empty; see transition_owner.go

	standing    []byte // the value that was last seen in the store
	sent        bool   // a write has gone out
	stepsBefore uint64 // how many steps the record had that this write was to replace
}

// try makes one attempt in one store.
func (t *transition) try(a lease.Attempt) (answer, storeErr error) {
	// Even a key's first step begins with a read. Otherwise it could not tell an old key from one
	// that it has started itself and that others have moved on.
	if !t.sent {
		answer, storeErr = t.read(a)
		if answer != nil || storeErr != nil {
			return answer, storeErr
		}
	}
	a = a.Begun() // To refuse the write would waste the read, or leave an earlier write in doubt.
	for {
		current, isAnswered, answer := t.judge()
		if isAnswered {
			return answer, nil
		}
		reply := a.Do(dispatch.Replace(t.key, t.standing, t.after(current), t.retention))
		if !reply.SentAt.IsZero() {
			t.noteSent(current)
		}
		if reply.Err != nil {
			return nil, reply.Err
		}
		t.standing = reply.Current
	}
}

func (t *transition) read(a lease.Attempt) (answer, storeErr error) {
	if t.ownedKey != "" {
		return t.readWithOwned(a)
	}
	reply := a.Do(dispatch.Op{Kind: dispatch.Get, Key: t.key})
	t.standing = reply.Current
	return nil, reply.Err
}

func (t *transition) noteSent(replaced record.State) {
	t.sent = true
	t.stepsBefore = replaced.Steps
}

// judge looks at the standing value. It returns the call's answer, or else the record that the step is to follow.
func (t *transition) judge() (current record.State, isAnswered bool, answer error) {
	current, err := record.DecodeStateOrBlank(t.standing)
	switch {
	case err != nil:
		return current, true, err
	// The trail is asked before the state. If others have gone on from this step, the state
	// would say that the step has failed or, in a cycle, would have it taken twice.
	case slices.Contains(current.Trail, t.id):
		return current, true, nil
	case t.sent && current.Steps > t.stepsBefore+record.TrailLength:
		return current, true, errOvertaken
	case current.State == t.to:
		return current, true, ErrDuplicate
	case current.State != t.from:
		return current, true, &StateError{From: t.from, To: t.to, Current: current.State}
	}
	return current, false, nil
}

// after returns the value that follows r by this step.
func (t *transition) after(r record.State) []byte {
	older := r.Trail[:min(len(r.Trail), record.TrailLength-1)]
	trail := append([]record.StepID{t.id}, older...)
	return record.State{Steps: r.Steps + 1, Trail: trail, State: t.to}.Encode()
}
