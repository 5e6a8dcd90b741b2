package dedup_test

import (
	"context"
	"errors"
	"io"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/backend/memory"
	"github.com/dedup/dedup/internal/call"
	"github.com/dedup/dedup/internal/record"
	"github.com/dedup/dedup/internal/storetest"
)

// An ownerStore lets a test change the answers to reads, and lose the reply to a Create.
type ownerStore struct {
	backend.Store
	answer    func(key string, value []byte) ([]byte, error)
	loseReply bool // to the next Create
}

func (s *ownerStore) Get(ctx context.Context, key string) ([]byte, error) {
	value, err := s.Store.Get(ctx, key)
	if err != nil || s.answer == nil {
		return value, err
	}
	return s.answer(key, value)
}

func (s *ownerStore) Create(ctx context.Context, key string, value []byte, ttl time.Duration) ([]byte, error) {
	current, err := s.Store.Create(ctx, key, value, ttl)
	if s.loseReply {
		s.loseReply = false
		return nil, io.ErrUnexpectedEOF
	}
	return current, err
}

func isOfKind(storedKey string, kind record.Kind) bool {
	return strings.HasPrefix(storedKey, "dedup:"+string(kind)+":")
}

// An ownerTest has two Guards on the same records. Only g goes through store.
type ownerTest struct {
	*testing.T
	store    *ownerStore
	g, rival *dedup.Guard
}

// withOwners runs a test on one store, and again during a move.
func withOwners(t *testing.T, test func(o ownerTest)) {
	for name, isMoving := range map[string]bool{"one store": false, "a move": true} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				records := memory.New(memory.Options{})
				o := ownerTest{T: t, store: &ownerStore{Store: records}, rival: storetest.New(t, records)}
				if isMoving {
					o.g = storetest.Open(t, "memory://", dedup.WithPrevious(o.store))
				} else {
					o.g = storetest.New(t, o.store)
				}
				test(o)
			})
		})
	}
}

func (o ownerTest) own(g *dedup.Guard, name string) error {
	return g.Transition(o.Context(), "owner", "", name, call.NewOwnerOf("event"))
}

func (o ownerTest) handleEvent() {
	storetest.Must(o, storetest.ErrOf(o.rival.Once(o.Context(), "event", storetest.Nothing)))
}

// wantOwner takes "" for none.
func (o ownerTest) wantOwner(want string) {
	o.Helper()
	err := o.rival.Transition(o.Context(), "owner", "never", "ever")
	if state, ok := errors.AsType[*dedup.StateError](err); !ok || state.Current != want {
		o.Errorf("the owner is not %q: %v", want, err)
	}
}

func TestRunningWorkWithoutAnOwnerGetsAnyOwner(t *testing.T) {
	withOwners(t, func(o ownerTest) {
		_, err := o.rival.Once(o.Context(), "event", func(context.Context) error { return o.own(o.g, "a") })
		storetest.Must(o, err)
		o.wantOwner(call.AnyOwner)
	})
}

func TestAnOwnerThatComesBetweenTheTwoReadsStands(t *testing.T) {
	withOwners(t, func(o ownerTest) {
		overtake := sync.OnceFunc(func() {
			storetest.Must(o, o.own(o.rival, "b"))
			o.handleEvent()
		})
		o.store.answer = func(_ string, value []byte) ([]byte, error) {
			overtake()
			return value, nil
		}
		err := o.own(o.g, "a")
		if state, ok := errors.AsType[*dedup.StateError](err); !ok || state.Current != "b" {
			o.Errorf("Transition = %v", err)
		}
		o.wantOwner("b")
	})
}

func TestAnOwnerWhoseReplyIsLostHasWon(t *testing.T) {
	for _, want := range []string{"a", call.AnyOwner} {
		withOwners(t, func(o ownerTest) {
			if want == call.AnyOwner {
				o.handleEvent()
			}
			o.store.loseReply = true
			storetest.Must(o, o.own(o.g, "a"))
			o.wantOwner(want)
		})
	}
}

func TestNoOwnerIsStoredUnlessBothReadsSucceed(t *testing.T) {
	for name, c := range map[string]struct {
		kind  record.Kind
		value []byte
		err   error
	}{
		"the owner is unavailable":  {kind: record.KindState, err: io.EOF},
		"the record is unavailable": {kind: record.KindDo, err: io.EOF},
		"the record is garbled":     {kind: record.KindDo, value: []byte("garbled")},
	} {
		t.Run(name, func(t *testing.T) {
			withOwners(t, func(o ownerTest) {
				o.store.answer = func(key string, value []byte) ([]byte, error) {
					if isOfKind(key, c.kind) {
						return c.value, c.err
					}
					return value, nil
				}
				if err := o.own(o.g, "a"); err == nil || errors.Is(err, dedup.ErrUnknownOutcome) {
					o.Errorf("Transition = %v", err)
				}
				o.wantOwner("")
			})
		})
	}
}
